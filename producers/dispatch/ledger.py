"""The truth about prompts. Each is in exactly one place, so the counts always add up."""

import itertools
from typing import Any

from pydantic import BaseModel, Field

from russet.environments.protocol import Prompt
from russet.producers.dispatch.prompt_queue import PendingPrompt, PromptQueue
from russet.queues.records import Group
from russet.queues.summary import PromptCounts


class LedgerSnapshot(BaseModel):
    """The ledger in a checkpoint. Every prompt below the cursor is settled, unless it is listed."""

    cursor: int = 0
    unsettled: dict[int, tuple[int, int]] = Field(default_factory=dict)
    """Prompt to its attempts and crashes."""
    trained: int = 0
    flat: int = 0
    failed: int = 0


class Ledger:
    def __init__(self, cut: LedgerSnapshot, enqueued: int) -> None:
        self.enqueued = enqueued
        self._cursor, self._unread = cut.cursor, dict(cut.unsettled)
        self.line = PromptQueue()
        self.leased: dict[int, PendingPrompt] = {}
        self.auditing: dict[int, tuple[PendingPrompt, Group]] = {}
        self.buffered: dict[int, tuple[PendingPrompt, Group]] = {}
        self.training: dict[int, tuple[PendingPrompt, Group]] = {}
        self._trained, self._flat, self._failed = cut.trained, cut.flat, cut.failed
        self.failures: list[dict[str, Any]] = []
        """Prompts set aside and not yet written down."""

    @property
    def waiting(self) -> int:
        return self.enqueued - self._cursor + len(self._unread) + len(self.line)

    @property
    def out(self) -> int:
        """Prompts whose groups may yet turn out usable."""
        return len(self.leased) + len(self.auditing)

    def returned(self) -> list[tuple[PendingPrompt, Group]]:
        return [*self.auditing.values(), *self.buffered.values(), *self.training.values()]

    def counts(self) -> PromptCounts:
        return PromptCounts(
            enqueued=self.enqueued,
            waiting=self.waiting,
            in_flight=self.out + len(self.buffered) + len(self.training),
            trained=self._trained,
            flat=self._flat,
            failed=self._failed,
        )

    def unread(self, count: int) -> list[int]:
        """The next prompts to fetch from the backlog. Each must then be passed to `read`, in order."""
        return list(itertools.islice(itertools.chain(self._unread, range(self._cursor, self.enqueued)), count))

    def read(self, number: int, prompt: Prompt, tokens: list[int], fault: str | None = None) -> None:
        ticket = PendingPrompt(number, prompt, tokens)
        if number in self._unread:
            ticket.attempts, ticket.crashes = self._unread.pop(number)
        else:
            assert number == self._cursor
            self._cursor += 1
        if fault:
            self._set_aside(ticket, fault)
        else:
            self.line.add(ticket)

    def lease(self, ticket: PendingPrompt) -> None:
        self.leased[ticket.id] = ticket

    def hold(self, ticket: PendingPrompt, group: Group) -> None:
        """Keep a group apart until it has been verified."""
        self._remove(ticket)
        self.auditing[ticket.id] = (ticket, group)

    def accept(self, ticket: PendingPrompt, group: Group) -> None:
        self._remove(ticket)
        if not group.experience.useful:
            self._flat += 1
        else:
            self.buffered[ticket.id] = (ticket, group)

    def give_back(self, ticket: PendingPrompt, failure: str | None = None) -> None:
        """Return a prompt from wherever it is in flight: to the line, or with a `failure`, aside for good."""
        self._remove(ticket)
        if failure:
            self._set_aside(ticket, failure)
        else:
            self.line.add(ticket, again=True)

    def take(self, count: int) -> list[Group]:
        """Start training on the groups with the oldest weights."""
        taken = sorted(self.buffered.values(), key=lambda each: each[1].first_version)[:count]
        for ticket, _ in taken:
            self.training[ticket.id] = self.buffered.pop(ticket.id)
        return [group for _, group in taken]

    def settle(self) -> None:
        self._trained += len(self.training)
        self.training = {}

    def cut(self) -> LedgerSnapshot:
        returned = (ticket for ticket, _ in self.returned())
        tickets = itertools.chain(self.line, self.leased.values(), returned)
        unsettled = self._unread | {ticket.id: (ticket.attempts, ticket.crashes) for ticket in tickets}
        return LedgerSnapshot(
            cursor=self._cursor,
            unsettled=dict(sorted(unsettled.items())),
            trained=self._trained,
            flat=self._flat,
            failed=self._failed,
        )

    def _remove(self, ticket: PendingPrompt) -> None:
        places: tuple[dict[int, Any], ...] = (self.leased, self.auditing, self.buffered, self.training)
        (place,) = (place for place in places if ticket.id in place)
        del place[ticket.id]

    def _set_aside(self, ticket: PendingPrompt, reason: str) -> None:
        self._failed += 1
        self.failures.append({"id": ticket.id, "reason": reason, "attempts": ticket.attempts, "row": ticket.prompt})
