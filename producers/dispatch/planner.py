"""Decides which worker gets which prompt."""

import itertools

import xxhash

from russet.producers.dispatch.dispatcher import Dispatcher
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.producers.dispatch.fleet import Lease, WorkerState
from russet.producers.dispatch.ledger import Ledger
from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.queues.messages import TERM_SPAN, Job, Task

OVERDUE_LATENCIES = 3
OVERDUE_SECONDS = 10.0
"""A lease is overdue once it is this old, and has taken that many times as long as an idle worker would."""

AnyLedger = Ledger | EvaluationLedger


class Planner:
    """Fills the workers' free slots with leases: held-out prompts first, then retries, then fresh prompts.

    It works on the dispatcher's state, under the same rules: no I/O, no lock and no clock.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._numbers = itertools.count(dispatcher.rules.term * TERM_SPAN + 1)
        self._unsent: dict[str, list[Lease]] = {}

    def plan(self, now: float, trainer_waiting: bool) -> list[tuple[str, Job]]:
        """Issue new leases, and return a job for each worker that has tasks, withdrawals or a refusal to be told of."""
        dispatcher = self._dispatcher
        ready = [worker for worker in dispatcher.fleet.present() if self._is_ready(worker)]
        if evaluation := dispatcher.leases.evaluation:
            at_version = [worker for worker in ready if worker.version == evaluation.version]
            self._fill(evaluation, at_version, now, trainer_waiting=True)
        self._fill(dispatcher.ledger, [worker for worker in ready if self._is_fresh(worker)], now, trainer_waiting)
        return [
            (worker.id, self._next_job(worker))
            for worker in dispatcher.fleet.present()
            if worker.withdrawn or worker.refusal or worker.id in self._unsent
        ]

    def _is_ready(self, worker: WorkerState) -> bool:
        """Whether a worker has this run's spec and this term's weights, and is neither hung nor refused."""
        beat = worker.heartbeat
        return bool(
            beat
            and beat.spec == self._dispatcher.spec_digest
            and not worker.stalled
            and not worker.missing_features
            and not self._dispatcher.trust.quarantine_reason(worker.id)
            and self._dispatcher.window.is_published(beat.version)
        )

    def _is_fresh(self, worker: WorkerState) -> bool:
        """Whether a group begun with this worker's weights could still join a batch."""
        return worker.version is not None and not self._dispatcher.window.too_old(worker.version)

    def _fill(self, ledger: AnyLedger, ready: list[WorkerState], now: float, trainer_waiting: bool) -> None:
        """Lease one ledger's waiting prompts to these workers, the least loaded first."""
        ready_ids = {worker.id for worker in ready}
        workers = [worker for worker in ready if not any(lease.prompt.solo for lease in worker.leases.values())]
        workers.sort(key=lambda worker: len(worker.leases))
        # Each solo prompt reserves a worker, which gets nothing else until it is empty and can take it.
        for prompt in ledger.queue.due_solos(now):
            if reserved := next((worker for worker in workers if prompt.may_go_to(worker.id, ready_ids)), None):
                workers.remove(reserved)
                if not reserved.leases and self._has_room(ledger, reserved, trainer_waiting):
                    ledger.queue.remove_solo(prompt)
                    self._lease(ledger, reserved, prompt, now)
        self._deal_round_robin(ledger, workers, ready_ids, now, trainer_waiting)
        if trainer_waiting and (idle := [worker for worker in workers if not worker.leases]):
            self._withdraw_overdue(ledger, idle, now)

    def _deal_round_robin(
        self, ledger: AnyLedger, workers: list[WorkerState], ready_ids: set[str], now: float, trainer_waiting: bool
    ) -> None:
        """Lease one prompt to each worker in turn, so that a short queue is spread over them all."""
        while workers and ledger.queue:
            served = []
            for worker in workers:
                if self._has_room(ledger, worker, trainer_waiting) and (
                    prompt := ledger.queue.pop(worker.id, ready_ids, now)
                ):
                    self._lease(ledger, worker, prompt, now)
                    served.append(worker)
            workers = served

    def _withdraw_overdue(self, ledger: AnyLedger, idle: list[WorkerState], now: float) -> None:
        """Take back the leases that one of these idle workers would long since have finished, so that it can."""
        latencies = [worker.latency for worker in idle if worker.latency is not None]
        if not latencies:
            return
        overdue_before = now - max(OVERDUE_SECONDS, OVERDUE_LATENCIES * min(latencies))
        leases = self._dispatcher.leases
        for worker in self._dispatcher.fleet.present():
            for lease in list(worker.leases.values()):
                prompt = lease.prompt
                if leases.ledger_for(prompt) is ledger and lease.issued_at < overdue_before and not prompt.reassigned:
                    prompt.reassigned = True
                    prompt.avoid.add(worker.id)
                    leases.withdraw(worker, lease, "the trainer was waiting, and a faster worker was idle")

    def _has_room(self, ledger: AnyLedger, worker: WorkerState, trainer_waiting: bool) -> bool:
        """Whether the worker's slots and allowance, and the admission window, all allow it one more lease."""
        if isinstance(ledger, EvaluationLedger):
            return worker.free_slots >= 1
        assert worker.version is not None
        limit = self._dispatcher.window.lease_limit(worker.version, len(ledger.buffered), trainer_waiting)
        return (
            ledger.outstanding < limit
            and len(worker.leases) + 1 <= worker.allowance
            and worker.free_slots >= self._dispatcher.rules.intake.group_size
        )

    def _lease(self, ledger: AnyLedger, worker: WorkerState, prompt: PendingPrompt, now: float) -> None:
        """Lease a prompt to a worker. Its task goes out in the worker's next job."""
        rules = self._dispatcher.rules
        number = next(self._numbers)
        task = Task(
            lease=number,
            prompt=prompt.row,
            samples=1 if prompt.evaluation else rules.intake.group_size,
            seed=xxhash.xxh3_64_intdigest(f"{rules.seed} {number}".encode()) >> 11,  # 53 bits, as JSON holds exactly.
            evaluation=prompt.evaluation,
            **prompt.payload,
        )
        lease = worker.leases[number] = Lease(prompt, task, now, worker.version or 0)
        ledger.lease(prompt)
        self._unsent.setdefault(worker.id, []).append(lease)

    def _next_job(self, worker: WorkerState) -> Job:
        """Gather all that a worker has yet to be told into one job."""
        assert worker.heartbeat
        leases = self._unsent.pop(worker.id, [])
        job = Job(
            number=next(self._numbers),
            boot=worker.heartbeat.boot,
            tasks=[lease.task for lease in leases],
            withdrawn=worker.withdrawn,
            refusal=worker.refusal,
        )
        for lease in leases:
            lease.job = job.number
        worker.withdrawn = {}
        worker.refusal = None
        return job
