"""Advantages and the policy losses, as pure functions.

A loss gives each token's term, and whether the token is masked or clipped. Its ratios are to the workers' own
probabilities, so they cover both staleness and an engine's rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from russet.trainer.config import TrainSection

RATIO_CAP = 5.0
TRUST_RADIUS = 0.2
LARGEST_LOG_RATIO = 20.0
"""Far past every clip, and far short of an overflow."""


@dataclass(frozen=True)
class Tokens:
    """Each is [tokens]."""

    logprobs: Tensor
    worker_logprobs: Tensor
    advantage: Tensor
    sample: Tensor
    """The number of each token's sample."""

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.worker_logprobs


def advantages(rewards: Tensor, scale: bool = False) -> Tensor:
    """Centre each group's rewards. [groups, samples] -> [groups, samples]"""
    # The mean of equal floats need not equal them; the mean of zeros does.
    shifted = rewards - rewards[:, :1]
    centred = shifted - shifted.mean(dim=1, keepdim=True)
    return centred / (centred.std(dim=1, keepdim=True) + 1e-4) if scale else centred


def dppo(tokens: Tokens, config: TrainSection) -> tuple[Tensor, Tensor]:
    """A token is masked when its probability has already moved far from the worker's, and would move further."""
    with torch.no_grad():
        gap = tokens.logprobs.exp() - tokens.worker_logprobs.exp()
        masked = (gap.abs() > TRUST_RADIUS) & (tokens.advantage * gap > 0)
        ratio = tokens.log_ratio.clamp(max=math.log(RATIO_CAP)).exp()
    return -(tokens.advantage * ratio).masked_fill(masked, 0.0) * tokens.logprobs, masked


def grpo(tokens: Tokens, config: TrainSection) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective on each token's ratio."""
    return _clipped(tokens.log_ratio, tokens.advantage, config, usual=0.2)


def gspo(tokens: Tokens, config: TrainSection) -> tuple[Tensor, Tensor]:
    """The same on each sample's ratio, which is the geometric mean of its tokens'."""
    lengths = tokens.sample.bincount()
    means = tokens.logprobs.new_zeros(len(lengths)).index_add(0, tokens.sample, tokens.log_ratio) / lengths.clamp(min=1)
    # The paper's 0.0003 is less than a worker's rounding, and would clip about half of all fresh samples.
    return _clipped(means[tokens.sample], tokens.advantage, config, usual=0.03)


def cispo(tokens: Tokens, config: TrainSection) -> tuple[Tensor, Tensor]:
    """The ratio is a capped weight, so a clipped token still has a gradient."""
    log_ratio, cap = tokens.log_ratio.detach(), math.log(1 + (config.clip_high or RATIO_CAP - 1))
    return -tokens.advantage * log_ratio.clamp(max=cap).exp() * tokens.logprobs, log_ratio > cap


def kl_terms(logprobs: Tensor, others: Tensor) -> Tensor:
    """Each token's estimate of the KL to another model (Schulman's k3). None is negative, so none hides another."""
    gap = (others - logprobs).clamp(max=LARGEST_LOG_RATIO)
    return gap.exp() - gap - 1


def _clipped(log_ratio: Tensor, advantage: Tensor, config: TrainSection, usual: float) -> tuple[Tensor, Tensor]:
    ratio, low = log_ratio.clamp(max=LARGEST_LOG_RATIO).exp(), config.clip_low or usual
    bounded = torch.where(
        advantage > 0, ratio.clamp(max=1 + (config.clip_high or low)), ratio.clamp(1 - low, config.dual_clip)
    )
    return -advantage * bounded, bounded != ratio


LOSSES: dict[str, Callable[[Tokens, TrainSection], tuple[Tensor, Tensor]]] = {
    loss.__name__: loss for loss in (dppo, grpo, gspo, cispo)
}
