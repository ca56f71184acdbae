"""A worker that is refused for its release is named, with its whole notice, wherever a user would look."""

import html
import io
import os

import pytest
from rich.console import Console
from rich.live import Live

from russet.monitoring.report import MAX_WORKERS, render_report
from russet.monitoring.status import status_view
from russet.queues.compatibility import upgrade_notice
from russet.queues.summary import Summary, WorkerSummary
from russet.run.folder import RunFolder
from tests.support.runs import russet

NAME = "annas-macbook-pro-in-the-kitchen.local"
FEATURES = ["env.system_prompt", "env.template_args", "env.pass_reward", "stop", "verdict=drifted", "workload=control"]
NOTICE = upgrade_notice(FEATURES, "0.1.0", "mlx")
COMMAND = NOTICE[NOTICE.index("pip install") :]


def fleet(present=False, healthy=2, problem=NOTICE):
    """Return the summary of a running fleet, in which the last worker has been refused."""
    workers = [WorkerSummary(id=f"w{n}", name=f"healthy-{n}", present=True, leases=1, tokens=9) for n in range(healthy)]
    workers.append(WorkerSummary(id="old", name=NAME, engine="mlx", present=present, problem=problem))
    return Summary(run="r", activity="waiting for groups", workers=workers)


def unwrapped(text):
    return " ".join(text.split())


def printed(summary):
    console = Console(file=io.StringIO(), width=80)
    console.print(status_view(summary))
    return console.file.getvalue()


@pytest.mark.parametrize("present", [True, False])
@pytest.mark.parametrize("command", ["status", "why"])
def test_the_commands_give_the_name_and_the_whole_notice_at_80_columns(tmp_path, command, present):
    folder = RunFolder(tmp_path)
    with folder.locked():
        folder.save_summary(fleet(present))
        result = russet(command, "--dir", tmp_path, env=os.environ | {"COLUMNS": "80"})
    assert "waiting for groups" in result.stdout, result.stderr
    assert NAME in result.stdout
    assert NOTICE in unwrapped(result.stdout)
    assert any(line.endswith(COMMAND) for line in result.stdout.splitlines())


def test_the_command_stays_on_one_line_wherever_the_text_before_it_ends():
    for length in range(80):
        output = printed(fleet(problem=upgrade_notice(["x" * length], "0.1.0", "mlx")))
        assert COMMAND in [line.strip() for line in output.splitlines()]


def test_a_live_view_shows_the_notice_when_the_fleet_is_too_long_for_the_screen():
    console = Console(file=io.StringIO(), force_terminal=True, width=80, height=24, _environ={"TERM": "xterm"})
    with Live(status_view(fleet(healthy=50)), console=console, auto_refresh=False) as live:
        live.refresh()
        screen = console.file.getvalue()
    assert "healthy-49" not in screen
    assert NAME in screen
    assert COMMAND in screen


def test_workers_with_the_same_problem_share_one_notice():
    summary = fleet()
    summary.workers[0].problem = NOTICE
    assert f"Workers healthy-0, {NAME}: {NOTICE}" in unwrapped(printed(summary))
    assert printed(summary).count(COMMAND) == 1


def test_the_report_gives_the_notice_even_for_a_worker_that_its_table_leaves_out():
    page = html.unescape(render_report(fleet(healthy=MAX_WORKERS), [], []))
    assert f"Worker {NAME}: {NOTICE.removesuffix(COMMAND)}<code>{COMMAND}</code>" in page
