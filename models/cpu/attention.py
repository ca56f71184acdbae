"""A decoding step's attention as weighted sums of the cache's rows, for float32 on x86 processors.

A step has only a few queries for each key head. Matrix routines are slow at that shape, while `embedding_bag` sums
rows at the speed of memory. Scores are such a sum too, if keys are stored with their positions last.
"""

import torch
from torch import Tensor
from torch.nn import functional

from russet.models.cpu.linear import USABLE


def suits(like: Tensor) -> bool:
    return USABLE and like.is_cpu and like.dtype == torch.float32


def new_cache(like: Tensor, lines: int, positions: int) -> tuple[Tensor, Tensor]:
    """Twice [lines, key heads, positions or more, dim]. A kernel is compiled and kept for each width of row."""
    values = like.new_zeros(lines, like.shape[0], positions + -positions % 16, like.shape[2])
    return like.new_zeros(values.mT.shape).mT, values


class Sums:
    """For one step, and every layer whose cache has this shape."""

    def __init__(self, shape: torch.Size, heads: int, lines: int, longest: int) -> None:
        _, key_heads, room, dim = shape
        blocks = torch.arange(lines * key_heads).repeat_interleave(heads // key_heads)[:, None]
        self._of_keys, self._of_values = blocks * dim + torch.arange(dim), blocks * room + torch.arange(longest)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """`query` is scaled: [lines, heads, dim]. The others are a layer's whole cache, and [lines, 1, longest]."""
        scores = _sums(self._of_keys, keys.mT, query).unflatten(0, query.shape[:2])[..., : mask.shape[-1]]
        return _sums(self._of_values, values, (scores + mask).softmax(-1)).view(query.shape)


def _sums(rows: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    flat = table.view(-1, table.shape[-1])
    return functional.embedding_bag(rows, flat, mode="sum", per_sample_weights=weights.reshape(rows.shape))
