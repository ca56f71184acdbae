"""Quantising float weights to the int8g64 plane, on whatever device they are on."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from russet.weights.planes import GROUP

MAX_CODE = 255
SPARE_CODES = 2
"""Codes left free at each end of a group, so that its extreme weights can drift without forcing a new scale."""
MIN_SCALE = 1e-8


@dataclass(frozen=True)
class Int8Grid:
    """The scale and bias of each group of 64 weights in a tensor. A code stands for `code * scale + bias`.

    Both are bfloat16, as [..., groups].
    """

    scales: Tensor
    biases: Tensor

    @classmethod
    def fit(cls, weights: Tensor) -> Self:
        """Choose each group's scale and bias so that its weights span nearly the whole range of codes."""
        low, high = _split_into_groups(weights).aminmax(dim=-1)
        step = ((high - low) / (MAX_CODE - 2 * SPARE_CODES)).clamp_(min=MIN_SCALE)
        biases = _round_to_bfloat16(low - SPARE_CODES * step, up=False)
        scales = _round_to_bfloat16((high + SPARE_CODES * step - biases) / MAX_CODE, up=True).clamp_(min=MIN_SCALE)
        # The scale's last bit is set. With an even significand, one bfloat16 weight in 200 lies exactly between two
        # codes, and flips between them at every step.
        return cls((scales.view(torch.int16) | 1).view(torch.bfloat16), biases)

    def refit(self, weights: Tensor) -> "Int8Grid":
        """Return a grid in which only the groups that have a weight out of range are fitted again.

        The others keep their scales, because a new scale changes all of a group's codes and so enlarges the delta.
        """
        groups = _split_into_groups(weights)
        lowest_code, highest_code = (torch.stack(groups.aminmax(dim=-1)) - self.biases) / self.scales
        out_of_range = (lowest_code < -0.5) | (highest_code > MAX_CODE + 0.5)
        if not out_of_range.any():
            return self
        refitted = Int8Grid.fit(groups[out_of_range])
        grid = Int8Grid(self.scales.clone(), self.biases.clone())
        grid.scales[out_of_range] = refitted.scales[:, 0]
        grid.biases[out_of_range] = refitted.biases[:, 0]
        return grid

    def codes(self, weights: Tensor) -> Tensor:
        """Quantise `weights` to uint8 codes of the same shape."""
        return self._float_codes(weights).to(torch.uint8).flatten(-2)

    def round(self, weights: Tensor) -> Tensor:
        """Quantise and dequantise `weights`, which gives the float32 values that workers compute with."""
        return self._float_codes(weights).mul_(self.scales[..., None]).add_(self.biases[..., None]).flatten(-2)

    def _float_codes(self, weights: Tensor) -> Tensor:
        """Return each weight's code as a float32, as [..., groups, 64]."""
        offsets = _split_into_groups(weights) - self.biases[..., None]
        return offsets.div_(self.scales[..., None]).round_().clamp_(0, MAX_CODE)


def _split_into_groups(weights: Tensor) -> Tensor:
    """Reshape the last dimension to [groups, 64], in float32."""
    return weights.float().reshape(*weights.shape[:-1], weights.shape[-1] // GROUP, GROUP)


def _round_to_bfloat16(values: Tensor, up: bool) -> Tensor:
    """Round to bfloat16 towards plus infinity if `up`, and otherwise towards minus infinity."""
    nearest = values.bfloat16()
    beyond = torch.nextafter(nearest, torch.full_like(nearest, torch.inf if up else -torch.inf))
    return torch.where(nearest < values if up else nearest > values, beyond, nearest)
