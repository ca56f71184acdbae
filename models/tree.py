"""Token sequences merged into a prefix tree, so that whatever they share is computed once.

A group's prompt, the chat template's opening and identical completions all become shared nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Span:
    """The nodes from `start` up to `stop`. They attend only to one another and to `ancestors`."""

    start: int
    stop: int
    ancestors: Indices


class PrefixTree:
    """A tree with one node for each distinct prefix of some token sequences.

    Nodes are numbered depth first, so node j is node i or one of its ancestors exactly when j <= i < subtree_ends[j].
    """

    tokens: Indices
    positions: Indices
    """Each node's position in its sequences, which is its depth."""
    parents: Indices
    """Each node's parent, or -1 for a first token."""
    subtree_ends: Indices
    paths: list[Indices]
    """The nodes of each sequence, in the order that the sequences were given."""
    branches: list[Span]
    """The tree cut into chains, in node order. Each is what one sequence adds to those before it."""

    def __init__(self, sequences: Sequence[ArrayLike]) -> None:
        arrays = [np.asarray(sequence, np.int64) for sequence in sequences]
        tokens, positions, parents, subtree_ends = np.empty((4, sum(map(len, arrays))), np.int64)
        previous = path = np.empty(0, np.int64)
        self.paths = [path] * len(arrays)
        self.branches = []
        size = 0
        # In sorted order, a sequence shares its longest prefix with the one just before it.
        for index in sorted(range(len(arrays)), key=lambda index: arrays[index].tobytes()):
            sequence = arrays[index]
            shared = _common_prefix_length(previous, sequence)
            start = size
            size += len(sequence) - shared
            path = np.concatenate([path[:shared], np.arange(start, size)])
            tokens[start:size] = sequence[shared:]
            positions[start:size] = np.arange(shared, len(sequence))
            parents[start:size] = np.concatenate([[-1], path])[shared:-1]
            subtree_ends[path] = size
            if size > start:
                self.branches.append(Span(start, size, path[:shared]))
            self.paths[index] = path
            previous = sequence
        self.tokens = tokens[:size]
        self.positions = positions[:size]
        self.parents = parents[:size]
        self.subtree_ends = subtree_ends[:size]

    def __len__(self) -> int:
        return len(self.tokens)

    def blocks(self, limit: int) -> list[Span]:
        """Merge neighbouring branches into spans of at most `limit` nodes. A longer branch is a span by itself."""
        blocks: list[Span] = []
        for branch in self.branches:
            if blocks and branch.stop - blocks[-1].start <= limit:
                blocks[-1] = Span(blocks[-1].start, branch.stop, blocks[-1].ancestors)
            else:
                blocks.append(branch)
        return blocks


def _common_prefix_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
