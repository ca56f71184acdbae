import random

from hypothesis import given
from hypothesis import strategies as st

from russet.consumers.text.engines.kv_slots import KVSlots


@given(st.integers(0, 10_000))
def test_each_row_is_on_a_line_with_its_own_tokens_and_no_line_is_spare(seed):
    rng, lines, rows, stored = random.Random(seed), KVSlots(), [], {}
    for turn in range(25):
        copies = []
        if not rows or rng.random() < 0.2:
            stored[len(lines)], count = (turn,) * rng.randint(1, 3), rng.randint(1, 5)
            rows += [stored[len(lines)]] * count
            lines.add([len(rows[-1])], [count])
        elif rng.random() < 0.4:
            kept = rng.sample(range(len(rows)), rng.randint(1, len(rows)))
            rows, copies = [rows[row] for row in kept], lines.keep(kept)
            stored |= {new: stored[old] for new, old in copies}
        else:
            tokens = [rng.choice([100, 100, 101]) for _ in rows]
            rows, (by_line, copies) = (
                [(*row, each) for row, each in zip(rows, tokens, strict=True)],
                lines.extend(tokens),
            )
            stored |= {new: stored[old] for new, old in copies}
            stored = {line: (*stored[line], token) for line, token in enumerate(by_line)}
        assert not {new for new, _ in copies} & {old for _, old in copies}
        assert [stored[line] for line in lines.of_rows] == rows
        assert [lines.lengths[line] for line in lines.of_rows] == list(map(len, rows))
        assert len(lines) == len(set(rows))
