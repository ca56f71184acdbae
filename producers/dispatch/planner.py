"""Fills the workers' free slots: evaluation first, then reissued prompts, then fresh ones."""

import itertools

import xxhash

from russet.producers.dispatch.dispatcher import Dispatcher
from russet.producers.dispatch.evaluation import Evaluation
from russet.producers.dispatch.fleet import Lease, Member
from russet.producers.dispatch.ledger import Ledger
from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.queues.messages import TERM_SPAN, Job, Task

OVERDUE_PACES = 3
OVERDUE_SECONDS = 10.0


class Planner:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._numbers = itertools.count(dispatcher.rules.term * TERM_SPAN + 1)
        self._spec = dispatcher.rules.spec.digest
        self._new: dict[str, list[Lease]] = {}

    def plan(self, now: float, starved: bool) -> list[tuple[str, Job]]:
        """The jobs to send. `starved` says that the trainer is waiting for a batch."""
        dispatcher = self._dispatcher
        ready = [member for member in dispatcher.fleet.present() if self._ready(member)]
        if evaluation := dispatcher.evaluation:
            self._fill(evaluation, [member for member in ready if member.version == evaluation.version], now, True)
        self._fill(dispatcher.ledger, [member for member in ready if self._fresh_enough(member)], now, starved)
        return [
            self._job(member)
            for member in dispatcher.fleet.present()
            if member.withdrawn or member.refusal or member.id in self._new
        ]

    def _ready(self, member: Member) -> bool:
        beat = member.heartbeat
        return bool(
            beat
            and beat.spec == self._spec
            and not member.stalled
            and not self._dispatcher.trust.quarantine(member.id)
            and self._dispatcher.window.published(beat.version)
        )

    def _fill(self, book: Ledger | Evaluation, ready: list[Member], now: float, awaited: bool) -> None:
        ids = {member.id for member in ready}
        shared = [member for member in ready if not any(lease.ticket.solo for lease in member.leases.values())]
        members = sorted(shared, key=lambda member: len(member.leases))
        # The least loaded workers get nothing else until they are empty, and then take one solo ticket each.
        for ticket in book.line.solos(now):
            if chosen := next((member for member in members if ticket.suits(member.id, ids)), None):
                members = [member for member in members if member is not chosen]
                if not chosen.leases and self._has_room(book, chosen, awaited):
                    book.line.remove(ticket)
                    self._lease(book, chosen, ticket, now)
        self._deal(book, members, ids, now, awaited)
        if awaited and (idle := [member for member in members if not member.leases]):
            self._relieve(book, idle, now)

    def _deal(
        self, book: Ledger | Evaluation, members: list[Member], ready: set[str], now: float, awaited: bool
    ) -> None:
        """One ticket to each worker in turn, so that a short line is spread over them all."""
        while members and book.line:
            still = []
            for member in members:
                if self._has_room(book, member, awaited) and (ticket := book.line.pop(member.id, ready, now)):
                    self._lease(book, member, ticket, now)
                    still.append(member)
            members = still

    def _relieve(self, book: Ledger | Evaluation, idle: list[Member], now: float) -> None:
        """The trainer is waiting while these workers stand idle: free what they would long since have finished."""
        paces = [member.pace for member in idle if member.pace is not None]
        if not paces:
            return
        overdue = now - max(OVERDUE_SECONDS, OVERDUE_PACES * min(paces))
        for member in self._dispatcher.fleet.present():
            for lease in list(member.leases.values()):
                ticket = lease.ticket
                if self._dispatcher.book(ticket) is book and lease.issued < overdue and not ticket.moved:
                    ticket.moved = True
                    ticket.avoid.add(member.id)
                    self._dispatcher.withdraw(member, lease, "the trainer was waiting, and a faster worker was idle")

    def _fresh_enough(self, member: Member) -> bool:
        return member.version is not None and not self._dispatcher.window.too_old(member.version)

    def _has_room(self, book: Ledger | Evaluation, member: Member, starved: bool) -> bool:
        if isinstance(book, Evaluation):
            return member.free >= 1
        assert member.version is not None
        return (
            book.out < self._dispatcher.window.limit(member.version, len(book.buffered), starved)
            and len(member.leases) + 1 <= member.allowance
            and member.free >= self._dispatcher.rules.spec.group_size
        )

    def _lease(self, book: Ledger | Evaluation, member: Member, ticket: PendingPrompt, now: float) -> None:
        samples = 1 if ticket.evaluation else self._dispatcher.rules.spec.group_size
        lease = Lease(next(self._numbers), ticket, samples, now, member.version or 0)
        book.lease(ticket)
        member.leases[lease.id] = lease
        self._new.setdefault(member.id, []).append(lease)

    def _job(self, member: Member) -> tuple[str, Job]:
        assert member.heartbeat
        rules, number, tasks = self._dispatcher.rules, next(self._numbers), []
        for lease in self._new.pop(member.id, ()):
            lease.job, ticket = number, lease.ticket
            tasks.append(
                Task(
                    lease=lease.id,
                    tokens=ticket.tokens,
                    prompt=ticket.prompt,
                    samples=lease.samples,
                    max_new_tokens=rules.spec.sample_limit(ticket.tokens),
                    seed=xxhash.xxh3_64_intdigest(f"{rules.seed} {lease.id}".encode()) >> 11,
                    evaluation=ticket.evaluation,
                )
            )
        withdrawn, refusal, member.withdrawn, member.refusal = member.withdrawn, member.refusal, {}, None
        return member.id, Job(
            number=number, boot=member.heartbeat.boot, tasks=tasks, withdrawn=withdrawn, refusal=refusal
        )
