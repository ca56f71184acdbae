"""A prompt on its way to a worker, and the line that it waits in."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from russet.environments.protocol import Prompt

CRASHES_BEFORE_SOLO = 2


@dataclass
class PendingPrompt:
    id: int
    prompt: Prompt
    tokens: list[int]
    evaluation: bool = False
    attempts: int = 0
    crashes: int = 0
    """Attempts that ended with the loss of the worker."""
    not_before: float = 0.0
    avoid: set[str] = field(default_factory=set)
    """Workers that have let it down. It returns to one only if there is no other."""
    moved: bool = False
    """It has been taken from a slow worker once, and will not be again."""

    @property
    def solo(self) -> bool:
        """It may be what kills workers, so it goes out alone and takes no other prompt down with it."""
        return self.crashes >= CRASHES_BEFORE_SOLO

    def suits(self, worker: str, ready: Collection[str]) -> bool:
        """`ready` is every worker that could take it."""
        return worker not in self.avoid or self.avoid.issuperset(ready)


class PromptQueue:
    """Reissued tickets go before fresh ones."""

    def __init__(self) -> None:
        self._fresh: deque[PendingPrompt] = deque()
        self._again: dict[int, PendingPrompt] = {}

    def __len__(self) -> int:
        return len(self._fresh) + len(self._again)

    def __iter__(self) -> Iterator[PendingPrompt]:
        yield from self._again.values()
        yield from self._fresh

    @property
    def fresh(self) -> int:
        return len(self._fresh)

    def add(self, ticket: PendingPrompt, again: bool = False) -> None:
        if again or ticket.attempts:
            self._again[ticket.id] = ticket
        else:
            self._fresh.append(ticket)

    def solos(self, now: float) -> list[PendingPrompt]:
        return [ticket for ticket in self._again.values() if ticket.solo and ticket.not_before <= now]

    def remove(self, ticket: PendingPrompt) -> None:
        del self._again[ticket.id]

    def pop(self, worker: str, ready: Collection[str], now: float) -> PendingPrompt | None:
        """The next ticket for a worker, solo ones aside."""
        for ticket in self._again.values():
            if ticket.not_before <= now and not ticket.solo and ticket.suits(worker, ready):
                return self._again.pop(ticket.id)
        return self._fresh.popleft() if self._fresh else None
