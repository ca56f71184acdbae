"""Measuring each group's drift, which the staleness bound follows: the mean square of its log importance ratios."""

from collections.abc import Sequence

import torch
from torch import Tensor

from russet.trainer.text.packing import Example

DRIFT_CLAMP = 2.0
"""The largest log-ratio that one token counts for, so that a single rare token cannot decide a group's drift."""


def drift_terms(log_ratio: Tensor) -> Tensor:
    """Return each token's part in the drift."""
    return log_ratio.clamp(-DRIFT_CLAMP, DRIFT_CLAMP).square()


def drift_sums(examples: Sequence[Example], logprobs: Tensor, groups: int) -> Tensor:
    """Return each group's sum of drift terms and its number of tokens, as [2, groups]. Ranks can add these up.

    `logprobs` are the trainer's, for the examples' sampled tokens in order. An example with no weight is left out.
    """
    lengths = torch.tensor([len(each.logprobs) for each in examples])
    group = torch.tensor([each.group for each in examples]).repeat_interleave(lengths)
    counted = torch.tensor([float(each.weight > 0) for each in examples]).repeat_interleave(lengths)
    terms = drift_terms(logprobs.cpu() - torch.tensor([value for each in examples for value in each.logprobs]))
    return torch.zeros(2, groups).index_add_(1, group, torch.stack([terms * counted, counted]))
