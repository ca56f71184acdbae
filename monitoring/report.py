"""A run as one HTML file, with no script and nothing to fetch."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from russet.monitoring import charts
from russet.monitoring.charts import Chart, chart
from russet.monitoring.diagnosis import diagnose
from russet.monitoring.panels import BOARDS
from russet.monitoring.status import headline, worker_state
from russet.queues.summary import Summary
from russet.queues.verdicts import DROPS, MEANINGS

Row = dict[str, Any]
SAMPLES = 6
LONGEST_TEXT = 4000
MOST_WORKERS = 1000

_ADVICE = {panel.title: panel.advice for board in BOARDS for panel in board.panels}
_ADVICE |= {
    "Reward": "If it stays level with nothing named above, raise train.learning_rate.",
    "Tokens a second": "Sampled for the step's groups, flat ones included. If it is low, add workers.",
}
_CURVES = {
    "Reward": ("reward", ""),
    "Outcomes": ("outcomes", "%"),
    "Share flat (not dropped)": ("flat_share", "%"),
    "Entropy": ("entropy", ""),
    "Length": ("length", ""),
    "Truncated samples": ("truncated", "%"),
    "Masked tokens": ("masked_share", "%"),
    "Worker-trainer mismatch": ("mismatches", ""),
    "Gradient norm": ("grad_norm", ""),
    "Staleness": ("staleness", ""),
    "Step time, by phase": ("seconds", "s"),
    "Tokens a second": ("tokens_per_second", ""),
}
"""A chart's title, to its key in metrics.jsonl and its unit."""


def render_report(summary: Summary, metrics: Iterable[Row] | None, samples: Iterable[Row]) -> str:
    """`metrics` and `samples` are the rows of the run's journals. Without its folder, there are none."""
    pages = Environment(
        loader=PackageLoader("russet.monitoring", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["text"] = _text
    groups = summary.work.trained + summary.work.flat + sum(summary.dropped.values())
    drops = [(why.value, count, count / groups, MEANINGS[why]) for why in DROPS if (count := summary.dropped.get(why))]
    early, late = _ends(samples)
    return pages.get_template("report.html").render(
        summary=summary,
        headline=headline(summary),
        findings=diagnose(summary),
        charts=_charts(summary, metrics or ()),
        has_folder=metrics is not None,
        frame=charts,
        groups=groups,
        drops=sorted(drops, key=lambda drop: -drop[1]),
        workers=sorted(summary.workers, key=lambda worker: -worker.tokens)[:MOST_WORKERS],
        drop_reasons=[verdict.value for verdict in DROPS],
        worker_state=worker_state,
        samples={"Early": early, "Late": late},
    )


def _charts(summary: Summary, metrics: Iterable[Row]) -> list[Chart]:
    series: dict[str, dict[str, list[tuple[float, float]]]] = {title: defaultdict(list) for title in _CURVES}
    steps = {}
    for row in metrics:
        steps[row["version"]] = row["step"]
        row["mismatches"] = {"any weights": row["mismatch"], "same weights": row.get("fresh_mismatch")}
        # An outcome that a step lacks had a share of zero.
        row["outcomes"] = dict.fromkeys(list(series["Outcomes"])[: charts.MOST_LINES], 0.0) | row["outcomes"]
        for title, (key, _) in _CURVES.items():
            value = row.get(key)
            for name, number in value.items() if isinstance(value, dict) else [("", value)]:
                if number is not None:
                    series[title][name].append((row["step"], number))
    drawn = [chart(title, _ADVICE[title], series[title], unit) for title, (_, unit) in _CURVES.items()]
    scores = {"": [(score.step, score.score) for score in summary.eval]}
    drawn.insert(1, chart("Held-out score", _ADVICE["Held-out score"], scores))
    deltas = (each for each in summary.versions if each.kind == "delta" and each.version in steps)
    sizes = [(steps[each.version], each.bytes) for each in deltas]
    drawn.append(chart("Delta size", _ADVICE["Delta size"], {"": sizes}, "B"))
    return [each for each in drawn if each]


def _ends(samples: Iterable[Row]) -> tuple[list[Row], list[Row]]:
    """The first and last evaluations' answers if there are two, or else the first and last training samples."""
    first_held_out: list[Row] = []
    last_held_out: list[Row] = []
    early: list[Row] = []
    late: deque[Row] = deque(maxlen=SAMPLES)
    for row in samples:
        if not row["held_out"]:
            (early if len(early) < SAMPLES else late).append(row)
        elif not first_held_out or row["step"] == first_held_out[0]["step"]:
            first_held_out.append(row)
        else:
            last_held_out = [*(each for each in last_held_out if each["step"] == row["step"]), row]
    if last_held_out:
        return first_held_out[:SAMPLES], last_held_out[:SAMPLES]
    return (early, list(late)) if early else (first_held_out[:SAMPLES], [])


def _text(value: str | list[dict[str, str]]) -> str:
    """A prompt or a completion, of bounded length."""
    text = value if isinstance(value, str) else "\n".join(f"{each['role']}: {each['content']}" for each in value)
    if len(text) > LONGEST_TEXT:
        text = f"{text[: LONGEST_TEXT // 2]}\n[...]\n{text[-LONGEST_TEXT // 2 :]}"
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")
