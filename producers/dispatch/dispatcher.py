"""Decides what becomes of each lease, record and batch. It does no I/O, and is told the time."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from russet.producers.config import QueueSection
from russet.producers.dispatch.admission import AdmissionWindow
from russet.producers.dispatch.evaluation import Evaluation
from russet.producers.dispatch.fleet import Fleet, Lease, Member
from russet.producers.dispatch.ledger import Ledger
from russet.producers.dispatch.prompt_queue import CRASHES_BEFORE_SOLO, PendingPrompt
from russet.producers.dispatch.recent import RecentStats
from russet.producers.dispatch.trust import Trust, subject_of
from russet.queues.batches import Batch, Tally
from russet.queues.messages import MAX_WORKER_MESSAGE_BYTES, TERM_SPAN, Heartbeat, Receipt, Unreadable
from russet.queues.records import Group
from russet.queues.text import Completions, Sample, TextRecord, TextSpec
from russet.queues.verdicts import Rejected, Verdict

Intake = Callable[[TextRecord, bytes, TextSpec, list[int], int, int], list[Sample]]
"""Checks a record and its arrays against the spec, a prompt, a number of samples and a length. Raises Rejected."""

REMEMBERED_LEASES = 10_000
LONGEST_BACKOFF = 300.0
SURPLUS = "its batch filled without it, and with train.max_staleness=0 no later one can take it"
TOO_SLOW = (
    "this worker is too slow for train.max_staleness={}, so it will get fewer prompts at once. "
    "Raise that setting to use more of its work"
)


@dataclass(frozen=True)
class Rules:
    term: int
    seed: int
    spec: TextSpec
    queue: QueueSection
    intake: Intake


class Dispatcher:
    def __init__(self, rules: Rules, ledger: Ledger, fleet: Fleet, window: AdmissionWindow, trust: Trust) -> None:
        self.rules, self.ledger, self.fleet, self.window = rules, ledger, fleet, window
        self.trust = trust
        self.evaluation: Evaluation | None = None
        self.lately = RecentStats(fleet.work.seconds)
        self.usable = 0
        """Groups so far that could be trained on or scored."""
        self._flat = Tally()
        self._closed: OrderedDict[int, tuple[int, Verdict, str]] = OrderedDict()
        """Ended leases: the prompt, and the receipt for a record that comes all the same."""

    def book(self, ticket: PendingPrompt) -> Ledger | Evaluation:
        if not ticket.evaluation:
            return self.ledger
        assert self.evaluation
        return self.evaluation

    # What workers say.

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        if beat.term != self.rules.term or not (member := self.fleet.member(beat)):
            return
        member.refusal = self.trust.quarantine(member.id)
        before = member.heartbeat
        restarted = before is not None and before.boot != beat.boot
        if restarted:
            self._lose(member, "the worker's process died", now)
        if before is None or restarted or before.pulse != beat.pulse or not member.present:
            member.pulsed, member.stalled = now, False
        if before and beat.version != before.version and beat.version in self.fleet.published:
            member.totals.update_delay = round(now - self.fleet.published[beat.version], 3)
        member.heartbeat, member.heard, member.present = beat, now, not beat.leaving
        for lease in list(member.leases.values()):
            if beat.leaving:
                self.release(member, lease, "the worker left")
            elif lease.id in beat.holding:
                version = beat.holding[lease.id]
                lease.version = version if self.window.published(version) else None
            elif lease.job <= beat.last_job or now - lease.issued > self.rules.queue.worker_timeout:
                self.release(member, lease, "its job or its record was lost on the way")
        for unknown in beat.holding.keys() - member.leases.keys():
            _, verdict, detail = self._fate(unknown)
            if verdict != Verdict.DUPLICATE:
                member.withdrawn[unknown] = detail

    def on_record(self, worker: str, header: bytes, arrays: bytes, now: float) -> None:
        if not (member := self.fleet.members.get(worker)):
            return None
        if len(header) > MAX_WORKER_MESSAGE_BYTES:
            return self._receipt(worker, None, None, Verdict.TOO_LONG, f"its header has {len(header)} bytes")
        try:
            record = TextRecord.decode(header)
        except Unreadable as error:
            # Its lease goes back to the line when the next heartbeat leaves it out.
            return self._receipt(worker, None, None, Verdict.MALFORMED, str(error))
        if not (lease := member.leases.get(record.lease)):
            return self._receipt(worker, record.lease, *self._fate(record.lease))
        ticket, rules = lease.ticket, self.rules
        try:
            samples = rules.intake(
                record, arrays, rules.spec, ticket.tokens, lease.samples, rules.spec.sample_limit(ticket.tokens)
            )
            self._check_versions(record, lease)
        except Rejected as rejected:
            self._close(member, lease, Verdict.DUPLICATE, "a record for this lease has already arrived")
            if record.failure and record.outage:
                return self._postpone(worker, lease.id, ticket, rejected, now)
            return self._reject(worker, lease.id, ticket, rejected, now, false_claim=not record.failure)
        self._close(member, lease, Verdict.DUPLICATE, "a record for this lease has already arrived")
        member.delivered(now - lease.issued)
        tokens = sum(int(sample.mask.sum()) for sample in samples)
        member.totals.tokens += tokens
        self.fleet.work.tokens += tokens
        group = Group(
            ticket.id, ticket.prompt, Completions(ticket.tokens, samples), record.first_version, worker, lease.id
        )
        if not ticket.evaluation and self.trust.wants(group):
            return self.ledger.hold(ticket, group)
        return self._accept(ticket, group)

    def on_audit(self, group: Group, result: Rejected | bool, now: float) -> None:
        """`result` is the failure, or else whether the pass was conclusive."""
        ticket, held = self.ledger.auditing.get(group.prompt_id, (None, None))
        if not ticket or held is not group:
            return
        if isinstance(result, Rejected) and result.verdict == Verdict.ENV_ERROR:
            self.trust.doubted(group.worker)
            self._postpone(group.worker, group.lease, ticket, result, now)
        elif isinstance(result, Rejected):
            self._reject(group.worker, group.lease, ticket, result, now, false_claim=True)
        else:
            self.trust.passed(group, conclusive=result)
            self._accept(ticket, group)

    def dismiss(self, subject: str, reason: str) -> None:
        """Take back all that an invite or a worker holds, and all that it sent that is not yet in a step."""
        for member in self.fleet.present():
            if subject_of(member.id) == subject:
                member.refusal = reason
                for lease in list(member.leases.values()):
                    self.withdraw(member, lease, reason)
        for ticket, group in self.ledger.returned():
            if subject_of(group.worker) == subject and ticket.id not in self.ledger.training:
                self.ledger.give_back(ticket)
                self._receipt(group.worker, group.lease, ticket.id, Verdict.SUPERSEDED, reason)

    def _reject(
        self, worker: str, lease: int, ticket: PendingPrompt, why: Rejected, now: float, false_claim: bool
    ) -> None:
        if member := self.fleet.members.get(worker):
            member.slow_down()
        ticket.avoid.add(worker)
        self._receipt(worker, lease, ticket.id, why.verdict, why.detail)
        if not (false_claim and self.trust.active):
            return self._fault(ticket, str(why), now)
        # The worker answers for this one, and the prompt keeps its attempts.
        self.book(ticket).give_back(ticket)
        if self.trust.failed(worker, why.detail, (each.id for each in self.fleet.present())):
            self.dismiss(subject_of(worker), why.detail)
        return None

    def _postpone(self, worker: str, lease: int, ticket: PendingPrompt, why: Rejected, now: float) -> None:
        """Neither the worker nor the prompt is at fault. Attempts would not outlast a server's outage."""
        if member := self.fleet.members.get(worker):
            member.slow_down()
        ticket.not_before = now + self.rules.queue.backoff
        ticket.avoid.add(worker)
        self._receipt(worker, lease, ticket.id, why.verdict, why.detail)
        self.book(ticket).give_back(ticket)

    def _check_versions(self, record: TextRecord, lease: Lease) -> None:
        first, last, ticket = record.first_version, record.last_version, lease.ticket
        if not (self.window.published(first) and self.window.published(last) and first <= last):
            raise Rejected(Verdict.WRONG_SPEC, f"versions {first} to {last} are not ones that this trainer published")
        if first < lease.floor:  # Older weights would earn it a looser verification.
            raise Rejected(Verdict.WRONG_SPEC, f"it claims version {first}, and its worker already held {lease.floor}")
        if ticket.evaluation and self.evaluation and not first == last == self.evaluation.version:
            raise Rejected(Verdict.WRONG_SPEC, f"evaluation is at version {self.evaluation.version}, not {first}")

    def _accept(self, ticket: PendingPrompt, group: Group) -> None:
        self.book(ticket).accept(ticket, group)
        if ticket.evaluation:
            self.usable += 1
            return
        self.window.observe(useful=bool(group.experience.useful))
        self.lately.accepted(group)
        member, late = self.fleet.members.get(group.worker), self.window.too_old(group.first_version)
        if member and not late:
            member.in_time = group.first_version
        if not group.experience.useful:
            self._flat.add(group)
            self._receipt(group.worker, group.lease, ticket.id, Verdict.FLAT)
        elif late:
            if member and not self._is_surplus(member, group.first_version):
                member.slow_down()
            self._drop_stale(ticket, group)
        else:
            self.usable += 1

    def _is_surplus(self, member: Member, version: int) -> bool:
        """With no staleness, a full batch cuts off even a worker that helped to fill it."""
        return self.window.max_staleness == 0 and member.in_time == version

    # The passing of time.

    def tick(self, now: float) -> None:
        queue = self.rules.queue
        for member in self.fleet.present():
            if now - member.heard > queue.worker_timeout:
                member.present = False
                self._lose(member, f"the worker was silent for {queue.worker_timeout:.0f} s", now)
            elif member.leases and now - member.pulsed > queue.stall_timeout:
                member.stalled = True
                self._lose(member, f"the worker made no progress for {queue.stall_timeout:.0f} s", now)
            self._withdraw_late(member)

    def _withdraw_late(self, member: Member) -> None:
        window = self.window
        # With no staleness there is no newer version to wait for, so a lease is late before a heartbeat says so.
        unknown = window.head if window.max_staleness == 0 else None
        began = [(lease, unknown if lease.version is None else lease.version) for lease in member.leases.values()]
        late = {
            lease.id: self._is_surplus(member, version)
            for lease, version in began
            if version is not None and not lease.ticket.evaluation and window.too_old(version)
        }
        if not all(late.values()):
            member.slow_down()
        for lease, surplus in late.items():
            reason = SURPLUS if surplus else TOO_SLOW.format(window.max_staleness)
            self.withdraw(member, member.leases[lease], reason, Verdict.STALE)

    def on_outage(self, now: float) -> None:
        """The run could not hear its workers, so their silence is not held against them."""
        for member in self.fleet.present():
            member.heard = member.pulsed = now
            for lease in list(member.leases.values()):
                if member.heartbeat and lease.job > member.heartbeat.last_job:
                    self.release(member, lease, "Redis was out of reach")

    # What the trainer does.

    def take(self) -> Batch | None:
        """A full batch, or a partial one when nothing more can come."""
        ledger, window = self.ledger, self.window
        if len(ledger.buffered) < window.groups_per_step and (ledger.waiting or ledger.out or not ledger.buffered):
            return None
        groups = ledger.take(window.groups_per_step)
        staleness = sum(window.staleness(group.first_version) for group in groups) / len(groups)
        tally, self._flat = self._flat, Tally()
        for group in groups:
            tally.add(group)
        window.taken += 1
        for ticket, group in list(ledger.buffered.values()):
            if window.too_old(group.first_version):
                self._drop_stale(ticket, group)
        return Batch(groups, staleness, tally)

    def settle(self, batch: Batch) -> None:
        self.ledger.settle()
        for group in batch.groups:
            self._receipt(group.worker, group.lease, group.prompt_id, Verdict.TRAINED)

    def discard(self, batch: Batch, rejected: Rejected, now: float, culprit: Group | None = None) -> None:
        """The batch made no step, because of one group or of them all."""
        self.window.taken -= 1
        self.fleet.work.skipped_steps += 1
        for group in batch.groups:
            ticket = self.ledger.training[group.prompt_id][0]
            if culprit and group is not culprit:
                self.ledger.accept(ticket, group)
                continue
            self._fault(ticket, str(rejected), now)
            self._receipt(group.worker, group.lease, group.prompt_id, rejected.verdict, rejected.detail)

    def end_evaluation(self) -> None:
        for member in self.fleet.present():
            for lease in [lease for lease in member.leases.values() if lease.ticket.evaluation]:
                self.withdraw(member, lease, "the evaluation ended")
        self.evaluation = None

    def end_training(self) -> None:
        """Return every prompt in flight to the line."""
        self.window.last_step = self.window.taken
        for member in self.fleet.present():
            for lease in [lease for lease in member.leases.values() if not lease.ticket.evaluation]:
                self.withdraw(member, lease, "the run is ending")
        for ticket, group in self.ledger.returned():
            self.ledger.give_back(ticket)
            self._receipt(group.worker, group.lease, ticket.id, Verdict.SUPERSEDED, "the run ended before its turn")

    # Ending leases.

    def release(self, member: Member, lease: Lease, reason: str, verdict: Verdict = Verdict.SUPERSEDED) -> None:
        """End a lease at no cost to its prompt."""
        self._close(member, lease, verdict, reason)
        self.book(lease.ticket).give_back(lease.ticket)

    def withdraw(self, member: Member, lease: Lease, reason: str, verdict: Verdict = Verdict.SUPERSEDED) -> None:
        """Release a lease that its worker is still at work on, and tell the worker."""
        self.release(member, lease, reason, verdict)
        member.withdrawn[lease.id] = reason
        member.totals.withdrawn += 1
        member.totals.details["withdrawn"] = reason
        self.fleet.work.withdrawn += 1

    def _lose(self, member: Member, reason: str, now: float) -> None:
        leases = list(member.leases.values())
        for lease in leases:
            self._close(member, lease, Verdict.SUPERSEDED, reason)
            ticket = lease.ticket
            ticket.avoid.add(member.id)
            if len(leases) > 1 and not ticket.solo and ticket.attempts + 1 >= self.rules.queue.max_attempts:
                # Another prompt may be to blame, so this one has its last attempt again, alone.
                ticket.crashes = CRASHES_BEFORE_SOLO
                self.book(ticket).give_back(ticket)
            else:
                ticket.crashes += 1
                self._fault(ticket, reason, now, back_off=False)

    def _fault(self, ticket: PendingPrompt, reason: str, now: float, back_off: bool = True) -> None:
        queue = self.rules.queue
        if back_off:
            ticket.not_before = now + min(queue.backoff * 2 ** min(ticket.attempts, 16), LONGEST_BACKOFF)
        ticket.attempts += 1
        self.book(ticket).give_back(ticket, reason if ticket.attempts >= queue.max_attempts else None)

    def _drop_stale(self, ticket: PendingPrompt, group: Group) -> None:
        self.ledger.give_back(ticket)
        detail = f"it began {self.window.staleness(group.first_version)} steps before the batch that it could join"
        self._receipt(group.worker, group.lease, ticket.id, Verdict.STALE, detail)

    def _close(self, member: Member, lease: Lease, verdict: Verdict, detail: str) -> None:
        del member.leases[lease.id]
        self._closed[lease.id] = (lease.ticket.id, verdict, detail)
        if len(self._closed) > REMEMBERED_LEASES:
            self._closed.popitem(last=False)

    def _fate(self, lease: int) -> tuple[int | None, Verdict, str]:
        if lease in self._closed:
            return self._closed[lease]
        restarted = lease // TERM_SPAN < self.rules.term
        return None, Verdict.SUPERSEDED, "the trainer restarted" if restarted else "this worker holds no such lease"

    def _receipt(self, worker: str, lease: int | None, prompt: int | None, verdict: Verdict, detail: str = "") -> None:
        # What a restart or an ending supersedes says nothing about how the run is going.
        if verdict not in (Verdict.TRAINED, Verdict.FLAT, Verdict.SUPERSEDED):
            self.lately.dropped(verdict)
        self.fleet.issue(worker, Receipt(lease=lease, prompt=prompt, verdict=verdict, detail=detail))
