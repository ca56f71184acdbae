"""The bookkeeping of a batched KV cache, which both engines use: which slot holds each row's tokens."""

from collections.abc import Sequence

MIN_GROWTH = 8
"""The fewest spare positions that a cache gets when it grows."""

SlotCopies = list[tuple[int, int]]
"""Copies for the cache to make, as (destination slot, source slot). No slot is both a destination and a source."""


class KVSlots:
    """Maps the rows of a decoding batch to the slots of its KV cache. It holds no tensors.

    Rows whose tokens are the same so far share a slot, and are computed once. The slots in use are always the first
    ones, and each starts at position 0, so rows come and go without shifting the others.
    """

    def __init__(self) -> None:
        self.lengths: list[int] = []
        """The number of tokens in each slot."""
        self.row_slots: list[int] = []
        """Each row's slot."""

    def __len__(self) -> int:
        return len(self.lengths)

    def add(self, lengths: Sequence[int], row_counts: Sequence[int]) -> list[int]:
        """Append slots of these lengths, each with so many rows. Returns each new row's index among the new slots."""
        indices = [index for index, count in enumerate(row_counts) for _ in range(count)]
        self.row_slots += [len(self) + index for index in indices]
        self.lengths += lengths
        return indices

    def append_tokens(self, tokens: Sequence[int]) -> tuple[list[int], SlotCopies]:
        """Append a token to every row, forking a slot whose rows get different tokens.

        Returns each slot's new token, and the copies that fill the forked slots.
        """
        slot_tokens = [-1] * len(self)
        forks: SlotCopies = []
        new_slots: dict[tuple[int, int], int] = {}
        pairs = list(zip(self.row_slots, tokens, strict=True))
        for slot, token in dict.fromkeys(pairs):
            if slot_tokens[slot] < 0:
                new_slots[slot, token] = slot
                slot_tokens[slot] = token
            else:
                new_slots[slot, token] = len(slot_tokens)
                forks.append((len(slot_tokens), slot))
                slot_tokens.append(token)
        self.row_slots = [new_slots[pair] for pair in pairs]
        forked_lengths = [self.lengths[source] for _, source in forks]
        self.lengths = [length + 1 for length in self.lengths + forked_lengths]
        return slot_tokens, forks

    def keep(self, rows: Sequence[int]) -> SlotCopies:
        """Drop all but these rows, and return the copies that move the last slots into the gaps that this leaves."""
        kept = {self.row_slots[row] for row in rows}
        gaps = [slot for slot in range(len(kept)) if slot not in kept]
        beyond_the_end = [slot for slot in sorted(kept) if slot >= len(kept)]
        moves = dict(zip(beyond_the_end, gaps, strict=True))
        for source, destination in moves.items():
            self.lengths[destination] = self.lengths[source]
        del self.lengths[len(kept) :]
        self.row_slots = [moves.get(self.row_slots[row], self.row_slots[row]) for row in rows]
        return [(destination, source) for source, destination in moves.items()]

    def new_capacity(self, slots: int, positions: int) -> tuple[int, int] | None:
        """Return the slots and positions to reallocate a cache of this size with, or None if it is large enough."""
        longest = max(self.lengths)
        if slots >= len(self) and positions >= longest:
            return None
        # Every row may come to need a slot of its own.
        return len(self.row_slots), max(longest + max(MIN_GROWTH, longest // 8), positions // 2)


def reusable_prefix_length(prompts: Sequence[Sequence[int]], cached: Sequence[int]) -> int:
    """Return how many leading tokens all the prompts share with `cached`, leaving each at least one to compute."""
    limit = min(len(cached), min(map(len, prompts)) - 1)
    for position in range(limit):
        if any(prompt[position] != cached[position] for prompt in prompts):
            return position
    return limit
