"""`KVSlots`, against a model of the cache in which each slot is a tuple of its tokens."""

import random

from hypothesis import given
from hypothesis import strategies as st

from russet.consumers.text.engines.kv_slots import KVSlots


@given(st.integers(0, 10_000))
def test_each_rows_slot_holds_its_own_tokens_and_no_slot_is_spare(seed):
    rng = random.Random(seed)
    slots = KVSlots()
    rows = []
    cache = {}
    for turn in range(25):
        copies = []
        if not rows or rng.random() < 0.2:
            prompt = (turn,) * rng.randint(1, 3)
            count = rng.randint(1, 5)
            cache[len(slots)] = prompt
            rows += [prompt] * count
            slots.add([len(prompt)], [count])
        elif rng.random() < 0.4:
            kept = rng.sample(range(len(rows)), rng.randint(1, len(rows)))
            rows = [rows[row] for row in kept]
            copies = slots.keep(kept)
            cache |= {destination: cache[source] for destination, source in copies}
        else:
            tokens = [rng.choice([100, 100, 101]) for _ in rows]
            rows = [(*row, token) for row, token in zip(rows, tokens, strict=True)]
            slot_tokens, copies = slots.append_tokens(tokens)
            cache |= {destination: cache[source] for destination, source in copies}
            cache = {slot: (*cache[slot], token) for slot, token in enumerate(slot_tokens)}
        assert not {destination for destination, _ in copies} & {source for _, source in copies}
        assert [cache[slot] for slot in slots.row_slots] == rows
        assert [slots.lengths[slot] for slot in slots.row_slots] == list(map(len, rows))
        assert len(slots) == len(set(rows))
