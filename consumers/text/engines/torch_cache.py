"""What the torch engine remembers of each line, and the layouts that fill it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from russet.consumers.text.engines.kv_slots import Copies, KVSlots, shared_start
from russet.models.cpu import attention
from russet.models.layouts import TreeLayout
from russet.models.tree import Tree

MOST_AFTER_TEMPLATE = 1024
"""Going on from a template takes a mask, and for more tokens than this the mask costs more than the template."""


@dataclass(frozen=True)
class Parked:
    """One line of a cache."""

    length: int
    keys_values: dict[int, Tensor]
    windows: dict[int, Tensor]


@dataclass(frozen=True)
class Opening:
    """The last prompt that was computed. The next ones are likely to begin with the same template."""

    tokens: Sequence[int] = ()
    by_layer: dict[int, Tensor] = field(default_factory=dict)
    """Keys and values, or a convolution's inputs: [..., tokens, channels]"""


def _new_cache(like: Tensor, lines: int, positions: int) -> tuple[Tensor, Tensor]:
    shape = lines, like.shape[0], positions, like.shape[2]
    return like.new_zeros(shape), like.new_zeros(shape)


class Cache:
    def __init__(self, device: torch.device) -> None:
        self.device, self.lines = device, KVSlots()
        self.keys_values: dict[int, tuple[Tensor, Tensor]] = {}
        """By layer: twice [lines, key heads, positions, dim], with room to spare in lines and positions."""
        self.windows: dict[int, Tensor] = {}
        """By layer: [lines, width, channels]"""

    def room(self, layer: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, grown to hold every line. `like` is [key heads, tokens, dim]."""
        old = self.keys_values.get(layer)
        if size := self.lines.room((0, 0) if old is None else (old[0].shape[0], old[0].shape[2])):
            # Zeros, since a masked NaN would still spoil the weighted sum.
            grown = (attention.new_cache if attention.suits(like) else _new_cache)(like, *size)
            self.keys_values[layer] = grown
            for new, before in zip(grown, old or (), strict=False):
                kept = before[: len(self.lines), :, : size[1]]
                new[: kept.shape[0], :, : kept.shape[2]] = kept
        return self.keys_values[layer]

    def park(self, row: int) -> Parked:
        length = self.lines.lengths[line := self.lines.of_rows[row]]
        keys_values = {
            layer: torch.stack([each[line, :, :length] for each in stored])
            for layer, stored in self.keys_values.items()
        }
        return Parked(length, keys_values, {layer: stored[line].clone() for layer, stored in self.windows.items()})

    def add_windows(self, layer: int, windows: Tensor) -> None:
        self.windows[layer] = torch.cat([self.windows[layer], windows]) if layer in self.windows else windows

    def keep(self, rows: Sequence[int]) -> None:
        self.copy(self.lines.keep(rows))

    def copy(self, copies: Copies) -> None:
        """Follow a change to the lines."""
        if copies:
            new, old = torch.tensor(copies, device=self.device).T
            longest = max(self.lines.lengths[line] for line, _ in copies)
            for layer in self.keys_values:
                # Only a fork can need more room, and growing first would lose the lines that move down.
                stored = self.keys_values[layer]
                stored = self.room(layer, stored[1][0]) if copies[0][0] > copies[0][1] else stored
                for each in stored:
                    each[new, :, :longest] = each[old, :, :longest]
        if self.windows:
            sources = dict(copies)
            order = torch.tensor([sources.get(line, line) for line in range(len(self.lines))], device=self.device)
            self.windows = {layer: window[order] for layer, window in self.windows.items()}


class Prefill(TreeLayout):
    """Computes prompts as a tree, from where they leave the last one, and gives each a line of the cache."""

    def __init__(self, cache: Cache, prompts: Sequence[Sequence[int]], copies: Sequence[int], last: Opening) -> None:
        known, longest = shared_start(prompts, last.tokens), max(map(len, prompts))
        super().__init__(Tree(prompts), cache.device, known if longest - known <= MOST_AFTER_TEMPLATE else 0)
        paths = self.tree.paths
        padded = np.stack([np.pad(path, (0, longest - len(path)), "edge") for path in paths])
        self._nodes = torch.from_numpy(padded).to(cache.device)
        self.ends = self._nodes[:, -1] - self.known
        """For each prompt, its last token's place in this pass."""
        self._cache, self._lines = cache, slice(len(cache.lines), len(cache.lines) + len(paths))
        self.of_rows = cache.lines.add([len(path) for path in paths], copies)
        self._last, self.opening = last, Opening(prompts[-1])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        both = self._whole(layer, torch.stack([key, value]))
        for stored, new in zip(self._cache.room(layer, key), both, strict=True):
            stored[self._lines, :, : self._nodes.shape[1]] = new[:, self._nodes].transpose(0, 1)
        return super().attend(layer, query, both[0], both[1], scale)

    def window(self, layer: int, values: Tensor, width: int) -> Tensor:
        windows = super().window(layer, self._whole(layer, values), width)
        self._cache.add_windows(layer, windows[self.ends])
        return windows

    def _whole(self, layer: int, new: Tensor) -> Tensor:
        whole = torch.cat([self._last.by_layer[layer][..., : self.known, :], new], dim=-2) if self.known else new
        self.opening.by_layer[layer] = whole.index_select(-2, self._nodes[-1, : len(self.opening.tokens)])
        return whole


class Resume:
    """Gives a parked row a line of the cache again, and computes more tokens on it."""

    def __init__(self, cache: Cache, parked: Parked, tokens: Sequence[int]) -> None:
        length = parked.length + len(tokens)
        self.tokens = torch.tensor(tokens, device=cache.device)
        self.positions = torch.arange(parked.length, length, device=cache.device)
        self._mask = torch.arange(length, device=cache.device) <= self.positions[:, None]
        self._cache, self._parked, self._line = cache, parked, len(cache.lines)
        cache.lines.add([length], [1])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        both = torch.cat([self._parked.keys_values[layer], torch.stack([key, value])], dim=2)
        for stored, new in zip(self._cache.room(layer, key), both, strict=True):
            stored[self._line, :, : both.shape[2]] = new
        keys, values = both.repeat_interleave(len(query) // len(key), 1)[:, None]
        output = functional.scaled_dot_product_attention(query[None], keys, values, attn_mask=self._mask, scale=scale)
        return output[0].transpose(0, 1)

    def window(self, layer: int, values: Tensor, width: int) -> Tensor:
        windows = torch.cat([self._parked.windows[layer][1:], values]).unfold(0, width, 1).transpose(1, 2)
        self._cache.add_windows(layer, windows[-1:].clone())
        return windows


class Step:
    """One new token on every line of the cache."""

    def __init__(self, cache: Cache, tokens: Sequence[int]) -> None:
        (by_line, forks), device = cache.lines.extend(tokens), cache.device
        if forks:
            cache.copy(forks)
        self.tokens = torch.tensor(by_line, device=device)
        self.positions = torch.tensor(cache.lines.lengths, device=device) - 1
        self._cache, self._longest = cache, max(cache.lines.lengths)
        self._lines = torch.arange(len(by_line), device=device)
        self._mask = (torch.arange(self._longest, device=device) <= self.positions[:, None])[:, None, None]
        self._sums: dict[torch.Size, attention.Sums] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        stored = self._cache.room(layer, key)
        for each, new in zip(stored, (key, value), strict=True):
            each[self._lines, :, self.positions] = new.transpose(0, 1)
        if self._mask.dtype == torch.bool:  # Or every layer would convert it.
            self._mask = torch.where(self._mask, 0.0, -torch.inf).to(key.dtype)
        if attention.suits(key):
            if (shape := stored[0].shape) not in self._sums:
                self._sums[shape] = attention.Sums(shape, len(query), len(self._lines), self._longest)
            return self._sums[shape].attend(query.transpose(0, 1) * scale, *stored, self._mask[:, 0])
        keys, values = (each[: len(self._lines), :, : self._longest] for each in stored)
        # The query heads that share a key head stand in as that head's positions, so no key is repeated.
        grouped = query.transpose(0, 1).unflatten(1, (len(key), -1))
        output = functional.scaled_dot_product_attention(grouped, keys, values, attn_mask=self._mask, scale=scale)
        return output.flatten(1, 2)

    def window(self, layer: int, values: Tensor, width: int) -> Tensor:
        stored = self._cache.windows
        stored[layer] = torch.cat([stored[layer][:, 1:], values[:, None]], dim=1)
        return stored[layer]
