"""Preparing a change of weights beside a running engine, so that decoding pauses only to write it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from russet.weights.anchors import open_anchor
from russet.weights.deltas import Delta
from russet.weights.planes import Bits, Digest, Mismatch, Shapes, digest_of
from russet.weights.threads import split_across_threads


@dataclass(frozen=True)
class Patch:
    name: str
    positions: NDArray[np.int64] | None
    """None replaces the whole tensor. One that is listed twice has the same value twice."""
    values: Bits


class Weights(Protocol):
    """Whatever holds a model's weights. It is the only copy on a worker."""

    @property
    def shapes(self) -> Shapes: ...

    def read(self, name: str) -> Bits:
        """A flat copy of one tensor. Safe to call from other threads between writes."""

    def write(self, patch: Patch) -> None: ...


class WrongTensors(Exception):
    """The weights are intact, but they are another model's."""


def stage_anchor(path: Path, shapes: Shapes, digest: str) -> list[Patch]:
    tensors = open_anchor(path)
    if digest_of(tensors) != digest:
        raise Mismatch("the anchor does not match its digest")
    for name in sorted(tensors.keys() | shapes.keys()):
        published, expected = tensors[name].shape if name in tensors else None, shapes.get(name)
        if published != expected:
            raise WrongTensors(f"tensor {name} has shape {published} in the run's weights and {expected} in the model")
    return [Patch(name, None, bits.reshape(-1)) for name, bits in tensors.items()]


def stage_deltas(deltas: Sequence[Delta], shapes: Shapes, read: Callable[[str], Bits], digest: str) -> list[Patch]:
    """The patches that take the weights through `deltas`, once the whole result is known to be right."""
    patches, found = list[Patch](), Digest()
    for delta in deltas:
        delta.expect(len(shapes))

    def stage(names: Iterator[tuple[int, str]]) -> None:
        for index, name in names:
            new = read(name)
            touched = [block for delta in deltas for block in delta.apply(index, new)]
            found.add(name, shapes[name], new)
            sparse = [block for block in touched if block is not None]
            # A position takes 8 bytes.
            if len(sparse) < len(touched) or sum(map(len, sparse)) * (8 + new.itemsize) > new.nbytes:
                patches.append(Patch(name, None, new))
            elif sparse:
                positions = np.concatenate(sparse)
                patches.append(Patch(name, positions, new[positions]))

    split_across_threads(enumerate(sorted(shapes)), stage)
    if found.hex() != digest:
        raise Mismatch("the weights after the delta do not match its digest")
    return patches
