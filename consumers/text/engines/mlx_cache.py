"""The MLX engine's KV cache, which changes in place. mlx-lm's batch cache is copied whenever a row comes or goes."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache

from russet.consumers.text.engines.kv_slots import KVSlots, SlotCopies

ASYNC_EVAL_LAYERS = (2, 8, 20)
"""At these layers the device starts on the work queued so far, while Python builds the rest of the step."""

SequenceCache = list[Any]
"""mlx-lm's own cache for one sequence, with an entry for each layer."""


class _AttentionCache:
    """One attention layer's keys and values for all the slots.

    `offset`, `make_mask` and `update_and_fetch` are the interface that mlx-lm's layers expect of a cache.
    """

    def __init__(self, slots: KVSlots, evaluates_early: bool) -> None:
        self._slots = slots
        self._evaluates_early = evaluates_early
        self.state: list[Any] = []
        """The keys and the values. Each is [slots, key heads, positions, dim], with spare slots and positions."""
        # `BatchCache.append_tokens` sets these three before each step.
        self.offset = mx.array(0)
        self.slot_indices = mx.array(0)
        self.mask = mx.array(0)

    def make_mask(self, *_: Any, **__: Any) -> Any:
        """Return this step's mask, which hides the positions past each slot's length."""
        return self.mask

    def update_and_fetch(self, *keys_values: Any) -> list[Any]:
        """Store each slot's new key and value, and return all the keys and values as far as the longest slot."""
        self.grow_if_needed(keys_values)
        for stored, new in zip(self.state, keys_values, strict=True):
            stored[self.slot_indices, :, self.offset] = new[:, :, 0]
        if self._evaluates_early:
            mx.async_eval(self.state)
        return [stored[: len(self._slots), :, : self.mask.shape[-1]] for stored in self.state]

    def grow_if_needed(self, like: Sequence[Any]) -> None:
        """Reallocate the arrays if the slots have outgrown them. `like` gives their heads, head size and dtype."""
        held = (self.state[0].shape[0], self.state[0].shape[2]) if self.state else (0, 0)
        if not (capacity := self._slots.new_capacity(*held)):
            return
        slots, positions = capacity
        # They start as zeros, since a NaN in a masked position would still spoil the weighted sum.
        grown = [mx.zeros((slots, each.shape[1], positions, each.shape[3]), each.dtype) for each in like]
        for new, old in zip(grown, self.state, strict=False):
            kept = old[: len(self._slots), :, :positions]
            new[: kept.shape[0], :, : kept.shape[2]] = kept
        self.state = grown


class BatchCache:
    """The keys, values and convolution states of every slot in a decoding batch. Only the decoding thread uses it."""

    def __init__(self, like: SequenceCache) -> None:
        """`like` shows which layers attend and which convolve."""
        self.slots = KVSlots()
        self.layers = [
            _AttentionCache(self.slots, number in ASYNC_EVAL_LAYERS) if isinstance(each, KVCache) else ArraysCache(1)
            for number, each in enumerate(like)
        ]
        self._attention_layers = [layer for layer in self.layers if isinstance(layer, _AttentionCache)]

    @property
    def state(self) -> list[Any]:
        """Every layer's arrays, for `mx.eval`."""
        return [layer.state for layer in self.layers]

    def add(self, sequences: Sequence[SequenceCache], row_counts: Sequence[int]) -> list[int]:
        """Copy each sequence into a new slot with so many rows. Returns each new row's index in `sequences`."""
        first_slot = len(self.slots)
        lengths = [max(layer.size() for layer in sequence) for sequence in sequences]
        indices = self.slots.add(lengths, row_counts)
        for layer, sources in zip(self.layers, zip(*sequences, strict=True), strict=True):
            if not isinstance(layer, _AttentionCache):
                layer[0] = mx.concatenate([each[0] for each in (layer, *sources) if each[0] is not None])
                continue
            layer.grow_if_needed(sources[0].state[:2])
            for slot, source in enumerate(sources, first_slot):
                for stored, new in zip(layer.state, source.keys_and_values(), strict=True):
                    stored[slot : slot + 1, :, : source.offset] = new
        return indices

    def copy_row(self, row: int) -> SequenceCache:
        """Return a copy of all that is cached for one row."""
        slot = self.slots.row_slots[row]
        length = self.slots.lengths[slot]
        index = mx.array([slot])  # Indexing by an array copies. A slice would keep the whole batch alive.
        parked = []
        for layer in self.layers:
            if isinstance(layer, _AttentionCache):
                copy = KVCache()
                copy.state = (*(each[:, :, :length][index] for each in layer.state), length)
            else:
                copy = ArraysCache(1)
                copy[0] = layer[0][index]
            parked.append(copy)
        mx.eval([layer.state for layer in parked])
        return parked

    def keep(self, rows: Sequence[int]) -> None:
        """Drop all but these rows, and renumber them in this order."""
        self._copy_slots(self.slots.keep(rows))

    def append_tokens(self, tokens: Sequence[int]) -> Any:
        """Prepare for a step with one more token on every row. Returns each slot's new token, as [slots, 1]."""
        slot_tokens, forks = self.slots.append_tokens(tokens)
        if forks:
            for layer in self._attention_layers:
                layer.grow_if_needed(layer.state)
            self._copy_slots(forks)
        slot_indices = mx.arange(len(slot_tokens))
        positions = mx.array([length - 1 for length in self.slots.lengths])
        mask = (mx.arange(max(self.slots.lengths)) <= positions[:, None])[:, None, None]
        for layer in self._attention_layers:
            layer.slot_indices = slot_indices
            layer.offset = positions
            layer.mask = mask
        return mx.array(slot_tokens)[:, None]

    def _copy_slots(self, copies: SlotCopies) -> None:
        """Make these copies between slots, and resize the convolution states to the slots in use."""
        if copies:
            destinations, sources = mx.array(copies).T
            longest = max(self.slots.lengths[destination] for destination, _ in copies)
            arrays = [stored for layer in self._attention_layers for stored in layer.state]
            copied = [stored[:, :, :longest][sources] for stored in arrays]
            mx.eval(copied)  # MLX writes in place only to an array that nothing is still waiting to read.
            for stored, each in zip(arrays, copied, strict=True):
                stored[destinations, :, :longest] = each
        source_of = dict(copies)
        for layer in self.layers:
            if not isinstance(layer, _AttentionCache):
                layer[0] = layer[0][mx.array([source_of.get(slot, slot) for slot in range(len(self.slots))])]
