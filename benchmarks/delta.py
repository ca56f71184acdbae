"""Deltas of real training steps, against gap-coded positions and new values under zstd-1 (PULSE).

The ratio is of sizes, at the worse of two learning rates. Time is encoding, transfer at 100 Mbit/s and applying.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import zstandard

from benchmarks.compare import alternate, gsm8k, parser_for, report
from russet.consumers.text.records import make_record
from russet.consumers.text.standalone import Standalone, model_in
from russet.environments.builtin.gsm8k import Gsm8k
from russet.models.devices import best_device
from russet.models.network import Network
from russet.queues.records import Group
from russet.queues.text import Completions, unpack_samples
from russet.trainer.config import TrainSection
from russet.trainer.ranks import Ranks
from russet.trainer.text.policy import Policy
from russet.weights import frames
from russet.weights.deltas import BLOCK, Delta, DeltaWriter

RATES = (1e-6, 3e-6)
GROUPS = 2
LIMIT = 32
BYTES_A_SECOND = 100e6 / 8


def russet_round_trip(old: list, new: list, held: list, path: Path) -> int:
    """Encode `old` to `new` as russet's delta at `path`, apply it to `held` in place, and return its size in bytes."""
    writer = DeltaWriter()
    for index, pair in enumerate(zip(old, new, strict=True)):
        writer.add(index, *pair)
    size = path.write_bytes(writer.finish("", ""))
    delta = Delta(path)
    for index, bits in enumerate(held):
        delta.apply(index, bits)
    return size


def pulse_round_trip(old: list, new: list, held: list, path: Path) -> int:
    """Do as `russet_round_trip` does, in PULSE's format.

    It is given russet's own search for changes, and each block's gaps are in the narrowest type that holds them.
    """
    parts = []
    layout = []
    for index, (before, after) in enumerate(zip(old, new, strict=True)):
        for start in range(0, len(before), BLOCK):
            old_block = before[start : start + BLOCK]
            new_block = after[start : start + BLOCK]
            found = frames.changed_positions(old_block, new_block)
            if found is None:
                found = np.flatnonzero(old_block != new_block)
            gaps = np.diff(found, prepend=0)
            gaps = gaps.astype(np.min_scalar_type(gaps.max(initial=0)))
            parts += [gaps, new_block[found]]
            layout.append((index, start, gaps.dtype, len(found)))
    size = path.write_bytes(zstandard.compress(b"".join(part.tobytes() for part in parts), 1))
    data = zstandard.decompress(path.read_bytes())
    at = 0
    for index, start, kind, count in layout:
        gaps = np.frombuffer(data, kind, count, at)
        held[index][start + np.cumsum(gaps, dtype=np.int64)] = np.frombuffer(data, np.uint16, count, at + gaps.nbytes)
        at += gaps.nbytes + 2 * count
    return size


def measure(codec, old: list, new: list, path: Path) -> tuple[int, float]:
    """Return a codec's delta size, and its seconds to encode, transfer and apply. Asserts an exact result."""
    held = [bits.copy() for bits in old]
    began = time.perf_counter()
    size = codec(old, new, held, path)
    seconds = time.perf_counter() - began + size / BYTES_A_SECOND
    assert all(np.array_equal(*pair) for pair in zip(held, new, strict=True))
    return size, seconds


def compare_codecs(old: list, new: list, path: Path) -> list:
    """Measure both codecs on one change, five times over. Returns each round's (russet's, PULSE's) `measure`."""
    return alternate(
        5, lambda _: measure(russet_round_trip, old, new, path), lambda _: measure(pulse_round_trip, old, new, path)
    )


def useful_groups(model: Standalone, prompts: list[dict], count: int) -> list[Group]:
    """Sample the prompts in order, GROUPS at a time, until at least `count` groups are not flat. Return those."""
    groups = []
    rows = enumerate(prompts)
    while len(groups) < count:
        tasks = [model.task(number, row, 8, number) for number, row in (next(rows) for _ in range(GROUPS))]
        for rollout in model.play(tasks, 1.0):
            completions = Completions(rollout.task.tokens, unpack_samples(*make_record(rollout, "")))
            if completions.useful:
                groups.append(Group(0, {}, completions, 0, "", 0))
    return groups


def main() -> None:
    """Take real optimiser steps at each learning rate, and compare the two codecs on each step's change."""
    options = parser_for(__doc__).parse_args()
    os.environ["RUSSET_ENGINE"] = "torch"
    with tempfile.TemporaryDirectory() as scratch:
        model = Standalone(model_in(options.model, Path(scratch)), Gsm8k(0.5), LIMIT, False)
        path = Path(scratch, "delta")
        groups = useful_groups(model, gsm8k(options.data, 1000), GROUPS * options.rounds)
        sizes = {}
        figures = {}
        for rate in RATES:
            network = Network.pretrained(options.model, model.token_env.bounds.vocabulary, torch.device("cpu"))
            learner = Policy(network, TrainSection(kl_budget=0), 1.0, LIMIT, ranks=Ranks(best_device()))
            new = [bits.reshape(-1) for _, bits in learner.plane()]
            times = []
            sizes[rate] = []
            for step in range(options.rounds):
                learner.backward(groups[GROUPS * step : GROUPS * (step + 1)])
                learner.update(rate)
                old = new
                new = [bits.reshape(-1) for _, bits in learner.plane()]
                pairs = compare_codecs(old, new, path)
                sizes[rate].append((pairs[0][0][0] / 1e3, pairs[0][1][0] / 1e3))
                times += [(ours[1], theirs[1]) for ours, theirs in pairs]
            figures[f"{rate:g}"] = {
                "kB": [round(statistics.median(side)) for side in zip(*sizes[rate], strict=True)],
                "size_ratio": round(statistics.median(theirs / ours for ours, theirs in sizes[rate]), 2),
                "ms": [round(1e3 * statistics.median(side)) for side in zip(*times, strict=True)],
                "time_ratio": round(statistics.median(theirs / ours for ours, theirs in times), 2),
            }
    worse = min(RATES, key=lambda rate: figures[f"{rate:g}"]["size_ratio"])
    report("delta", "kB", sizes[worse], options.json, less=True, by_learning_rate=figures)


if __name__ == "__main__":
    main()
