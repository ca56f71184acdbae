"""The work behind the commands, called from Python: it returns data, and prints nothing."""

import subprocess
import sys
import tarfile

import orjson
import pytest

from russet.environments.protocol import Grade
from russet.errors import UserError
from russet.evaluation.grading import grade_file
from russet.producers.prompts.rows import Columns
from russet.queues.summary import Summary, WorkerSummary
from russet.remote.joining import JoinOptions
from russet.run import client
from russet.run.enqueue import enqueue_files, preview_prompts
from russet.run.task_server import serve_task
from russet.weights.anchors import open_anchor
from russet.weights.planes import digest_of
from tests.support.release import RELEASED
from tests.support.tiny import write_rows


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr().out == ""


@pytest.fixture
def finished_run(tmp_path):
    """Unpack the finished run that release 0.1.0 stored, and return its client. Its export is in `version-2`."""
    with tarfile.open(RELEASED / "0.1.0" / "run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return client.find_run(tmp_path / "run")


def test_grading_yields_each_rows_grade_and_names_the_line_of_a_bad_one(tmp_path):
    rows = [{"answer": 7, "completion": "<answer>7</answer>"}, {"answer": "", "completion": "7"}]
    grades = grade_file(write_rows(tmp_path / "rows.jsonl", rows), {"env.name": "gsm8k"})
    assert next(grades) == Grade(1.0, "right")
    with pytest.raises(UserError, match="line 2: the answer is empty"):
        next(grades)


def test_a_preview_yields_no_prompt_until_every_row_has_passed(tmp_path):
    rows = [{"question": "3 + 4?", "answer": "7"}, {"question": "4 + 4?", "answer": ""}]
    files = [write_rows(tmp_path / "rows.jsonl", rows)]
    with pytest.raises(UserError, match="line 2"):
        next(preview_prompts(files, Columns(), env="gsm8k"))
    kept = preview_prompts(files, Columns(), skip_invalid=True, env="gsm8k")
    assert [orjson.loads(line)["prompt"] for line in kept] == ["3 + 4?"]


def test_a_served_task_grades_and_traces_its_calls(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"answer": 7, "completion": "<answer>7</answer>"}])
    traces = tmp_path / "new" / "traces.jsonl"
    with serve_task({"env.name": "gsm8k"}, listen="127.0.0.1:0", traces=traces) as url:
        assert list(grade_file(rows, {"env.name": "gsm8k", "env.url": url})) == [Grade(1.0, "right")]
    assert "<answer>7</answer>" in traces.read_text()


def test_export_writes_the_version_asked_for_or_else_the_last(finished_run, tmp_path):
    def digest(name):
        return digest_of(open_anchor(tmp_path / name / "model.safetensors"))

    assert client.export(finished_run, tmp_path / "asked", version=2) == 2
    assert client.export(finished_run, tmp_path / "last") == 3
    assert digest("asked") == digest("version-2")
    assert digest("last") == digest("run/model") != digest("asked")


def test_a_finished_run_stops_at_once_and_takes_no_prompts(finished_run):
    assert client.stop(finished_run).state == "finished"
    with pytest.raises(UserError, match="is finished, not live"):
        enqueue_files(finished_run, [], Columns())


def test_polling_reports_each_live_summary_and_returns_the_final_one(finished_run):
    folder = finished_run.folder
    seen = []

    def advance(summary):
        seen.append(summary.steps)
        folder.save_summary(Summary(run="r", steps=summary.steps + 1, state="stopped" if summary.steps else "running"))

    with folder.locked():
        folder.save_summary(Summary(run="r"))
        folder.mark_started()
        final = client.poll_until_ended(finished_run, advance, interval=0)
    assert seen == [0, 1]
    assert (final.state, final.steps) == ("stopped", 2)


def test_accounts_are_found_by_a_workers_name_and_an_unknown_name_is_refused():
    summary = Summary(run="r", workers=[WorkerSummary(id="a", name="mac"), WorkerSummary(id="b", name="pc")])

    def names(wanted):
        return [worker.name for account in client.worker_accounts(summary, wanted) for worker in account.workers]

    assert names(None) == ["mac", "pc"]
    assert names("pc") == ["pc"]
    with pytest.raises(UserError, match="no invite or worker named tablet"):
        names("tablet")


def test_join_options_reach_a_service_as_flags_and_a_worker_as_variables():
    options = JoinOptions(memory=8.0, on_battery=True, name="mac", allow=["a:B", "c:D"])
    assert options.as_flags() == ["--memory=8.0", "--on-battery", "--name=mac", "--allow=a:B", "--allow=c:D"]
    assert options.as_variables() == {
        "RUSSET_MEMORY": "8.0",
        "RUSSET_ON_BATTERY": "work",
        "RUSSET_NAME": "mac",
        "RUSSET_ALLOW": "a:B,c:D",
    }
    assert JoinOptions().as_flags() == []
    assert JoinOptions().as_variables() == {"RUSSET_ON_BATTERY": "pause"}


def test_the_command_line_loads_without_the_slow_imports():
    slow = {"numpy", "torch", "transformers", "boto3", "russet.recipe.schema", "russet.environments.registry"}
    code = f"import sys, russet.cli; print({slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
