"""Groups to micro-batches of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from russet.queues.records import Group, Sample
from russet.trainer.losses import advantages


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    sample: Sample
    advantage: float
    version: int


def pack(groups: Sequence[Group], budget: int) -> list[list[Example]]:
    """Micro-batches of at most `budget` tokens, or of one sample where that alone is longer.

    A group stays together wherever it fits, since its prompt is computed once in each micro-batch that it is in.
    A sample with no advantage has no gradient, and is left out.
    """
    rewards = torch.tensor([[sample.reward for sample in group.samples] for group in groups], dtype=torch.float64)
    pieces: list[tuple[int, list[Example]]] = []
    for group, row in zip(groups, advantages(rewards).tolist(), strict=True):
        piece: list[Example] = []
        size = len(group.prompt_tokens)
        for sample, advantage in zip(group.samples, row, strict=True):
            if advantage == 0:
                continue
            if piece and size + len(sample.tokens) > budget:
                pieces.append((size, piece))
                piece, size = [], len(group.prompt_tokens)
            piece.append(Example(group.prompt_tokens, sample, advantage, group.first_version))
            size += len(sample.tokens)
        if piece:
            pieces.append((size, piece))
    # Largest first, each topped up with the smallest that remain.
    pieces.sort(key=lambda each: each[0])
    batches, low = [], 0
    while len(pieces) > low:
        size, batch = pieces.pop()
        while len(pieces) > low and size + pieces[low][0] <= budget:
            size, batch, low = size + pieces[low][0], batch + pieces[low][1], low + 1
        batches.append(batch)
    return batches
