"""Groups to examples, and examples to micro-batches of bounded size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from russet.models.scoring import Continuation
from russet.queues.text import TextGroup
from russet.trainer.config import TrainSection
from russet.trainer.text.losses import advantages


@dataclass(frozen=True)
class Example:
    """Plain lists, so that it can be sent to other ranks as JSON."""

    prompt: list[int]
    tokens: list[int]
    mask: list[bool]
    logprobs: list[float]
    """The worker's, for the tokens whose mask is set."""
    advantage: float = 0.0
    weight: float = 0.0
    """Of each of its tokens in the batch's loss, whatever micro-batch it is in."""
    fresh: bool = False
    """It was drawn from the trainer's present weights."""

    @property
    def continuation(self) -> Continuation:
        return Continuation(self.prompt, np.array(self.tokens, np.int32), np.array(self.mask, np.bool_))


def examples_of(groups: Sequence[TextGroup], config: TrainSection, limit: int, version: int) -> list[list[Example]]:
    """By group. A sample with no advantage has no gradient but the KL penalty's, and without one is left out."""
    rewards = torch.tensor(
        [[sample.reward for sample in group.experience.samples] for group in groups], dtype=torch.float64
    )
    lengths = [int(sample.mask.sum()) for group in groups for sample in group.experience.samples]
    over = config.average_over or ("sample" if config.loss == "gspo" else "limit")
    divisor = {"limit": len(lengths) * limit, "tokens": sum(lengths)}.get(over)
    return [
        [
            Example(
                group.experience.prompt_tokens,
                sample.tokens.tolist(),
                sample.mask.tolist(),
                sample.logprobs[sample.mask].tolist(),
                advantage,
                1 / (divisor or len(lengths) * int(sample.mask.sum())),
                group.first_version == version,
            )
            for sample, advantage in zip(group.experience.samples, row, strict=True)
            if advantage or config.kl_penalty
        ]
        for group, row in zip(groups, advantages(rewards, config.scale_rewards).tolist(), strict=True)
    ]


def size_of(group: Sequence[Example]) -> int:
    return len(group[0].prompt) + sum(len(example.tokens) for example in group) if group else 0


def pack(groups: Sequence[Sequence[Example]], budget: int, enough: float = math.inf) -> list[list[Example]]:
    """Micro-batches of at most `budget` tokens, or of one sample where that alone is longer.

    A group stays together wherever it fits, since its prompt is computed once in each micro-batch that it is in.
    Groups share a micro-batch only up to `enough` tokens.
    """
    pieces: list[tuple[int, list[Example]]] = []
    for group in filter(None, groups):
        piece: list[Example] = []
        size = len(group[0].prompt)
        for example in group:
            if piece and size + len(example.tokens) > budget:
                pieces.append((size, piece))
                piece, size = [], len(example.prompt)
            piece.append(example)
            size += len(example.tokens)
        pieces.append((size, piece))
    # Largest first, each topped up with the smallest that remain.
    pieces.sort(key=lambda each: each[0])
    batches, low = [], 0
    while len(pieces) > low:
        size, batch = pieces.pop()
        while len(pieces) > low and size + pieces[low][0] <= min(budget, enough):
            size, batch, low = size + pieces[low][0], batch + pieces[low][1], low + 1
        batches.append(batch)
    return batches
