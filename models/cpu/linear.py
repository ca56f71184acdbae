"""float32 linear layers through oneDNN, which on x86 processors is up to twice as fast as torch's own choice."""

import math
import platform
from typing import Any

import psutil
import torch
from torch import Tensor, nn

USABLE = platform.machine() in ("x86_64", "AMD64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")
PACK_AFTER = 24
"""Passes at the same weights, by which time packing them has paid for itself."""


def speed_up(model: nn.Module) -> list["Linear"]:
    """Does nothing where oneDNN is missing or is not known to help."""
    layers: list[Any] = [each for each in model.modules() if type(each) is nn.Linear and USABLE]
    for layer in layers:
        layer.__class__ = Linear
    return layers


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` on any device, with no gradient."""
    suits = USABLE and inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() and weight.numel()
    return _product(inputs, weight) if suits else inputs @ weight.T


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), gradient, wanted = context.saved_tensors, gradients[0], context.needs_input_grad
        by_weight = _product(gradient.flatten(0, -2).T, inputs.flatten(0, -2).T) if wanted[1] else None
        return _product(gradient, weight.T) if wanted[0] else None, by_weight


class Linear(nn.Linear):
    packed: Tensor | None = None
    """A copy of the weight in the processor's own order. Whoever changes the weight sets this to None."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != torch.float32 or not input.is_cpu or not input.numel():
            return super().forward(input)
        if not torch.is_grad_enabled():
            return _product(input, self.weight if self.packed is None else self.packed, self.bias)
        output: Tensor = _Differentiable.apply(input, self.weight)  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias


def pack(layers: list[Linear], memory: float = math.inf) -> None:
    """Only where the second copy is small beside the memory that is free, and beside `memory` bytes."""
    layers = [layer for layer in layers if layer.weight.is_cpu and layer.weight.dtype == torch.float32]
    if 4 * sum(layer.weight.nbytes for layer in layers) < min(memory, psutil.virtual_memory().available):
        for layer in (each for each in layers if each.packed is None):
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
