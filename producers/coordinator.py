"""The one owner of a run's dispatch state, and of the lock that guards it."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from russet.environments.protocol import Prompt
from russet.files.journal import Journal
from russet.producers.dispatch.breaker import DryRun, Failure
from russet.producers.dispatch.dispatcher import Dispatcher
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.producers.dispatch.planner import Planner
from russet.producers.stopping import IdleTimer, StopRules, prevailing_ending, settled_ending
from russet.queues.batches import Batch, Ending
from russet.queues.keys import OPERATOR, credential_of
from russet.queues.messages import Heartbeat, Job, Payload, Receipt
from russet.queues.records import Group
from russet.queues.summary import SUSPENDED, StoredVersion, Summary
from russet.queues.verdicts import Rejected

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
SUSPENDED_SECONDS = 5.0
"""A gap this long between two rounds of planning means that this process was not running."""
READ_AT_ONCE = 64
IDLE_PAUSE = 3.0
MAX_IDLE_WORKERS = 8
"""With more, an idle trainer does not pause, since their heartbeats could come faster than it then reads them."""
READ_AHEAD_BATCHES = 8

Audit = Callable[[Sequence[Group]], Sequence[Rejected | bool]]
"""Verifies some groups together. Returns, for each, why it failed or else whether its pass was conclusive."""
OnEvaluated = Callable[[int, list[Group]], None]
"""Receives the version of an evaluation that is over, and its answers in the order of their prompts."""


def _as_suspended(heartbeat: Heartbeat) -> Heartbeat:
    """Return a heartbeat as the run takes it under `rq suspend`: asking for no work, and saying why."""
    return heartbeat.model_copy(update={"slots": 0, "problem": heartbeat.problem or SUSPENDED})


class Coordinator:
    """Makes the dispatcher safe to share between threads, and decides when the run has ended.

    It owns the dispatcher, the planner, the live summary and the one lock over them, and lets none of them out. The
    training thread makes the blocking calls. `RedisIO`'s threads bring messages in and carry jobs out, and the
    publisher's thread announces versions. No network call is made under the lock.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        summary: Summary,
        held_out: Sequence[tuple[Prompt, Payload]],
        rules: StopRules,
        failures: Journal,
        explain_stall: Callable[[Summary], str],
    ) -> None:
        self._dispatcher = dispatcher
        self._planner = Planner(dispatcher)
        self._summary = summary
        self._held_out = held_out
        self._rules = rules
        self._failures = failures
        self._explain_stall = explain_stall
        self._lock = threading.Condition()
        self._changes = 0
        self._changes_planned = -1
        self._planned_at = time.monotonic()
        self._endings: list[Ending] = []
        self._trainer_waiting = False
        self._draining = False
        self._suspended = False
        self._redis_fault: str | None = None
        self._backlog_fault: str | None = None
        failed = dispatcher.ledger.counts().failed
        failures.rewind(lambda index, _: index < failed)

    # For any thread.

    @property
    def ending(self) -> Ending | None:
        """How the run ends, once that is decided."""
        return prevailing_ending(self._endings)

    @property
    def draining(self) -> bool:
        """Whether the run is to end once every enqueued prompt is settled."""
        return self._draining

    @property
    def usable_groups(self) -> int:
        """How many groups this term has had that could be trained on or scored."""
        return self._dispatcher.usable_groups

    def end(self, ending: Ending) -> None:
        """Decide that the run ends. The first reason stands, unless a later one is a failure.

        A signal handler may call it, so it takes no lock. It only appends, so no caller can overwrite another's ending.
        """
        if ending not in self._endings:
            self._endings.append(ending)

    def request_stop(self, request: str | None) -> None:
        """Act on what `russet stop` has asked for: "now", "drain", or nothing."""
        if request == "drain":
            self.drain()
        elif request:
            self.end(Ending("stopped", "`russet stop` asked it to"))

    def drain(self) -> None:
        """End the run once every enqueued prompt is settled."""
        self._draining = True

    def update_summary(self, **fields: Any) -> None:
        """Set fields of the run's summary, such as `activity`."""
        with self._lock:
            self._count_time()
            self._summary = self._summary.model_copy(update=fields)
            if step := self._summary.last_step:
                self._dispatcher.recent.note_step(step)

    def summary(self) -> Summary:
        """Return where the run stands now, as a copy that the caller may keep."""
        dispatcher = self._dispatcher
        fleet, recent, trust = dispatcher.fleet, dispatcher.recent, dispatcher.trust
        with self._lock:
            self._count_time()
            now = datetime.now(UTC)
            seconds = {phase: round(spent, 3) for phase, spent in recent.seconds.items()}
            live = {
                "updated_at": now.strftime("%Y-%m-%dT%H:%M:%SZ"),
                "prompts": dispatcher.ledger.counts(),
                "tasks": dispatcher.ledger.task_summaries(),
                "dropped": dict(fleet.dropped),
                "workers": [worker.summary(now.timestamp()) for worker in fleet.workers.values()],
                "work": fleet.work.model_copy(update={"seconds": seconds}),
                "recent": recent.summary().model_copy(update={"blamed": trust.common_failure}),
                "invites": sorted(trust.invited),
                "staleness": dispatcher.window.bound.summary(),
                "awaited": sorted(dispatcher.awaited),
                "evaluations_running": len(dispatcher.leases.evaluations),
                "standings": [standing.model_copy() for standing in trust.standings.values()],
            }
            return self._summary.model_copy(update=live)

    def set_version(self, version: int, stored: list[StoredVersion]) -> None:
        """Note that a version is in the store, so that workers which hold it may be given prompts."""
        with self._lock:
            self.update_summary(version=version, versions=stored)
            self._dispatcher.window.move_head(version)
            self._dispatcher.fleet.note_version(version, time.monotonic())
            self._dispatcher.leases.unpin_before(min((each.version for each in stored), default=0))
            self._notify()

    # For the training thread.

    @property
    def held_out_count(self) -> int:
        return len(self._held_out)

    @property
    def verifying(self) -> bool:
        """Whether the run audits its workers' groups."""
        return self._dispatcher.trust.active

    def take(self, audit: Audit, on_evaluated: OnEvaluated) -> Batch | None:
        """Block until a batch is ready. Returns None once the run is ending.

        Meanwhile it audits the groups that are held for that, and hands over the evaluations that finish.
        """
        dispatcher, ledger = self._dispatcher, self._dispatcher.ledger
        idle = IdleTimer(self._rules.max_idle)
        while True:
            self._hand_over_evaluations(on_evaluated)
            with self._lock:
                if self._check_ended():
                    self._trainer_waiting = False
                    self.end_training()
                    return None
                if batch := dispatcher.take(time.monotonic()):
                    self._trainer_waiting = False
                    self._notify()
                    return batch
                expecting = bool(ledger.waiting or ledger.outstanding) and dispatcher.window.head is not None
                if idle.expired(dispatcher.usable_groups, expecting and not dispatcher.holds.active):
                    self.end(self._idle_ending())
                if not self._trainer_waiting:
                    self._trainer_waiting = True
                    self._notify()
                if not ledger.auditing:
                    self._lock.wait(POLL_SECONDS)
                    continue
            self.audit_held(audit)

    def audit_held(self, audit: Audit) -> None:
        """Verify every group that is held for an audit. The audits themselves run outside the lock."""
        with self._lock:
            held = [group for _, group in self._dispatcher.ledger.auditing.values()]
        if not held or self.ending:
            return
        results = audit(held)
        with self._lock:
            for group, result in zip(held, results, strict=True):
                self._dispatcher.on_audit(group, result, time.monotonic())
            self._notify()

    def settle(self, batch: Batch, drift: Sequence[float]) -> None:
        """Count a batch as trained, send its receipts, and adapt the staleness bound to each group's `drift`."""
        with self._lock:
            self._dispatcher.settle(batch, drift, time.monotonic())
            self._notify()

    def discard(self, batch: Batch, rejected: Rejected, culprit: Group | None = None) -> None:
        """Give back a batch that made no step. The `culprit` is dropped or, if none is named, every group."""
        with self._lock:
            self._dispatcher.discard(batch, rejected, time.monotonic(), culprit)
            self._notify()

    def end_training(self) -> None:
        """Issue no more training prompts, and take back those in flight."""
        with self._lock:
            self._dispatcher.end_training()
            self._notify()

    def begin_evaluation(self, version: int) -> None:
        """Have workers answer the held-out prompts at `version`, beside training. Call it before the next publish."""
        with self._lock:
            evaluation = EvaluationLedger(version, self._held_out, self._rules.evaluation_timeout)
            self._dispatcher.leases.evaluations[version] = evaluation
            self._notify()

    def finish_evaluations(self, on_evaluated: OnEvaluated) -> None:
        """At the run's end, wait for the evaluations in progress if the ending allows it, and hand them all over."""
        dispatcher = self._dispatcher
        idle = IdleTimer(self._rules.max_idle)
        while True:
            self._hand_over_evaluations(on_evaluated)
            with self._lock:
                allowed = self.ending and self.ending.evaluate and dispatcher.fleet.present()
                if not (dispatcher.leases.evaluations and allowed) or self._suspended:
                    break
                published = dispatcher.window.is_published(min(dispatcher.leases.evaluations))
                if idle.expired(dispatcher.usable_groups, published):
                    break
                self._lock.wait(POLL_SECONDS)
        self._hand_over_evaluations(on_evaluated, unfinished_too=True)

    def _hand_over_evaluations(self, on_evaluated: OnEvaluated, unfinished_too: bool = False) -> None:
        """End the evaluations that are over, and pass each to `on_evaluated` outside the lock."""
        leases = self._dispatcher.leases
        with self._lock:
            over = [each for each in leases.evaluations.values() if unfinished_too or each.is_over(time.monotonic())]
            for evaluation in over:
                leases.end_evaluation(evaluation)
                self._notify()
        for evaluation in over:
            on_evaluated(evaluation.version, sorted(evaluation.groups, key=lambda group: group.prompt_id))

    def snapshot_ledger(self) -> dict[str, Any]:
        """Return the ledger as JSON for a checkpoint, once failed.jsonl on disk agrees with it."""
        with self._lock:
            self._write_failures()
            snapshot = self._dispatcher.ledger.snapshot()
        self._failures.sync()
        return snapshot.model_dump(mode="json")

    # For the I/O threads.

    def present_workers(self) -> list[str]:
        """List the ids of the workers whose records should be read."""
        with self._lock:
            return [worker.id for worker in self._dispatcher.fleet.present()]

    def pinned_version(self) -> int | None:
        """Return the newest version that workers may be shown, or None if no evaluation needs them kept back."""
        with self._lock:
            return self._dispatcher.leases.pinned_version(self._dispatcher.window.head)

    def receive(self, records: Iterable[tuple[str, bytes, bytes]], heartbeats: Iterable[Heartbeat]) -> None:
        """Apply what workers have sent. Each record is its worker's id, its header and its arrays."""
        dispatcher = self._dispatcher
        with self._lock:
            now = time.monotonic()
            for worker, header, arrays in records:
                dispatcher.on_record(worker, header, arrays, now)
            for heartbeat in heartbeats:
                if credential_of(heartbeat.worker) in (OPERATOR, *dispatcher.trust.invited):
                    dispatcher.on_heartbeat(_as_suspended(heartbeat) if self._suspended else heartbeat, now)
            warnings, dispatcher.warnings = dispatcher.warnings, []
            self._notify()
        for warning in warnings:
            log.warning("%s", warning)

    def plan(self) -> tuple[list[tuple[str, Job]], list[tuple[str, Receipt]]]:
        """Apply timeouts, issue leases, and return the jobs and receipts to send, each with its worker's id.

        A lost job is repaired by the next heartbeat. Receipts are returned again until `confirm_receipts` is called.
        """
        dispatcher = self._dispatcher
        with self._lock:
            now = time.monotonic()
            if now - self._planned_at > SUSPENDED_SECONDS:
                dispatcher.on_outage(now)
            self._planned_at = now
            self._changes_planned = self._changes
            dispatcher.tick(now)
            jobs = self._planner.plan(now, self._trainer_waiting)
            with suppress(OSError):  # They are kept, and a checkpoint does not go ahead without them.
                self._write_failures()
            return jobs, list(dispatcher.fleet.unsent_receipts)

    def confirm_receipts(self, count: int) -> None:
        """Forget the first `count` receipts that `plan` returned, now that Redis has them."""
        with self._lock:
            del self._dispatcher.fleet.unsent_receipts[:count]

    def wait_for_change(self, seconds: float, unless: Callable[[], bool]) -> None:
        """Block until the state has changed since the last `plan`, or `unless` holds, or the time is up."""
        with self._lock:
            self._lock.wait_for(lambda: self._changes != self._changes_planned or unless(), seconds)

    def pause_while_idle(self) -> None:
        """Block for a few heartbeats if no worker has or can get a prompt, so that one command reads them all."""
        dispatcher = self._dispatcher

        def is_busy() -> bool:
            counts = dispatcher.ledger.counts()
            return bool(counts.waiting or counts.in_flight or dispatcher.leases.evaluations or self.ending)

        with self._lock:
            if len(dispatcher.fleet.present()) <= MAX_IDLE_WORKERS:
                self._lock.wait_for(is_busy, min(IDLE_PAUSE, dispatcher.rules.queue.worker_timeout / 10))

    def on_outage(self) -> None:
        """Excuse the workers' silence, since Redis was out of reach or has lost the run's keys."""
        with self._lock:
            self._dispatcher.on_outage(time.monotonic())

    def set_suspended(self, suspended: bool) -> None:
        """Note whether `rq suspend` is in force. While it is, workers finish what they hold and get nothing new."""
        if suspended == self._suspended:
            return
        notice = SUSPENDED if suspended else "it is no longer suspended"
        with self._lock:
            self._suspended = suspended
            for worker in self._dispatcher.fleet.present():
                worker.notice = notice
                if suspended and worker.heartbeat:
                    worker.heartbeat = _as_suspended(worker.heartbeat)
            self._notify()
        log.info("The workers are suspended until `rq resume`." if suspended else "The workers are resumed.")

    def set_redis_fault(self, fault: str | None) -> None:
        """Note why Redis cannot be used, or None if it can, in case the run ends for being idle."""
        self._redis_fault = fault

    def set_backlog_fault(self, fault: str | None) -> None:
        """Note why the backlog cannot be read, or None if it can, in case the run ends for being idle."""
        self._backlog_fault = fault

    def prompts_to_read(self, seconds: float) -> list[int]:
        """List the prompts to fetch from the backlog, to keep several batches queued. If none, wait a little."""
        ledger, window = self._dispatcher.ledger, self._dispatcher.window
        with self._lock:
            wanted = max(READ_AT_ONCE, READ_AHEAD_BATCHES * window.groups_per_step)
            numbers = ledger.next_to_read(min(READ_AT_ONCE, max(0, wanted - ledger.read_ahead)))
            if not numbers:
                self._lock.wait(seconds)
            return numbers

    def add_prompts(self, prompts: Sequence[tuple[int, Prompt, Payload, str | None]]) -> None:
        """Queue fetched prompts, in the order listed. Each is its number, row, payload, and any reason to fail it."""
        with self._lock:
            for prompt in prompts:
                self._dispatcher.ledger.add_read(*prompt)
            self._notify()

    def set_enqueued(self, count: int) -> None:
        """Note that the backlog has grown to `count` prompts."""
        with self._lock:
            self._dispatcher.ledger.enqueued = count
            self._notify()

    def set_invites(self, names: Collection[str], revoked: str | None = None) -> None:
        """Set which invites' workers are heard, and take back all the work of the one just revoked or replaced."""
        with self._lock:
            self._dispatcher.trust.invited = set(names)
            if revoked:
                self._dispatcher.on_revoked(revoked)

    # For the thread that makes dry runs of the environment.

    def enable_dry_runs(self) -> None:
        """Promise to serve dry runs, so that a failure in the environment can wait for one."""
        self._dispatcher.breaker.enabled = True

    def next_dry_run(self) -> DryRun | None:
        """Return a dry run that is due, if there is one."""
        with self._lock:
            return self._dispatcher.breaker.next_dry_run(time.monotonic())

    def on_dry_run(self, asked: DryRun, controls: Failure | None, suspects: Failure | None) -> None:
        """Apply a dry run's outcome, and fail the run if its environment is broken."""
        breaker = self._dispatcher.breaker
        with self._lock:
            breaker.on_dry_run(asked, controls, suspects, time.monotonic())
            if breaker.broken:
                self.end(Ending.failure(breaker.broken))
            self._notify()

    # Under the lock.

    def _notify(self) -> None:
        """Wake the threads that wait for a change of state."""
        self._changes += 1
        self._lock.notify_all()

    def _write_failures(self) -> None:
        """Append the newly failed prompts to failed.jsonl. Any that cannot be written are kept for the next try."""
        failures = self._dispatcher.ledger.failures
        while failures:
            self._failures.append(failures[0])
            del failures[0]

    def _count_time(self) -> None:
        """Put the time since the last call down to the trainer's present activity."""
        dispatcher = self._dispatcher
        has_prompts = bool(dispatcher.ledger.waiting or dispatcher.ledger.outstanding)
        idle_share = dispatcher.fleet.idle_share()
        holding = bool(dispatcher.awaited)
        dispatcher.recent.count_time(time.monotonic(), self._summary.activity, has_prompts, idle_share, holding)

    def _check_ended(self) -> bool:
        """End the run if it has taken its last step or settled its last prompt. Returns whether it is ending."""
        window = self._dispatcher.window
        counts = self._dispatcher.ledger.counts()
        if window.taken >= window.last_step:
            self.end(Ending("finished", f"it reached {self._rules.goal or f'train.steps={window.last_step}'}"))
        elif not counts.waiting and not counts.in_flight and (self._draining or not self._rules.open_ended):
            self.end(settled_ending(counts, self._draining, self._stall_cause))
        return self.ending is not None

    def _stall_cause(self) -> str:
        """Say why no usable group is coming."""
        return self._redis_fault or self._backlog_fault or self._explain_stall(self.summary())

    def _idle_ending(self) -> Ending:
        """Return the ending of a run that has waited too long for a usable group."""
        group = self._summary.words.group
        reason = f"no usable {group} came for train.max_idle={self._rules.max_idle:g} s, because {self._stall_cause()}"
        # Only flat groups show that the workers would answer an evaluation.
        answering = self._dispatcher.recent.summary().flat > 0
        return Ending("stopped", reason, evaluate=answering and not self._redis_fault)
