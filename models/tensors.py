"""From torch's parameters to the plane's tensors, which have the names and shapes of a model's own files."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from russet.models.quantising import Grid
from russet.weights.planes import Bits, WeightFormat, quantised_part_names

_STACKED = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def plain_name(name: str) -> str:
    """Without what peft adds."""
    return name.replace(".base_layer.", ".").replace(".default.", ".")


def pieces(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of a parameter, or of anything with its leading dimensions. transformers stacks a layer's experts."""
    stem, _, last = name.rpartition(".")
    if not stem.endswith(".experts"):
        yield name, tensor
        return
    for number, expert in enumerate(tensor):
        for matrix, view in zip(_STACKED[last], expert.chunk(len(_STACKED[last])), strict=True):
            yield f"{stem}.{number}.{matrix}.weight", view


def is_quantised(form: WeightFormat, name: str, shape: tuple[int, ...]) -> bool:
    piece, view = next(pieces(name, torch.empty(shape, device="meta")))
    return form.quantises(piece, tuple(view.shape))


def encoded(weights: Tensor, grid: Grid | None) -> list[Tensor]:
    """A parameter as it is published, in tensors of its own: bfloat16, or as codes, scales and biases."""
    return (
        [grid.codes(weights), grid.scales.clone(), grid.biases.clone()]
        if grid
        else [weights.to(torch.bfloat16, copy=True)]
    )


def named_bits(name: str, tensors: list[Tensor]) -> Iterator[tuple[str, Bits]]:
    """What `encoded` gave for a whole parameter, as the plane's tensors."""
    for index, tensor in enumerate(tensors):
        for piece, view in pieces(name, tensor):
            yield quantised_part_names(piece)[index] if index else piece, _as_bits(view)


def as_bfloat16(rounded: Tensor) -> Tensor:
    """A copy of a tensor whose values bfloat16 holds exactly."""
    if rounded.dtype != torch.float32 or not rounded.is_cpu or not rounded.numel():
        return rounded.to(torch.bfloat16, copy=True)
    # Not by torch: it would give this thread its own team of threads, and then every team stops spinning, and is slow.
    return torch.from_numpy(rounded.numpy().view(np.int16)[..., 1::2].copy()).view(torch.bfloat16)


def to_bits(rounded: Tensor) -> Bits:
    """Takes no memory on a GPU, which a cache may have filled."""
    return _as_bits(as_bfloat16(rounded) if rounded.is_cpu else rounded.cpu().bfloat16())


def _as_bits(tensor: Tensor) -> Bits:
    return (
        tensor.cpu().numpy() if tensor.dtype == torch.uint8 else tensor.view(torch.int16).cpu().numpy().view(np.uint16)
    )


def from_bits(bits: Bits) -> Tensor:
    return torch.tensor(bits.view(np.int16)).view(torch.bfloat16)
