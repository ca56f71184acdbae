"""Which line of a cache each row is on. Rows that have had the same tokens share one, and are computed once."""

from collections.abc import Sequence

GROWTH = 8
"""Positions are added at least this many at a time."""

Copies = list[tuple[int, int]]
"""Lines to fill, each with the line to fill it from. No line is on both sides."""


class KVSlots:
    """Each starts at position 0, so they come and go without any shifting."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.of_rows: list[int] = []

    def __len__(self) -> int:
        return len(self.lengths)

    def add(self, lengths: Sequence[int], copies: Sequence[int]) -> list[int]:
        """Append lines, each with so many rows. Returns each new row's place among the new lines."""
        places = [place for place, count in enumerate(copies) for _ in range(count)]
        self.of_rows += [len(self) + place for place in places]
        self.lengths += lengths
        return places

    def extend(self, tokens: Sequence[int]) -> tuple[list[int], Copies]:
        """Append a token to every row. Returns each line's token, and the new lines of the rows that part ways."""
        by_line, copies, places = [-1] * len(self), Copies(), dict[tuple[int, int], int]()
        for line, token in dict.fromkeys(pairs := list(zip(self.of_rows, tokens, strict=True))):
            if by_line[line] < 0:
                places[line, token], by_line[line] = line, token
            else:
                places[line, token] = len(by_line)
                copies.append((len(by_line), line))
                by_line.append(token)
        self.of_rows = [places[pair] for pair in pairs]
        self.lengths = [length + 1 for length in (*self.lengths, *(self.lengths[line] for _, line in copies))]
        return by_line, copies

    def keep(self, rows: Sequence[int]) -> Copies:
        """The last lines fill the gaps, so that most stay where they are."""
        kept = {self.of_rows[row] for row in rows}
        gaps = (line for line in range(len(kept)) if line not in kept)
        moved = dict(zip((line for line in sorted(kept) if line >= len(kept)), gaps, strict=True))
        for old, new in moved.items():
            self.lengths[new] = self.lengths[old]
        del self.lengths[len(kept) :]
        self.of_rows = [moved.get(self.of_rows[row], self.of_rows[row]) for row in rows]
        return [(new, old) for old, new in moved.items()]

    def room(self, held: tuple[int, int]) -> tuple[int, int] | None:
        """The lines and positions to allocate, or None if those `held` will do. Every row may come to need a line."""
        longest = max(self.lengths)
        if held[0] >= len(self) and held[1] >= longest:
            return None
        return len(self.of_rows), max(longest + max(GROWTH, longest // 8), held[1] // 2)


def shared_start(prompts: Sequence[Sequence[int]], other: Sequence[int]) -> int:
    """How many of `other`'s first tokens they all begin with, and go on from."""
    most = min(len(other), min(map(len, prompts)) - 1)
    return next((at for at in range(most) if any(prompt[at] != other[at] for prompt in prompts)), most)
