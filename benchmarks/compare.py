"""What the side-by-side benchmarks share: their options, their turns and their table."""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import orjson

from russet.environments.builtin.gsm8k import Gsm8k
from russet.environments.protocol import Prompt
from russet.models.source import locate_model
from russet.producers.config import DataSection
from russet.producers.prompts.enqueue import enqueue
from russet.producers.prompts.sources import training_prompts
from russet.run.client import FolderClient
from tests.support.runs import ROOT, Run


def parser_for(description: str, model: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=int(os.environ.get("ROUNDS", 3)), help="turns for each side")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    if model:
        local = Path(os.environ.get("TEST_DATA", ROOT.parent / "shared" / "data"), "gsm8k")
        parser.add_argument(
            "--model",
            type=lambda name: locate_model(name, "main").fetch(),
            default="HuggingFaceTB/SmolLM2-135M-Instruct",
        )
        parser.add_argument("--device", type=lambda name: os.environ.__setitem__("RUSSET_DEVICE", name) or name)
        parser.add_argument("--data", default=str(local) if local.exists() else "openai/gsm8k")
    return parser


def gsm8k(location: str, count: int) -> list[Prompt]:
    return [
        orjson.loads(line) for line in itertools.islice(training_prompts(DataSection(path=location), Gsm8k(), 0), count)
    ]


@contextmanager
def real_run(model: Path, recipe: str) -> Iterator[Run]:
    """A bundled recipe, with a local worker as a user would get it."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), model)
        run.recipe, run.env = recipe, dict(os.environ)
        try:
            yield run
        finally:
            run.close(show=False)


def timed_steps(run: Run, rows: Iterable[Prompt], **settings: object) -> list[dict]:
    """Train on these prompts, which are enqueued once the trainer and its worker have loaded the model.

    Returns the steps' metrics, each with the seconds that had `elapsed` when it was done.
    """
    run.train(**settings, data__path="", data__epochs=0, eval__prompts=0)
    run.wait_for(lambda summary: any(worker.version is not None for worker in summary.workers))
    access, lines, times = FolderClient(run.dir), [orjson.dumps(row) for row in rows], []
    channel, began = access.channel(), time.perf_counter()
    enqueue(channel, lines)
    with (run.dir / "metrics.jsonl").open("rb") as metrics:
        while run.trainer.poll() is None:
            time.sleep(0.02)
            times += [time.perf_counter() - began] * metrics.read().count(b"\n")
    assert run.trainer.returncode == 0, run.output(run.trainer)
    return [step | {"elapsed": seconds} for step, seconds in zip(run.rows("metrics.jsonl"), times, strict=True)]


def alternate(rounds: int, ours: Callable[[int], float], theirs: Callable[[int], float]) -> list[tuple[float, float]]:
    """Each side is given the round's number. They take turns to go first."""
    pairs = []
    for number in range(rounds):
        results = {side: side(number) for side in ((ours, theirs), (theirs, ours))[number % 2]}
        pairs.append((results[ours], results[theirs]))
    return pairs


def report(
    name: str, unit: str, pairs: list[tuple[float, float]], as_json: bool, less: bool = False, **more: object
) -> None:
    """`less` says that a smaller figure is the better one."""
    ratios = [theirs / ours if less else ours / theirs for ours, theirs in pairs]
    ours, theirs = (round(statistics.median(side), 2) for side in zip(*pairs, strict=True))
    spread = {
        "ratio": round(statistics.median(ratios), 3),
        "lowest": round(min(ratios), 3),
        "highest": round(max(ratios), 3),
    }
    row = {"benchmark": name, "unit": unit, "russet": ours, "peer": theirs, "rounds": len(pairs)} | spread
    print(table([row]), *(f"{key}: {value}" for key, value in more.items()), sep="\n")
    if as_json:
        print(json.dumps(row | more))


def table(rows: list[Mapping[str, object]]) -> str:
    line = "{benchmark:13} {russet:>9} {peer:>9}  {unit:18} {ratio:>7}  {lowest} to {highest}, over {rounds}"
    header = f"{'benchmark':13} {'russet':>9} {'peer':>9}  {'unit':18} {'ratio':>7}  spread"
    return "\n".join([header, *(line.format_map(row) for row in rows)])
