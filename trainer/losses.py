"""Advantages and the policy loss, as pure functions."""

import math

import torch
from torch import Tensor

RATIO_CAP = 5.0
TRUST_RADIUS = 0.2


def advantages(rewards: Tensor) -> Tensor:
    """Centre each group's rewards. [groups, samples] -> [groups, samples]"""
    # The mean of equal floats need not equal them; the mean of zeros does.
    shifted = rewards - rewards[:, :1]
    return shifted - shifted.mean(dim=1, keepdim=True)


def dppo(logprobs: Tensor, worker_logprobs: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it is masked. Everything is [tokens].

    A token is masked when its probability has already moved far from the worker's, and would move further.
    """
    with torch.no_grad():
        gap = logprobs.exp() - worker_logprobs.exp()
        masked = (gap.abs() > TRUST_RADIUS) & (advantage * gap > 0)
        ratio = (logprobs - worker_logprobs).clamp(max=math.log(RATIO_CAP)).exp()
    return -(advantage * ratio).masked_fill(masked, 0.0) * logprobs, masked
