"""Encoding and applying a delta at 100 million and 1 billion made-up weights, of which one in 700 changes."""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from benchmarks.rig import show
from russet.weights.deltas import Delta, DeltaWriter
from russet.weights.planes import Digest, float32_to_bf16
from russet.weights.updates import stage_deltas

TENSOR = 5_000_000
"""The number of weights in each tensor."""


def measure(count: int, path: Path) -> list[float]:
    """Return the seconds to encode, to stage and to write one delta of `count` weights, then the peak extra MB."""
    rng = np.random.default_rng(0)
    first = float32_to_bf16(rng.normal(0, 0.05, TENSOR).astype(np.float32))
    weights = {f"{index:04d}": np.roll(first, index) for index in range(count // TENSOR)}
    steps = (rng.random(TENSOR) < 1 / 700) * rng.geometric(0.3, TENSOR).astype(np.uint16)
    writer = DeltaWriter()
    digest = Digest()
    tracemalloc.start()
    began = time.perf_counter()
    for index, (name, old) in enumerate(weights.items()):
        new = old + steps
        writer.add(index, old, new)
        digest.add(name, new.shape, new)
    path.write_bytes(writer.finish("", digest.hex()))
    encoded = time.perf_counter()
    shapes = dict.fromkeys(weights, (TENSOR,))
    patches = stage_deltas([Delta(path)], shapes, lambda name: weights[name].copy(), digest.hex())
    staged = time.perf_counter()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for patch in patches:
        weights[patch.name][patch.positions] = patch.values
    return [round(each, 3) for each in (encoded - began, staged - encoded, time.perf_counter() - staged, peak / 1e6)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = parser.parse_args()
    counts = [10**8, 10**9]
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (measure(count, Path(scratch, "delta")) for count in counts)
    names = ("encode_seconds", "stage_seconds", "write_seconds", "extra_mb")
    figures = {"parameters": counts} | {name: [*pair] for name, *pair in zip(names, small, large, strict=True)}
    show(figures | {"ratio": round(sum(large[:3]) / sum(small[:3]) / 10, 2)}, options.json)
