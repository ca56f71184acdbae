"""Advantages and the policy losses, as pure functions.

A loss returns each token's loss, and whether that token was masked or clipped. To add one, write such a function, list
it in `LOSSES`, and add its name to `TrainSection.loss`. Importance ratios are taken against the log-probabilities that
the workers reported, so they correct for both staleness and an engine's rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from russet.trainer.config import TrainSection

RATIO_CAP = 5.0
"""The largest importance weight in DPPO, and by default in CISPO."""
TRUST_RADIUS = 0.2
"""How far DPPO lets a token's probability move from the worker's before it masks the token."""
LARGEST_LOG_RATIO = 20.0
"""Log-ratios are clamped to this before `exp`. It is far beyond any clip, and far short of an overflow."""


@dataclass(frozen=True)
class LossInputs:
    """The sampled tokens of one micro-batch. Each field has one value for each token."""

    logprobs: Tensor
    """Under the trainer's present weights. Only this field has a gradient."""
    worker_logprobs: Tensor
    advantage: Tensor
    sample: Tensor
    """The index of the sample that the token belongs to."""

    @property
    def log_ratio(self) -> Tensor:
        """The log of each token's importance ratio: the trainer's probability over the worker's."""
        return self.logprobs - self.worker_logprobs


def advantages(rewards: Tensor, scale: bool = False) -> Tensor:
    """Subtract each group's mean from its rewards, which are [groups, samples].

    With `scale`, also divide by the group's standard deviation.
    """
    # Equal rewards must give exactly 0. The mean of equal floats need not equal them, but the mean of zeros does.
    shifted = rewards - rewards[:, :1]
    centred = shifted - shifted.mean(dim=1, keepdim=True)
    return centred / (centred.std(dim=1, keepdim=True) + 1e-4) if scale else centred


def dppo(tokens: LossInputs, config: TrainSection) -> tuple[Tensor, Tensor]:
    """DPPO: an importance-weighted policy gradient, with a trust region on probabilities and not on their ratio.

    A token is masked when its probability is already far from the worker's, and its advantage would move it further.
    """
    with torch.no_grad():
        gap = tokens.logprobs.exp() - tokens.worker_logprobs.exp()
        masked = (gap.abs() > TRUST_RADIUS) & (tokens.advantage * gap > 0)
        ratio = tokens.log_ratio.clamp(max=math.log(RATIO_CAP)).exp()
    return -(tokens.advantage * ratio).masked_fill(masked, 0.0) * tokens.logprobs, masked


def grpo(tokens: LossInputs, config: TrainSection) -> tuple[Tensor, Tensor]:
    """GRPO: PPO's clipped objective, on each token's importance ratio."""
    return _clipped_objective(tokens.log_ratio, tokens.advantage, config, default_clip=0.2)


def gspo(tokens: LossInputs, config: TrainSection) -> tuple[Tensor, Tensor]:
    """GSPO: PPO's clipped objective, on each sample's importance ratio, which is the geometric mean of its tokens'."""
    lengths = tokens.sample.bincount()
    means = tokens.logprobs.new_zeros(len(lengths)).index_add(0, tokens.sample, tokens.log_ratio) / lengths.clamp(min=1)
    # The paper's clip of 0.0003 is less than a worker's rounding, and would clip about half of all fresh samples.
    return _clipped_objective(means[tokens.sample], tokens.advantage, config, default_clip=0.03)


def cispo(tokens: LossInputs, config: TrainSection) -> tuple[Tensor, Tensor]:
    """CISPO: a policy gradient weighted by the capped importance ratio, so a clipped token still has a gradient."""
    log_ratio = tokens.log_ratio.detach()
    log_cap = math.log(1 + (config.clip_high or RATIO_CAP - 1))
    return -tokens.advantage * log_ratio.clamp(max=log_cap).exp() * tokens.logprobs, log_ratio > log_cap


def kl_terms(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Return each token's estimate of the KL divergence from the model of `logprobs` to the other model.

    This is Schulman's k3 estimator. It is never negative, so tokens that move in opposite directions do not cancel.
    """
    log_ratio = (other_logprobs - logprobs).clamp(max=LARGEST_LOG_RATIO)
    return log_ratio.exp() - log_ratio - 1


def _clipped_objective(
    log_ratio: Tensor, advantage: Tensor, config: TrainSection, default_clip: float
) -> tuple[Tensor, Tensor]:
    """Return PPO's loss with dual clipping for each token, and whether its ratio was clipped."""
    ratio = log_ratio.clamp(max=LARGEST_LOG_RATIO).exp()
    clip_low = config.clip_low or default_clip
    clip_high = config.clip_high or clip_low
    clipped = torch.where(advantage > 0, ratio.clamp(max=1 + clip_high), ratio.clamp(1 - clip_low, config.dual_clip))
    return -advantage * clipped, clipped != ratio


LOSSES: dict[str, Callable[[LossInputs, TrainSection], tuple[Tensor, Tensor]]] = {
    loss.__name__: loss for loss in (dppo, grpo, gspo, cispo)
}
