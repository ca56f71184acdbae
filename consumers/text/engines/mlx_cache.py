"""A batch's cache for mlx-lm's layers, changed in place. mlx-lm's own copies all of it whenever a row comes or goes."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache

from russet.consumers.text.engines.kv_slots import Copies, KVSlots

STARTS = (2, 8, 20)
"""At these layers the device starts on what it has been told so far, while Python describes the rest."""

Plain = list[Any]
"""One sequence's cache, as mlx-lm makes it."""


class _KeysValues:
    """One attention layer's. `offset`, `make_mask` and `update_and_fetch` are what mlx-lm asks of a cache."""

    def __init__(self, lines: KVSlots, starts: bool) -> None:
        self._lines, self._starts = lines, starts
        self.state: list[Any] = []
        """Keys and values: [lines, key heads, positions, dim], with room to spare in lines and positions."""
        self.offset = self.places = self.mask = mx.array(0)

    def make_mask(self, *_: Any, **__: Any) -> Any:
        return self.mask

    def update_and_fetch(self, *new: Any) -> list[Any]:
        self.grow(new)
        for stored, each in zip(self.state, new, strict=True):
            stored[self.places, :, self.offset] = each[:, :, 0]
        if self._starts:
            mx.async_eval(self.state)
        return [stored[: len(self._lines), :, : self.mask.shape[-1]] for stored in self.state]

    def grow(self, like: Sequence[Any]) -> None:
        if size := self._lines.room(self.state[0].shape[::2] if self.state else (0, 0)):
            # Zeros, since a masked NaN would still spoil the weighted sum.
            grown = [mx.zeros((size[0], each.shape[1], size[1], each.shape[3]), each.dtype) for each in like]
            for new, old in zip(grown, self.state, strict=False):
                kept = old[: len(self._lines), :, : size[1]]
                new[: kept.shape[0], :, : kept.shape[2]] = kept
            self.state = grown


class Cache:
    def __init__(self, like: Plain) -> None:
        self.lines = KVSlots()
        self.layers = [
            _KeysValues(self.lines, number in STARTS) if isinstance(each, KVCache) else ArraysCache(1)
            for number, each in enumerate(like)
        ]
        self._attending = [layer for layer in self.layers if isinstance(layer, _KeysValues)]

    @property
    def state(self) -> list[Any]:
        return [layer.state for layer in self.layers]

    def add(self, sequences: Sequence[Plain], copies: Sequence[int]) -> list[int]:
        """Give each a line. Returns each new row's place among them."""
        first, lengths = len(self.lines), [max(layer.size() for layer in each) for each in sequences]
        places = self.lines.add(lengths, copies)
        for layer, plains in zip(self.layers, zip(*sequences, strict=True), strict=True):
            if not isinstance(layer, _KeysValues):
                layer[0] = mx.concatenate([each[0] for each in (layer, *plains) if each[0] is not None])
                continue
            layer.grow(plains[0].state[:2])
            for line, plain in enumerate(plains, first):
                for stored, new in zip(layer.state, plain.keys_and_values(), strict=True):
                    stored[line : line + 1, :, : plain.offset] = new
        return places

    def park(self, row: int) -> Plain:
        length, parked = self.lines.lengths[line := self.lines.of_rows[row]], []
        for layer in self.layers:
            # Indexing by an array copies. A slice would keep the whole batch alive.
            if isinstance(layer, _KeysValues):
                (plain := KVCache()).state = (*(each[:, :, :length][mx.array([line])] for each in layer.state), length)
            else:
                (plain := ArraysCache(1))[0] = layer[0][mx.array([line])]
            parked.append(plain)
        mx.eval([layer.state for layer in parked])
        return parked

    def keep(self, rows: Sequence[int]) -> None:
        self._copy(self.lines.keep(rows))

    def extend(self, tokens: Sequence[int]) -> Any:
        """Get ready for a token on every row. -> [lines, 1]"""
        by_line, forks = self.lines.extend(tokens)
        if forks:
            for layer in self._attending:
                layer.grow(layer.state)
            self._copy(forks)
        places, offset = mx.arange(len(by_line)), mx.array([length - 1 for length in self.lines.lengths])
        mask = (mx.arange(max(self.lines.lengths)) <= offset[:, None])[:, None, None]
        for layer in self._attending:
            layer.places, layer.offset, layer.mask = places, offset, mask
        return mx.array(by_line)[:, None]

    def _copy(self, copies: Copies) -> None:
        if copies:
            (new, old), longest = mx.array(copies).T, max(self.lines.lengths[line] for line, _ in copies)
            arrays = [stored for layer in self._attending for stored in layer.state]
            # MLX writes in place only to an array that nothing is still waiting to read.
            mx.eval(taken := [stored[:, :, :longest][old] for stored in arrays])
            for stored, each in zip(arrays, taken, strict=True):
                stored[new, :, :longest] = each
        sources = dict(copies)
        for layer in self.layers:
            if not isinstance(layer, _KeysValues):
                layer[0] = layer[0][mx.array([sources.get(line, line) for line in range(len(self.lines))])]
