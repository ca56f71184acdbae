"""The log-probabilities of chosen tokens, with only a slice of the vocabulary's logits in memory at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from russet.models.cpu.linear import product

ON_CPU, ELSEWHERE = 1 << 21, 1 << 26
"""Logits in a slice: on a CPU few enough to stay in its cache, and on a GPU enough to keep it busy."""
NARROWEST = 256


def chosen_logprobs(hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """`(hidden @ weight.T / temperature).log_softmax(-1)[rows, targets]` in float32."""
    found: Tensor = _Chosen.apply(hidden, weight, rows, targets, temperature)  # type: ignore[no-untyped-call]
    return found


def _slices(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each slice, its logits as [ids, positions], each target's place in it, and which targets are in it."""
    width = max(NARROWEST, (ON_CPU if hidden.is_cpu else ELSEWHERE) // max(hidden.shape))
    for start in range(0, len(weight), width):
        part = slice(start, start + width)
        logits = product(weight[part], hidden).float()
        places = (targets - start).clamp_(0, len(logits) - 1)
        yield part, logits if temperature == 1 else logits.div_(temperature), places, places + start == targets


class _Chosen(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        chosen = hidden.new_zeros(len(rows), dtype=torch.float32)
        peak, total = (hidden.new_full([len(hidden)], value, dtype=torch.float32) for value in (-torch.inf, 0))
        for _, logits, places, inside in _slices(hidden, weight, targets, temperature):
            chosen = torch.where(inside, logits[places, rows], chosen)
            higher = torch.maximum(peak, logits.amax(0))
            peak, total = higher, total * (peak - higher).exp() + logits.sub_(higher).exp_().sum(0)
        context.save_for_backward(hidden, weight, rows, targets, peak, total)
        context.temperature = temperature
        return chosen - peak[rows] - total.log()[rows]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, targets, peak, total = context.saved_tensors
        gradient = gradients[0] / context.temperature
        scale = -torch.zeros_like(total).index_add_(0, rows, gradient) / total
        by_hidden = hidden.new_zeros(hidden.T.shape, dtype=torch.float32)
        by_weight = torch.empty_like(weight) if context.needs_input_grad[1] else None
        for part, logits, places, inside in _slices(hidden, weight, targets, context.temperature):
            by_logits = logits.sub_(peak).exp_().mul_(scale)
            by_logits = by_logits.index_put_((places, rows), gradient * inside, accumulate=True).to(hidden.dtype)
            by_hidden += product(weight[part].T, by_logits.T)
            if by_weight is not None:
                by_weight[part] = product(by_logits, hidden.T)
        return by_hidden.T.to(hidden.dtype), by_weight, None, None, None
