"""An environment that starts no prompt ends the run, but a stretch of bad rows does not."""

import orjson
import pytest

from russet.environments.hosting.calls import CANNOT_START
from russet.environments.protocol import BadPrompt, Unavailable
from russet.errors import UserError
from russet.producers.prompts.backlog import Backlog, Manifest
from russet.producers.prompts.fetcher import PromptFetcher
from russet.weights.stores import FolderStore

UNSTARTED = f"{CANNOT_START}: KeyError: 'question' (mine.py, line 2)"
BAD, GOOD, LONG, OUTAGE = {"query": "?"}, {"question": "?"}, {"question": "long"}, {"question": "outage"}


def prepare(row):
    if "question" not in row:
        raise BadPrompt(UNSTARTED)
    if row["question"] == "long":
        raise BadPrompt("the prompt has 9000 tokens")
    if row["question"] == "outage":
        raise Unavailable("The server is down.")
    return {}


def backlog_of(folder, *batches):
    backlog = Backlog(FolderStore(folder))
    for number, (task, rows) in enumerate(batches):
        backlog.put_segment(str(number), 0, [orjson.dumps(row) for row in rows])
        backlog.commit(Manifest(batch=str(number), sizes=[len(rows)], task=task))
    return backlog


def ends_the_run(backlog, *reads):
    fetcher = PromptFetcher(backlog, prepare)
    try:
        for numbers in reads:
            assert len(fetcher.fetch(numbers)[0]) == len(numbers)
    except UserError as error:
        return str(error)
    return None


@pytest.mark.parametrize(("task", "cure"), [("", "another --dir"), ("sums", "tasks.sums.weight=0")])
def test_a_task_that_starts_nothing_ends_the_run_whatever_other_tasks_do(tmp_path, task, cure):
    backlog = backlog_of(tmp_path, (task, [BAD] * 3), ("other", [GOOD] * 100), (task, [BAD] * 100))
    reason = ends_the_run(backlog, range(3))
    assert "KeyError: 'question' (mine.py, line 2)" in reason
    assert cure in reason


@pytest.mark.parametrize(
    "batches",
    [[[BAD] * 500, [GOOD]], [[GOOD], [BAD] * 500], [[BAD] * 200 + [GOOD] * 100 + [BAD] * 200]],
    ids=["enqueued later", "trained before a resume", "amid a file"],
)
def test_bad_rows_end_no_run_that_has_good_ones_elsewhere(tmp_path, batches):
    assert not ends_the_run(backlog_of(tmp_path, *(("", rows) for rows in batches)), range(1, 65))


@pytest.mark.parametrize(
    ("rows", "reads"),
    [([BAD] * 20, [range(2)]), ([LONG] * 20, [range(8)]), ([BAD, GOOD] + [BAD] * 98, [range(2), range(2, 10)])],
    ids=["too few", "too long", "one has started"],
)
def test_other_failures_end_no_run(tmp_path, rows, reads):
    assert not ends_the_run(backlog_of(tmp_path, ("", rows)), *reads)


@pytest.mark.parametrize(
    ("rows", "read", "kept"),
    [([BAD], 2, 0), ([LONG], 2, 1), ([BAD, GOOD], 3, 2), ([BAD] * 3, 3, 0)],
    ids=["in doubt", "too long", "one has started", "while others are tried"],
)
def test_a_read_that_an_outage_cuts_short_is_kept_unless_the_environment_may_be_broken(tmp_path, rows, read, kept):
    prompts, outage = PromptFetcher(backlog_of(tmp_path, ("", [*rows, OUTAGE])), prepare).fetch(range(read))
    assert (len(prompts), outage) == (kept, "The server is down.")
