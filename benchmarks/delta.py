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

RATES, GROUPS, LIMIT, BYTES_A_SECOND = (1e-6, 3e-6), 2, 32, 100e6 / 8


def by_russet(old: list, new: list, held: list, path: Path) -> int:
    writer = DeltaWriter()
    for place, pair in enumerate(zip(old, new, strict=True)):
        writer.add(place, *pair)
    size = path.write_bytes(writer.finish("", ""))
    delta = Delta(path)
    for place, bits in enumerate(held):
        delta.apply(place, bits)
    return size


def by_pulse(old: list, new: list, held: list, path: Path) -> int:
    """With russet's own search for changes, and each block's gaps in the narrowest type that holds them."""
    parts, layout = [], []
    for place, (before, after) in enumerate(zip(old, new, strict=True)):
        for start in range(0, len(before), BLOCK):
            pair = before[start : start + BLOCK], after[start : start + BLOCK]
            found = np.flatnonzero(pair[0] != pair[1]) if (found := frames.changed_positions(*pair)) is None else found
            gaps = np.diff(found, prepend=0)
            parts += [gaps := gaps.astype(np.min_scalar_type(gaps.max(initial=0))), pair[1][found]]
            layout.append((place, start, gaps.dtype, len(found)))
    size = path.write_bytes(zstandard.compress(b"".join(part.tobytes() for part in parts), 1))
    data, at = zstandard.decompress(path.read_bytes()), 0
    for place, start, kind, count in layout:
        gaps = np.frombuffer(data, kind, count, at)
        held[place][start + np.cumsum(gaps, dtype=np.int64)] = np.frombuffer(data, np.uint16, count, at + gaps.nbytes)
        at += gaps.nbytes + 2 * count
    return size


def measure(codec, old: list, new: list, path: Path) -> tuple[int, float]:
    held, began = [bits.copy() for bits in old], time.perf_counter()
    size = codec(old, new, held, path)
    seconds = time.perf_counter() - began + size / BYTES_A_SECOND
    assert all(np.array_equal(*pair) for pair in zip(held, new, strict=True))
    return size, seconds


def main() -> None:
    options, os.environ["RUSSET_ENGINE"] = parser_for(__doc__).parse_args(), "torch"
    with tempfile.TemporaryDirectory() as scratch:
        model, path = (
            Standalone(model_in(options.model, Path(scratch)), Gsm8k(0.5), LIMIT, False),
            Path(scratch, "delta"),
        )
        groups, rows = [], iter(enumerate(gsm8k(options.data, 1000)))
        while len(groups) < GROUPS * options.rounds:
            for rollout in model.play(
                [model.task(n, row, 8, n) for n, row in (next(rows) for _ in range(GROUPS))], 1.0
            ):
                group = Group(
                    0, {}, Completions(rollout.task.tokens, unpack_samples(*make_record(rollout, ""))), 0, "", 0
                )
                groups += [group] if group.experience.useful else []
        sizes, figures = {}, {}
        for rate in RATES:
            network = Network.pretrained(options.model, model.token_env.bounds.vocabulary, torch.device("cpu"))
            learner = Policy(network, TrainSection(kl_budget=0), 1.0, LIMIT, ranks=Ranks(best_device()))
            new, times, sizes[rate] = [bits.reshape(-1) for _, bits in learner.plane()], [], []
            for step in range(options.rounds):
                learner.backward(groups[GROUPS * step : GROUPS * (step + 1)])
                learner.update(rate)
                old, new = new, [bits.reshape(-1) for _, bits in learner.plane()]
                pairs = alternate(
                    5, *(lambda _, by=by, a=old, b=new: measure(by, a, b, path) for by in (by_russet, by_pulse))
                )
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
