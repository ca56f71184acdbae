"""The output layer and its softmax, computed one slice of the vocabulary at a time to save memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from russet.models.cpu.linear import matmul_transposed
from russet.models.devices import work_sizes

MIN_SLICE_IDS = 256


def target_logprobs(hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return `(hidden @ weight.T / temperature).log_softmax(-1)[rows, targets]` in float32, with its gradient."""
    if padding := -len(hidden) % work_sizes(hidden.device).matrix_alignment:
        hidden = functional.pad(hidden, (0, 0, 0, padding))
    logprobs: Tensor = _TargetLogprobs.apply(hidden, weight, rows, targets, temperature)  # type: ignore[no-untyped-call]
    return logprobs


class _Slice(NamedTuple):
    """The logits of one range of token ids."""

    ids: slice
    logits: Tensor
    """Float32 and divided by the temperature, as [ids, positions]."""
    target_offsets: Tensor
    """Each target's index in the slice, clamped to lie within it."""
    has_target: Tensor
    """Whether each target really is in the slice."""


def _vocabulary_slices(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Iterator[_Slice]:
    """Compute and yield the logits, one slice of the vocabulary at a time."""
    sizes = work_sizes(hidden.device)
    width = max(MIN_SLICE_IDS, sizes.logits_per_slice // max(hidden.shape))
    width += -width % sizes.matrix_alignment
    for start in range(0, len(weight), width):
        ids = slice(start, start + width)
        logits = matmul_transposed(weight[ids], hidden).float()
        if temperature != 1:
            logits.div_(temperature)
        offsets = (targets - start).clamp_(0, len(logits) - 1)
        yield _Slice(ids, logits, offsets, offsets + start == targets)


class _TargetLogprobs(torch.autograd.Function):
    """An online softmax over vocabulary slices. The backward pass computes each slice's logits again."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        target_logits = hidden.new_zeros(len(rows), dtype=torch.float32)
        maximum = hidden.new_full([len(hidden)], -torch.inf, dtype=torch.float32)
        sum_exp = torch.zeros_like(maximum)
        for _, logits, offsets, has_target in _vocabulary_slices(hidden, weight, targets, temperature):
            target_logits = torch.where(has_target, logits[offsets, rows], target_logits)
            new_maximum = torch.maximum(maximum, logits.amax(0))
            sum_exp = sum_exp * (maximum - new_maximum).exp() + logits.sub_(new_maximum).exp_().sum(0)
            maximum = new_maximum
        context.save_for_backward(hidden, weight, rows, targets, maximum, sum_exp)
        context.temperature = temperature
        return target_logits - maximum[rows] - sum_exp.log()[rows]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, targets, maximum, sum_exp = context.saved_tensors
        gradient = gradients[0] / context.temperature
        softmax_scale = -torch.zeros_like(sum_exp).index_add_(0, rows, gradient) / sum_exp
        hidden_grad = hidden.new_zeros(hidden.T.shape, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if context.needs_input_grad[1] else None
        for ids, logits, offsets, has_target in _vocabulary_slices(hidden, weight, targets, context.temperature):
            logits_grad = logits.sub_(maximum).exp_().mul_(softmax_scale)
            logits_grad.index_put_((offsets, rows), gradient * has_target, accumulate=True)
            logits_grad = logits_grad.to(hidden.dtype)
            hidden_grad += matmul_transposed(weight[ids].T, logits_grad.T)
            if weight_grad is not None:
                weight_grad[ids] = matmul_transposed(logits_grad, hidden.T)
        return hidden_grad.T.to(hidden.dtype), weight_grad, None, None, None
