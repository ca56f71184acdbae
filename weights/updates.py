"""Turning downloaded anchors and deltas into patches for a worker's model.

This is called staging. It decodes and checks a whole update while the engine goes on sampling, so the engine pauses
only to write the patches, and never holds weights that fail their digest.
"""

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

_POSITION_BYTES = 8


@dataclass(frozen=True)
class Patch:
    """New values for some or all of one tensor."""

    name: str
    positions: NDArray[np.int64] | None
    """Where the values go in the flattened tensor, or None for all of it. A repeated position has the same value."""
    values: Bits


class Weights(Protocol):
    """Access to a model's weights as published bit patterns. An engine provides it, and holds a worker's only copy."""

    @property
    def shapes(self) -> Shapes:
        """The shape of each tensor, by its published name."""

    def read(self, name: str) -> Bits:
        """Return a flattened copy of one tensor. Other threads may call this, but not during a `write`."""

    def write(self, patch: Patch) -> None:
        """Overwrite some or all of one tensor with the patch's values."""


class WrongTensors(Exception):
    """The published weights are intact, but their names or shapes are not those of the worker's model."""


def stage_anchor(path: Path, shapes: Shapes, digest: str) -> list[Patch]:
    """Check the anchor at `path`, and return patches that replace every tensor of a model with it.

    Raises Mismatch if it does not have `digest`, and WrongTensors if it does not have the model's `shapes`.
    """
    tensors = open_anchor(path)
    if digest_of(tensors) != digest:
        raise Mismatch("the anchor does not match its digest")
    for name in sorted(tensors.keys() | shapes.keys()):
        published = tensors[name].shape if name in tensors else None
        expected = shapes.get(name)
        if published != expected:
            raise WrongTensors(f"tensor {name} has shape {published} in the run's weights and {expected} in the model")
    return [Patch(name, None, bits.reshape(-1)) for name, bits in tensors.items()]


def stage_deltas(deltas: Sequence[Delta], shapes: Shapes, read: Callable[[str], Bits], digest: str) -> list[Patch]:
    """Apply `deltas` in order to copies of a model's tensors, and return patches that make the same change to it.

    `read` returns a flattened copy of a tensor, and is called from several threads. Raises Mismatch if the result
    does not have `digest`.
    """
    for delta in deltas:
        delta.check_tensor_count(len(shapes))
    patches: list[Patch] = []
    result = Digest()

    def stage_tensors(names: Iterator[tuple[int, str]]) -> None:
        for index, name in names:
            bits = read(name)
            changed = [positions for delta in deltas for positions in delta.apply(index, bits)]
            result.add(name, shapes[name], bits)
            if changed:
                patches.append(_smallest_patch(name, bits, changed))

    split_across_threads(enumerate(sorted(shapes)), stage_tensors)
    if result.hex() != digest:
        raise Mismatch("the weights after the delta do not match its digest")
    return patches


def _smallest_patch(name: str, bits: Bits, changed: list[NDArray[np.int64] | None]) -> Patch:
    """Return a patch of only the changed positions, or of the whole tensor if that is smaller or a block was dense."""
    sparse = [positions for positions in changed if positions is not None]
    sparse_bytes = sum(map(len, sparse)) * (_POSITION_BYTES + bits.itemsize)
    if len(sparse) < len(changed) or sparse_bytes > bits.nbytes:
        return Patch(name, None, bits)
    positions = np.concatenate(sparse)
    return Patch(name, positions, bits[positions])
