"""What the terminal shows during a run and at its end."""

import io

import pytest
from rich.console import Console

from russet.monitoring.progress import Progress
from russet.monitoring.status import closing_lines, status_view
from russet.queues.summary import Score, Summary, WorkerSummary

SCORES = [Score(step=0, version=0, score=0.25, prompts=4), Score(step=9, version=9, score=1, prompts=3, partial=True)]


def test_a_workers_name_stays_text():
    workers = [WorkerSummary(id="w", name="[/bold]\x1b[2J:cat:", problem="[red]x")]
    console = Console(file=io.StringIO(), width=120)
    console.print(status_view(Summary(run="r", workers=workers)))
    assert "[/bold]\\x1b[2J:cat:" in console.file.getvalue()
    assert "[red]x" in console.file.getvalue()


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "the first evaluation ends last"])
def test_a_run_ends_with_both_scores_a_changed_answer_and_the_models_place(order):
    row = {"held_out": True, "prompt": "Which?", "outcome": "wrong", "reward": 0}
    samples = [
        row | {"prompt_id": 0, "step": 0, "completion": "same"},
        row | {"prompt_id": 1, "step": 0, "completion": "road\n"},
        row | {"prompt_id": 0, "step": 9, "completion": "same"},
        row | {"prompt_id": 1, "step": 9, "completion": "goat", "outcome": "right", "reward": 1},
    ]
    lines = closing_lines(
        Summary(run="r", state="finished", reason="done", eval=SCORES), samples[::order], {"Model": "runs/r/model"}
    )
    assert lines[-5:] == [
        "Held-out score: 0.250 at step 0 -> 1.000 at step 9 (partial: 3 prompts).",
        "Prompt: Which?",
        "  step 0 (wrong): road\\n",
        "  step 9 (right): goat",
        "Model: runs/r/model",
    ]


def test_a_terminal_shows_what_the_run_is_waiting_for():
    console = Console(file=io.StringIO(), force_terminal=True, width=120, _environ={"TERM": "xterm"})
    summary = Summary(run="r", steps=3, target_steps=9, eval=SCORES[:1], activity="waiting for groups")
    with Progress(console, lambda: summary).showing():
        pass
    for shown in ("step 3/9", "waiting for a worker", "held-out 0.250 at step 0", "workers 0", "tokens/s"):
        assert shown in console.file.getvalue()
