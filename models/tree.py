"""Sequences laid out as a prefix tree, so that whatever they share is computed once.

A group's prompt, the chat template's opening and identical completions all become shared nodes.
Nodes are numbered depth first, so node j is an ancestor of node i exactly when j <= i < ends[j].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]
BLOCK = 256
"""Short branches share an attention call up to this many nodes. A longer branch has its own."""


@dataclass(frozen=True)
class Block:
    """Nodes that attend in one call. They can see only one another and `ancestors`."""

    start: int
    stop: int
    ancestors: Indices


class Tree:
    def __init__(self, sequences: Sequence[ArrayLike], on_cpu: bool = False) -> None:
        block = BLOCK // 2 if on_cpu else BLOCK  # There a call costs little, beside the masked scores in a larger one.
        arrays = [np.asarray(sequence, np.int64) for sequence in sequences]
        most = sum(map(len, arrays))
        tokens, positions, parents, ends = (np.empty(most, np.int64) for _ in range(4))
        self.paths: list[Indices] = [tokens[:0]] * len(arrays)
        """For each sequence, its tokens' nodes."""
        self.blocks: list[Block] = []
        size, previous, path = 0, tokens[:0], tokens[:0]
        for index in sorted(range(len(arrays)), key=lambda index: arrays[index].tobytes()):
            sequence = arrays[index]
            shared = _common_length(previous, sequence)
            start, size = size, size + len(sequence) - shared
            path = np.concatenate([path[:shared], np.arange(start, size)])
            tokens[start:size] = sequence[shared:]
            positions[start:size] = np.arange(shared, len(sequence))
            parents[start:size] = np.concatenate([[-1], path])[shared:-1]
            ends[path] = size
            if self.blocks and (size - self.blocks[-1].start <= block or size == start):
                self.blocks[-1] = Block(self.blocks[-1].start, size, self.blocks[-1].ancestors)
            else:
                self.blocks.append(Block(start, size, path[:shared]))
            self.paths[index], previous = path, sequence
        self.tokens, self.positions, self.parents, self.ends = (
            tokens[:size],
            positions[:size],
            parents[:size],
            ends[:size],
        )

    def __len__(self) -> int:
        return len(self.tokens)


def _common_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
