"""Decides what becomes of each heartbeat, record and batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from russet.producers.config import QueueSection
from russet.producers.dispatch.admission import AdmissionWindow
from russet.producers.dispatch.breaker import Breaker
from russet.producers.dispatch.fleet import Fleet, Lease, WorkerState
from russet.producers.dispatch.holds import Holds
from russet.producers.dispatch.intake import Intake, check_record
from russet.producers.dispatch.leases import Leases
from russet.producers.dispatch.ledger import Ledger
from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.producers.dispatch.recent import RecentStats
from russet.producers.dispatch.stuck import StuckLeases
from russet.producers.dispatch.trust import Trust, party_of
from russet.queues.batches import Batch, Tally
from russet.queues.keys import credential_of
from russet.queues.messages import MAX_WORKER_MESSAGE_BYTES, Heartbeat, Receipt, Unreadable
from russet.queues.records import Group, Record
from russet.queues.summary import Fate
from russet.queues.tasks import task_of
from russet.queues.verdicts import Rejected, Verdict

SURPLUS = "its batch filled with earlier work, and no later batch is within the staleness bound of {}"
LATE = "it went past the staleness bound of {}, and had stood still or kept the trainer waiting for queue.max_hold"
DRIFTED = "the model is changing so fast that the staleness bound has narrowed to {}"
SLOW_TO_ANSWER = "it went past the staleness bound while it waited on its environment"
OVERSTAYED = "its environment had not answered on an invited worker for queue.max_hold"
ENVIRONMENT_FAULTS = (Verdict.ENV_ERROR, Verdict.BAD_REWARD)
FATES: dict[Verdict, Fate] = {Verdict.TRAINED: "trained", Verdict.FLAT: "flat", Verdict.STALE: "stale"}


@dataclass(frozen=True)
class DispatchRules:
    """What stays fixed for a term."""

    term: int
    seed: int
    queue: QueueSection
    intake: Intake


class Dispatcher:
    """The state machine of a run: it applies workers' messages, the passing of time and the trainer's steps.

    It does no I/O, takes no lock and is told the time, so tests can drive it on a virtual clock. In a run, only the
    `Coordinator` calls it. Handing out new work is the `Planner`'s job.
    """

    def __init__(
        self, rules: DispatchRules, ledger: Ledger, fleet: Fleet, window: AdmissionWindow, trust: Trust
    ) -> None:
        self.rules = rules
        self.ledger = ledger
        self.fleet = fleet
        self.window = window
        self.trust = trust
        self.leases = Leases(rules.term, rules.queue, ledger, fleet)
        self.holds = Holds(rules.queue)
        self.stuck = StuckLeases(rules.queue, ledger)
        self.recent = RecentStats(fleet.work.seconds)
        self.spec_digest = rules.intake.spec.digest
        self.usable_groups = 0
        """Groups so far that could be trained on or scored. While this grows, the run is not idle."""
        self.warnings: list[str] = []
        """Lines for the trainer's log that are not yet written."""
        self.breaker = Breaker(rules.queue, rules.intake.group_size, ledger, fleet, self.leases, self._warn)
        self.awaited: set[str] = set()
        """The workers for whose groups the trainer is holding a full batch."""
        self._features = frozenset(rules.intake.spec.features)
        self._flat_since_batch = Tally()
        self._trainer_waited = False
        self._taken_at = 0.0
        self._last_taken: dict[str, tuple[int, int]] = {}
        """For each task, the version and lease of the last group that a batch took."""

    # What workers send.

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        """Update a worker's state from its heartbeat, and requeue the prompts that it turns out not to hold."""
        missing = self._features.difference(beat.features)
        # A worker that lacks a feature may be unable to read the head, and so not know the term.
        if beat.term != self.rules.term and not missing:
            return
        if not (worker := self.fleet.register(beat)) or worker.is_echo(beat, now):
            return
        previous = worker.heartbeat
        restarted = previous is not None and previous.boot != beat.boot
        if previous and restarted:
            worker.last_boot = previous.boot
            self.leases.lose_all(worker, "the worker's process died", now)
        elif not worker.present:
            self.leases.refund_silence(worker)
        pulsed = previous is None or restarted or previous.pulse != beat.pulse or not worker.present
        if pulsed:
            worker.progressed_at = now
            worker.stalled = False
        if previous and beat.version != previous.version and beat.version in self.fleet.published_at:
            worker.totals.update_delay = round(now - self.fleet.published_at[beat.version], 3)
        worker.heartbeat = beat
        worker.heard_at = now
        worker.present = not beat.leaving
        if missing != worker.missing_features:
            worker.missing_features = missing
            if missing:
                self.warnings.append(f"Worker {worker.id} is refused: {worker.upgrade_notice}")
        worker.refusal = worker.upgrade_notice or self.trust.quarantine_reason(worker.id)
        self._reconcile_leases(worker, beat, pulsed, now)
        if not worker.failing and any(lease.progressed_at == now for lease in worker.leases.values()):
            self.recent.note_progress(now)
        self.stuck.unmark_resumed(worker, beat.stuck, self.window)
        if beat.stuck and (warning := self.stuck.on_heartbeat(worker, beat.stuck, now)):
            self.warnings.append(warning)

    def on_record(self, worker_id: str, header: bytes, arrays: bytes, now: float) -> None:
        """Check a record, and then accept its group, hold it for an audit, or reject it with a receipt."""
        if not (worker := self.fleet.workers.get(worker_id)):
            return None
        if len(header) > MAX_WORKER_MESSAGE_BYTES:
            return self._receipt(worker_id, None, None, Verdict.TOO_LONG, f"its header has {len(header)} bytes")
        try:
            record = self.rules.intake.record_type.decode(header)
        except Unreadable as error:
            # Its prompt is queued again when the next heartbeat leaves the lease out.
            return self._receipt(worker_id, None, None, Verdict.MALFORMED, str(error))
        if not (lease := worker.leases.get(record.lease)):
            return self._receipt(worker_id, record.lease, *self.leases.why_closed(record.lease))
        prompt = lease.prompt
        self.leases.close(worker, lease, Verdict.DUPLICATE, "a record for this lease has already arrived")
        try:
            experience = check_record(self.rules.intake, self.spec_digest, record, arrays, lease.task)
            self._check_versions(record, lease)
        except Rejected as rejected:
            self.leases.count_unfinished(worker, lease, "dropped")
            if record.failure and record.outage:
                return self._postpone(worker_id, lease.id, prompt, rejected, now)
            if self.breaker.enabled and record.failure and rejected.verdict in ENVIRONMENT_FAULTS:
                self.breaker.on_failure(worker, lease, rejected.verdict, rejected.detail, now)
                return self._turn_down(worker_id, lease.id, prompt, rejected)
            return self._reject(worker_id, lease.id, prompt, rejected, now, false_claim=not record.failure)
        self.fleet.note_delivery(worker, lease, experience.steps, now)
        self.recent.note_progress(now)
        self.holds.note_delivery(worker_id, lease, now)
        group = Group(prompt.id, prompt.row, experience, record.first_version, worker_id, lease.id)
        self.stuck.note_alive(lease, self.window.too_old(record.first_version))
        self.breaker.on_success(worker, lease, group, now)
        if not prompt.evaluation and self.trust.should_audit(group):
            return self.ledger.hold_for_audit(prompt, group)
        return self._accept(prompt, group)

    def on_audit(self, group: Group, result: Rejected | bool, now: float) -> None:
        """Accept or reject a group that was audited. `result` is the failure, or whether the pass was conclusive.

        An audit that could not be finished drops the group with no strike, and its prompt goes out again.
        """
        prompt, held = self.ledger.auditing.get(group.prompt_id, (None, None))
        if not prompt or held is not group:
            return
        if isinstance(result, Rejected):
            self._count_tokens(group, "dropped")
        if isinstance(result, Rejected) and result.verdict in (Verdict.ENV_ERROR, Verdict.STALE):
            self.trust.note_unfinished(group.worker)
            self._postpone(group.worker, group.lease, prompt, result, now)
        elif isinstance(result, Rejected):
            self._reject(group.worker, group.lease, prompt, result, now, false_claim=True)
        else:
            self.trust.note_pass(group, conclusive=result)
            self._accept(prompt, group)

    def on_revoked(self, invite: str) -> None:
        """Take back all the work of an invite that was revoked or replaced, and mark its workers as gone."""
        self._expel(invite, "its invite was revoked")
        self.trust.forget(invite)
        for worker in self.fleet.present():
            worker.present = credential_of(worker.id) != invite

    def _reconcile_leases(self, worker: WorkerState, beat: Heartbeat, pulsed: bool, now: float) -> None:
        """Release the leases that a heartbeat leaves out, and tell the worker to drop any that it should not hold."""
        for lease in list(worker.leases.values()):
            if beat.leaving:
                self.leases.release(worker, lease, "the worker left")
            elif lease.id in beat.holding:
                version = beat.holding[lease.id]
                worker.note_heartbeat_for(lease, version if self.window.is_published(version) else None, pulsed, now)
            elif lease.job <= beat.last_job or now - lease.issued_at > self.rules.queue.worker_timeout:
                self.leases.release(worker, lease, "its job or its record was lost on the way")
        for unknown in beat.holding.keys() - worker.leases.keys():
            _, verdict, detail = self.leases.why_closed(unknown)
            if verdict != Verdict.DUPLICATE:
                worker.withdrawn[unknown] = detail

    def _check_versions(self, record: Record, lease: Lease) -> None:
        """Raise Rejected unless the record claims versions that its lease could have been sampled with."""
        first, last = record.first_version, record.last_version
        pinned = lease.prompt.evaluated_at
        if not (self.window.is_published(first) and self.window.is_published(last) and first <= last):
            raise Rejected(Verdict.WRONG_SPEC, f"versions {first} to {last} are not ones that this trainer published")
        if first < lease.min_version:  # Older weights would earn it a looser audit.
            detail = f"it claims version {first}, and its worker already held {lease.min_version}"
            raise Rejected(Verdict.WRONG_SPEC, detail)
        if pinned is not None and not first == last == pinned:
            raise Rejected(Verdict.WRONG_SPEC, f"evaluation is at version {pinned}, not {first}")

    def _accept(self, prompt: PendingPrompt, group: Group) -> None:
        """Take in a valid group: as a held-out answer, as flat, as stale, or into the buffer for a batch."""
        self.leases.ledger_for(prompt).accept(prompt, group)
        if prompt.evaluation:
            self.usable_groups += 1
            return
        useful = group.experience.useful
        self.window.observe(useful)
        self.recent.note_accepted(group.experience)
        if not useful:
            self._flat_since_batch.add_group(group)
            self.usable_groups += self.ledger.flat_is_progress(prompt.task)
            self._group_receipt(group, Verdict.FLAT)
        elif self.window.too_old(group.first_version):
            self._drop_stale(prompt, group)
        else:
            self.usable_groups += 1

    def _reject(
        self, worker_id: str, lease: int, prompt: PendingPrompt, why: Rejected, now: float, false_claim: bool
    ) -> None:
        """Drop a group. A false claim in an audited run costs its worker a strike; all else, its prompt an attempt."""
        self._turn_down(worker_id, lease, prompt, why)
        if not (false_claim and self.trust.active):
            self.leases.charge_attempt(prompt, str(why), now)
            return
        self.leases.ledger_for(prompt).give_back(prompt)
        if self.trust.note_failure(worker_id, why.detail, (each.id for each in self.fleet.present())):
            self._expel(party_of(worker_id), why.detail)

    def _postpone(self, worker_id: str, lease: int, prompt: PendingPrompt, why: Rejected, now: float) -> None:
        """Drop a group that an outage spoiled, or whose audit could not finish. Its prompt waits, at no cost."""
        self._turn_down(worker_id, lease, prompt, why)
        prompt.not_before = now + self.rules.queue.backoff
        self.leases.ledger_for(prompt).give_back(prompt)

    def _turn_down(self, worker_id: str, lease: int, prompt: PendingPrompt, why: Rejected) -> None:
        """Send the receipt for a dropped group, give its worker less work, and steer its prompt to another."""
        if (worker := self.fleet.workers.get(worker_id)) and prompt.task not in worker.failing:
            worker.halve_allowance()
        prompt.avoid.add(worker_id)
        self._receipt(worker_id, lease, prompt.id, why.verdict, why.detail)

    def _expel(self, party: str, reason: str) -> None:
        """Refuse a party's workers, withdraw their leases, and drop their groups that are not yet in a step."""
        for worker in self.fleet.present():
            if party_of(worker.id) == party:
                worker.refusal = reason
                for lease in list(worker.leases.values()):
                    self.leases.withdraw(worker, lease, reason)
        for prompt, group in self.ledger.returned():
            if party_of(group.worker) == party and prompt.id not in self.ledger.training:
                self.ledger.give_back(prompt)
                self._group_receipt(group, Verdict.SUPERSEDED, reason)

    # The passing of time.

    def tick(self, now: float) -> None:
        """Time out silent and hung workers, and withdraw the leases that can only go stale."""
        config = self.rules.queue
        for worker in self.fleet.present():
            if now - worker.heard_at > (allowed := self.leases.silence_allowed(worker)):
                worker.present = False
                self.leases.lose_all(worker, f"the worker was silent for {allowed:.0f} s", now)
            elif worker.leases and now - worker.progressed_at > config.stall_timeout:
                worker.stalled = True
                self.leases.lose_all(worker, f"the worker made no progress for {config.stall_timeout:.0f} s", now)
            self._withdraw_late(worker)
            for lease in self.stuck.overstayed(worker, now):
                lease.prompt.avoid.add(worker.id)
                if self.stuck.is_sampling_again(worker, lease):
                    self.stuck.note_alive(lease, too_old=True)
                    self.leases.withdraw(worker, lease, SLOW_TO_ANSWER, Verdict.STALE)
                else:
                    self.leases.time_out(worker, lease, OVERSTAYED, now)

    def on_outage(self, now: float) -> None:
        """Restart the workers' timeouts after the trainer could not hear them, and requeue the jobs that they lack."""
        for worker in self.fleet.present():
            worker.heard_at = worker.progressed_at = now
            for lease in list(worker.leases.values()):
                lease.progressed_at = now
                if worker.heartbeat and lease.job > worker.heartbeat.last_job:
                    self.leases.release(worker, lease, "Redis was out of reach")

    def _withdraw_late(self, worker: WorkerState) -> None:
        """Withdraw a worker's training leases that began with weights too old for any coming batch."""
        window = self.window
        # With no staleness there is no newer version to wait for, so a lease is late before a heartbeat says so.
        assumed = window.head if window.bound.steps == 0 else None
        blamed = False
        for lease in list(worker.leases.values()):
            version = assumed if lease.version is None else lease.version
            if version is None or lease.prompt.evaluation or lease.stuck or not window.too_old(version):
                continue
            if (version, lease.id) > self._last_taken.get(lease.prompt.task, (0, 0)):
                reason = DRIFTED if window.bound.adaptive else SURPLUS
            else:
                reason = DRIFTED if window.bound.adaptive and lease.progressed_at >= self._taken_at else LATE
            if reason == LATE:
                blamed = True
                lease.prompt.times_late = min(lease.prompt.times_late + 1, 16)
                lease.prompt.avoid.add(worker.id)
            self.leases.withdraw(worker, lease, reason.format(window.bound.steps), Verdict.STALE)
        if blamed:
            worker.halve_allowance()

    # What the trainer does.

    def take(self, now: float) -> Batch | None:
        """Return the next batch: a full one, or a partial one when nothing more can come.

        Returns None if neither is ready, or if the step must wait for slower groups. `awaited` then names the workers.
        """
        ledger, window = self.ledger, self.window
        ready = ledger.has_batch(window.groups_per_step)
        self.holds.release_batch(now)
        self.awaited = self.holds.awaited_workers(ledger, self.fleet, window, now) if ready else set()
        if not ready or self.awaited:
            self._trainer_waited = True
            return None
        groups = ledger.take(window.groups_per_step)
        ages = [window.staleness(group.first_version) for group in groups]
        tally, self._flat_since_batch = self._flat_since_batch, Tally()
        for group in groups:
            tally.add_group(group)
            self._last_taken[task_of(group.prompt)] = (group.first_version, group.lease)
        window.note_taken(len(ledger.buffered), ledger.outstanding, self._trainer_waited)
        self._trainer_waited = False
        self._taken_at = now
        self._drop_stale_buffered()
        return Batch(groups, ages, tally)

    def settle(self, batch: Batch, drift: Sequence[float], now: float) -> None:
        """Count a batch's prompts as trained, send their receipts, and adapt the bound to each group's `drift`."""
        self.ledger.settle()
        for group in batch.groups:
            self._group_receipt(group, Verdict.TRAINED)
        self.window.note_step_time(now - self._taken_at)
        self.window.bound.observe(zip(batch.ages, drift, strict=False))  # A learner need not measure drift.
        self._drop_stale_buffered()

    def discard(self, batch: Batch, rejected: Rejected, now: float, culprit: Group | None = None) -> None:
        """Undo `take` for a batch that made no step. The `culprit` is dropped or, if none is named, every group."""
        self.window.taken -= 1
        self.fleet.work.skipped_steps += 1
        for group in batch.groups:
            prompt = self.ledger.training[group.prompt_id][0]
            if culprit and group is not culprit:
                self.ledger.accept(prompt, group)
            else:
                self.leases.charge_attempt(prompt, str(rejected), now)
                self._group_receipt(group, rejected.verdict, rejected.detail)

    def end_training(self) -> None:
        """Issue no more training prompts, and return every one in flight to the queue."""
        self.window.last_step = self.window.taken
        self.awaited = set()
        self.breaker.release_all()
        for worker in self.fleet.present():
            for lease in [lease for lease in worker.leases.values() if not lease.prompt.evaluation]:
                self.leases.withdraw(worker, lease, "the run is ending")
        for prompt, group in self.ledger.returned():
            self.ledger.give_back(prompt)
            self._group_receipt(group, Verdict.SUPERSEDED, "the run ended before its turn")

    def _drop_stale_buffered(self) -> None:
        """Drop every buffered group that the last step, or a narrowed bound, has made too old."""
        for prompt, group in list(self.ledger.buffered.values()):
            if self.window.too_old(group.first_version):
                self._drop_stale(prompt, group)

    def _drop_stale(self, prompt: PendingPrompt, group: Group) -> None:
        """Drop a buffered group whose weights are too old, and queue its prompt again."""
        self.ledger.give_back(prompt)
        detail = f"it began {self.window.staleness(group.first_version)} steps before the batch that it could join"
        self._group_receipt(group, Verdict.STALE, detail)

    def _group_receipt(self, group: Group, verdict: Verdict, detail: str = "") -> None:
        """Queue the receipt for a group that passed intake, and count what became of its tokens."""
        self._count_tokens(group, FATES.get(verdict, "dropped"))
        self._receipt(group.worker, group.lease, group.prompt_id, verdict, detail)

    def _warn(self, line: str) -> None:
        self.warnings.append(line)

    def _count_tokens(self, group: Group, fate: Fate) -> None:
        self.fleet.count_tokens(group.worker, fate, group.experience.steps, len(group.experience.rewards))

    def _receipt(self, worker: str, lease: int | None, prompt: int | None, verdict: Verdict, detail: str = "") -> None:
        """Queue a receipt for a worker, and count it."""
        # What a restart or an ending supersedes says nothing about how the run is going.
        if verdict not in (Verdict.TRAINED, Verdict.FLAT, Verdict.SUPERSEDED):
            self.recent.note_dropped(verdict)
        self.fleet.add_receipt(worker, Receipt(lease=lease, prompt=prompt, verdict=verdict, detail=detail))
