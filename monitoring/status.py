"""A summary, for people."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from russet.monitoring.diagnosis import diagnose
from russet.monitoring.terminal import printable, wrapped
from russet.queues.summary import Score, Summary, WorkerSummary
from russet.queues.verdicts import DROPS, MEANINGS


def score_text(score: Score) -> str:
    return f"{score.score:.3f} at step {score.step}" + (f" (partial: {score.prompts} prompts)" if score.partial else "")


def headline(summary: Summary) -> str:
    where = f"step {summary.steps} of {summary.target_steps}"
    if summary.state == "running":
        return f"Run {summary.run} is at {where}, {summary.activity}."
    verb = "was interrupted" if summary.state == "interrupted" else summary.state
    return printable(f"Run {summary.run} {verb} at {where}: {summary.reason}.")


def outcome_lines(summary: Summary) -> list[str]:
    """What became of the prompts and groups, and how the score moved."""
    counts = summary.prompts.model_dump()
    lines = ["Prompts: " + ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items()) + "."]
    lines += [f"Dropped as {why}: {count}. {MEANINGS[why]}" for why in DROPS if (count := summary.dropped.get(why))]
    if summary.eval:
        first, last = summary.eval[0], summary.eval[-1]
        lines.append(f"Held-out score: {score_text(first)}" + (f" -> {score_text(last)}." if last != first else "."))
    return lines


def advice(summary: Summary) -> list[str]:
    """The diagnosis, less what the reason for the run's end has already said."""
    return [printable(str(finding)) for finding in diagnose(summary) if finding.cure not in (summary.reason or "")]


def worker_state(worker: WorkerSummary) -> str:
    return worker.problem or ("gone" if not worker.present else "busy" if worker.leases else "idle")


def status_view(summary: Summary) -> RenderableType:
    parts: list[RenderableType] = [wrapped(headline(summary), "bold"), *map(wrapped, outcome_lines(summary))]
    parts += [wrapped(line, "yellow") for line in advice(summary)]
    if summary.workers:
        table = Table("Worker", "Engine", "Version", "Groups", "Dropped", "Tokens", "State", box=None, pad_edge=False)
        for worker in summary.workers:
            dropped = sum(worker.receipts.get(verdict, 0) for verdict in DROPS)
            version = "" if worker.version is None else worker.version
            cells = (worker.name, worker.engine, version, worker.groups, dropped, worker.tokens, worker_state(worker))
            table.add_row(*(Text(printable(str(cell), 200)) for cell in cells))
        parts += [Text(), table]
    return Group(*parts)


def closing_lines(summary: Summary, samples: Iterable[dict[str, Any]], made: dict[str, Path]) -> list[str]:
    """What `russet train` ends with. `samples` are the rows of samples.jsonl."""
    lines = [headline(summary), *outcome_lines(summary), *advice(summary)]
    first: dict[int, dict[str, Any]] = {}
    latest: dict[int, dict[str, Any]] = {}
    trained = None
    for row in samples:
        if row["held_out"]:
            first.setdefault(row["prompt_id"], row)
            latest[row["prompt_id"]] = row
        elif trained is None or row["step"] > trained["step"]:
            trained = row
    if latest:
        # The prompt whose answer changed most, for better or worse.
        chosen = max(latest, key=lambda number: abs(latest[number]["reward"] - first[number]["reward"]))
        shown = [first[chosen]] + ([latest[chosen]] if latest[chosen] is not first[chosen] else [])
    else:
        shown = [trained] if trained else []
    if shown:
        prompt = shown[0]["prompt"]
        lines.append(f"Prompt: {printable(prompt if isinstance(prompt, str) else prompt[-1]['content'], 300)}")
        lines += [
            f"  step {row['step']} ({printable(row['outcome'])}): {printable(row['completion'], 300)}" for row in shown
        ]
    return [*lines, *(f"{name}: {path}" for name, path in made.items())]
