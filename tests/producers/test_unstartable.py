"""An environment that starts no prompt ends the run, but a stretch of bad rows does not."""

import orjson
import pytest

from russet.environments.hosting.calls import CANNOT_START
from russet.environments.protocol import BadPrompt
from russet.errors import UserError
from russet.producers.prompts.backlog import Backlog, Manifest
from russet.producers.prompts.unstartable import StartCheck
from russet.weights.stores import FolderStore

UNSTARTED = f"{CANNOT_START}: KeyError: 'question' (mine.py, line 2)"
BAD, GOOD = {"query": "?"}, {"question": "?"}


def prepare(row):
    if "question" not in row:
        raise BadPrompt(UNSTARTED)
    return {}


def backlog_of(folder, *batches):
    backlog = Backlog(FolderStore(folder))
    for number, (task, rows) in enumerate(batches):
        backlog.put_segment(str(number), 0, [orjson.dumps(row) for row in rows])
        backlog.commit(Manifest(batch=str(number), sizes=[len(rows)], task=task))
    return backlog


def ends_the_run(backlog, *reads):
    check = StartCheck(backlog, prepare)
    try:
        for failures in reads:
            check.check([(0, backlog.prompt(0), {}, each) for each in failures])
    except UserError as error:
        return str(error)
    return None


@pytest.mark.parametrize(("task", "cure"), [("", "another --dir"), ("sums", "tasks.sums.weight=0")])
def test_a_task_that_starts_nothing_ends_the_run_whatever_other_tasks_do(tmp_path, task, cure):
    backlog = backlog_of(tmp_path, (task, [BAD] * 3), ("other", [GOOD] * 100), (task, [BAD] * 100))
    reason = ends_the_run(backlog, [UNSTARTED] * 3)
    assert "KeyError: 'question' (mine.py, line 2)" in reason
    assert cure in reason


@pytest.mark.parametrize(
    "batches",
    [[[BAD] * 500, [GOOD]], [[GOOD], [BAD] * 500], [[BAD] * 200 + [GOOD] * 100 + [BAD] * 200]],
    ids=["enqueued later", "trained before a resume", "amid a file"],
)
def test_bad_rows_end_no_run_that_has_good_ones_elsewhere(tmp_path, batches):
    assert not ends_the_run(backlog_of(tmp_path, *(("", rows) for rows in batches)), [UNSTARTED] * 64)


@pytest.mark.parametrize(
    "reads",
    [[[UNSTARTED] * 2], [["the prompt has 9000 tokens"] * 8], [[UNSTARTED, None], [UNSTARTED] * 8]],
    ids=["too few", "too long", "one has started"],
)
def test_other_failures_end_no_run(tmp_path, reads):
    assert not ends_the_run(backlog_of(tmp_path, ("", [BAD] * 20)), *reads)


@pytest.mark.parametrize(
    ("failures", "held_back"),
    [([UNSTARTED], True), (["the prompt has 9000 tokens"], False), ([UNSTARTED, None], False)],
)
def test_a_read_that_an_outage_cuts_short_is_kept_unless_the_environment_may_be_broken(tmp_path, failures, held_back):
    check = StartCheck(backlog_of(tmp_path), prepare)
    assert check.is_in_doubt([(0, BAD, {}, each) for each in failures]) == held_back
