"""Decides which worker gets which prompt."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable

import xxhash

from russet.producers.dispatch.dispatcher import Dispatcher
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.producers.dispatch.fleet import Lease, WorkerState
from russet.producers.dispatch.holds import is_progressing
from russet.producers.dispatch.ledger import Ledger
from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.producers.dispatch.speeds import Pace, bounds_needed
from russet.queues.messages import TERM_SPAN, Job, Task
from russet.queues.summary import admitting_settings
from russet.queues.tasks import ONLY_TASK
from russet.queues.words import words_for

OVERDUE_LATENCIES = 3
OVERDUE_SECONDS = 10.0
"""A lease is overdue once it is this old, and has taken that many times as long as an idle worker would."""
JUDGE_INTERVAL = 1.0
FAST_WITHIN = 3.0
"""A worker counts as fast if its groups take at most this many times as long as the fastest's."""
RETIME_AFTER = 30
"""A worker that is too slow is given one group again, to time it anew, after this many times its groups' duration."""
PINNED_SHARE = 0.25
"""An evaluation waits for all the fast workers to reach its version only for this share of the staleness bound."""
ARRIVAL_SECONDS = 60.0
"""Even then, the rest get this long after the first, or one group's time if that is less, to load the version too."""
MAX_LEASES = 1024
"""The most that one worker is dealt at once, since each of its heartbeats lists them all."""
TOO_SLOW = (
    "it gets no {words.prompt}s, since its {words.group}s take {seconds:.0f} s and would pass the staleness bound of "
    "{bound}. {settings} would admit it{or_else}"
)

AnyLedger = Ledger | EvaluationLedger


def _best_evaluators(evaluation: EvaluationLedger, workers: list[WorkerState]) -> list[WorkerState]:
    """Return those of the workers that keep their weights or, while the fleet is kept back and none does, them all."""
    return [worker for worker in workers if worker.can_pin] or (workers if evaluation.pinning else [])


class Planner:
    """Fills the workers' free slots with leases: held-out prompts first, then retries, then fresh prompts.

    It works on the dispatcher's state, under the same rules: no I/O, no lock and no clock.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._numbers = itertools.count(dispatcher.rules.term * TERM_SPAN + 1)
        self._unsent: dict[str, list[Lease]] = {}
        self._fast: set[str] = set()
        """The workers that were fast, or not yet timed, when speeds were last judged."""
        self._judged: set[str] = set()
        self._judge_again_at = 0.0

    def plan(self, now: float, trainer_waiting: bool) -> list[tuple[str, Job]]:
        """Issue new leases, and return a job for each worker that has tasks or anything else to be told of."""
        dispatcher = self._dispatcher
        ready = [worker for worker in dispatcher.fleet.present() if self._is_ready(worker)]
        # Speeds change slowly, and with hundreds of workers there is a plan every few milliseconds.
        if now >= self._judge_again_at or any(worker.id not in self._judged for worker in ready):
            self._judge_again_at = now + JUDGE_INTERVAL
            self._judged = {worker.id for worker in ready}
            self._judge_speeds(ready, now)
        dispatcher.holds.release_overdue(now)
        for evaluation in dispatcher.leases.evaluations.values():
            self._fill_evaluation(evaluation, [worker for worker in ready if not worker.is_resting(now)], now)
        samplers = [worker for worker in ready if self._is_fresh(worker) and not worker.too_slow]
        self._fill(dispatcher.ledger, samplers, now, trainer_waiting)
        return [
            (worker.id, self._next_job(worker))
            for worker in dispatcher.fleet.present()
            if worker.withdrawn or worker.refusal or worker.notice or worker.id in self._unsent
        ]

    def _judge_speeds(self, ready: list[WorkerState], now: float) -> None:
        """Work out which workers are fast, and which are too slow for the staleness bound. Those are told so."""
        dispatcher = self._dispatcher
        bound = dispatcher.window.bound
        timed = {}
        for worker in ready:
            assert worker.heartbeat
            seconds = dispatcher.fleet.latency(worker)
            worker.totals.seconds_per_group = seconds and round(seconds, 3)
            if seconds is None or not worker.heartbeat.slots or worker.heartbeat.problem:
                continue
            # Not by `seconds`, which one very short group can overstate a hundredfold.
            if worker.too_slow and now - worker.delivered_at > RETIME_AFTER * worker.pace.mean_seconds:
                worker.pace = Pace()
                worker.allowance = 1.0
            else:
                # A failing worker is judged, but is no reason to turn another away.
                groups = 0.0 if worker.failing else worker.heartbeat.slots / dispatcher.rules.intake.group_size
                timed[worker.id] = (seconds, min(groups, worker.allowance))
        fastest = min((seconds for seconds, groups in timed.values() if groups), default=math.inf)
        self._fast = {each.id for each in ready if each.id not in timed or timed[each.id][0] <= FAST_WITHIN * fastest}
        needed = bounds_needed(dispatcher.window, timed)
        for worker in ready:
            worker.totals.needs_staleness = needed.get(worker.id)
            if worker.id not in needed:
                worker.too_slow = None
                continue
            or_else = (
                ", and so may a lower train.learning_rate" if bound.adaptive else ", and so may leaving that unset"
            )
            reason = TOO_SLOW.format(
                words=words_for(dispatcher.rules.intake.spec.workload),
                seconds=timed[worker.id][0],
                bound=bound.steps,
                settings=admitting_settings(needed[worker.id]),
                or_else=or_else,
            )
            if not worker.too_slow:
                worker.notice = reason
                dispatcher.warnings.append(f"Worker {worker.id} is too slow: {reason}.")
            worker.too_slow = reason

    def _fill_evaluation(self, evaluation: EvaluationLedger, ready: list[WorkerState], now: float) -> None:
        """Lease an evaluation's waiting prompts to the fast workers that hold its version.

        The whole fleet is kept at that version until the last prompt is leased. So once the trainer has published a
        newer one, the rest go out at once, to wait on the workers. A 0.1.0 worker would keep the fleet back until it
        had answered, so it is asked only if no other can be.
        """
        window = self._dispatcher.window
        able = [worker for worker in ready if worker.heartbeat and worker.heartbeat.slots]
        # A worker that reports a problem may never load the version, so it is not waited for.
        sound = [
            worker
            for worker in able
            if worker.version == evaluation.version or (worker.heartbeat and not worker.heartbeat.problem)
        ]
        wanted = _best_evaluators(evaluation, [worker for worker in sound if worker.id in self._fast])
        evaluators = [worker for worker in wanted if worker.version == evaluation.version]
        overtaken = window.head is not None and window.head > evaluation.version
        urgent = overtaken and window.staleness(evaluation.version) > window.bound.steps * PINNED_SHARE
        if urgent and not evaluators:
            stand_ins = [worker for worker in able if worker.version == evaluation.version and not worker.too_slow]
            evaluators = _best_evaluators(evaluation, stand_ins)
        if not evaluators:
            return
        if evaluation.reached_at is None:
            evaluation.reached_at = now
        self._fill(evaluation, evaluators, now, trainer_waiting=True)
        patience = min(ARRIVAL_SECONDS, *(each.totals.seconds_per_group or math.inf for each in evaluators))
        if (overtaken and evaluators == wanted) or (urgent and now - evaluation.reached_at >= patience):
            self._deal_by_speed(evaluation, [worker for worker in evaluators if worker.can_pin], now)
        if evaluation.began_at is None and evaluation.leased:
            evaluation.began_at = now

    def _deal_by_speed(self, evaluation: EvaluationLedger, workers: list[WorkerState], now: float) -> None:
        """Lease all of an evaluation's prompts, beyond the workers' slots, each to the one that would finish first."""
        ready_ids = {worker.id for worker in workers}
        timed = all(worker.totals.seconds_per_group for worker in workers)

        def backlog(worker: WorkerState) -> float:
            return worker.load * ((worker.totals.seconds_per_group or 0.0) if timed else 1.0)

        heap = sorted((backlog(worker), index) for index, worker in enumerate(workers))
        while heap and evaluation.queue:
            _, index = heapq.heappop(heap)
            worker = workers[index]
            if len(worker.leases) < MAX_LEASES and (prompt := evaluation.queue.pop(worker.id, ready_ids, now)):
                self._lease(evaluation, worker, prompt, now)
                heapq.heappush(heap, (backlog(worker), index))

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
        return worker.version is not None and self._dispatcher.window.steps_to_spare(worker.version) >= 0

    def _fill(self, ledger: AnyLedger, ready: list[WorkerState], now: float, trainer_waiting: bool) -> None:
        """Lease one ledger's waiting prompts to these workers, the least loaded first."""

        @functools.cache
        def rested(task: str) -> set[str]:
            return {worker.id for worker in ready if now >= worker.resting_until.get(task, 0.0)}

        solos = ledger.queue.due_solos(now)
        workers = [
            worker
            for worker in ready
            if (solos or worker.free_slots > 0 or not worker.leases)
            and not any(lease.prompt.solo for lease in worker.leases.values())
        ]
        workers.sort(key=lambda worker: (worker.load, worker.totals.seconds_per_group or 0.0))
        # Each solo prompt reserves a worker, which gets nothing else until it is empty and can take it.
        for prompt in solos:
            others = rested(prompt.task)
            able = (worker for worker in workers if worker.may_take(prompt.task, now))
            if reserved := next((worker for worker in able if prompt.may_go_to(worker.id, others)), None):
                workers.remove(reserved)
                if not reserved.leases and self._tasks_with_room(ledger, reserved, now, trainer_waiting):
                    ledger.queue.remove_solo(prompt)
                    self._lease(ledger, reserved, prompt, now)
        self._deal_round_robin(ledger, workers, rested, now, trainer_waiting)
        if trainer_waiting and (idle := [each for each in workers if not each.leases and not each.is_resting(now)]):
            self._withdraw_overdue(ledger, idle, now)
            # At once, or the worker that was overdue could take the freed place with another prompt.
            self._deal_round_robin(ledger, idle, rested, now, trainer_waiting)

    def _deal_round_robin(
        self,
        ledger: AnyLedger,
        workers: list[WorkerState],
        rested: Callable[[str], set[str]],
        now: float,
        trainer_waiting: bool,
    ) -> None:
        """Lease one prompt to each worker in turn, so that a short queue is spread over them all.

        `rested` gives the workers that could take a task's prompts, so that a retry can wait for one of them.
        """
        while workers and ledger.queue:
            served = []
            for worker in workers:
                for task in self._tasks_with_room(ledger, worker, now, trainer_waiting):
                    if prompt := ledger.queue.pop(worker.id, rested(task), now, task):
                        self._lease(ledger, worker, prompt, now)
                        served.append(worker)
                        break
            workers = served

    def _withdraw_overdue(self, ledger: AnyLedger, idle: list[WorkerState], now: float) -> None:
        """Take back the leases that one of these idle workers would long since have finished, so that it can.

        A group that is making progress stays for as long as a hold may last. A held-out prompt moves only while the
        trainer has published nothing newer, since after that the idle worker may be about to leave its version.
        """
        dispatcher = self._dispatcher
        if isinstance(ledger, EvaluationLedger) and dispatcher.window.head != ledger.version:
            return
        latencies = [dispatcher.fleet.latency(worker) or 0.0 for worker in idle if worker.totals.tokens]
        if not latencies:
            return
        overdue_before = now - max(OVERDUE_SECONDS, OVERDUE_LATENCIES * min(latencies))
        for worker in dispatcher.fleet.present():
            for lease in list(worker.leases.values()):
                prompt = lease.prompt
                if dispatcher.leases.ledger_for(prompt) is not ledger or lease.issued_at >= overdue_before:
                    continue
                if not (prompt.reassigned or lease.stuck) and not self._is_worth_waiting_for(worker, lease, now):
                    prompt.reassigned = True
                    prompt.avoid.add(worker.id)
                    dispatcher.leases.withdraw(worker, lease, "the trainer was waiting, and a faster worker was idle")

    def _is_worth_waiting_for(self, worker: WorkerState, lease: Lease, now: float) -> bool:
        """Whether an overdue lease has begun and is advancing and, if the trainer needs it for a batch, may be held."""
        dispatcher = self._dispatcher
        if lease.version is None:
            return False
        if lease.prompt.evaluation or dispatcher.awaited:
            return is_progressing(worker, lease, dispatcher.rules.queue, now)
        return dispatcher.holds.keeps_overdue(worker, lease, now)

    def _tasks_with_room(self, ledger: AnyLedger, worker: WorkerState, now: float, trainer_waiting: bool) -> list[str]:
        """List the tasks of which the worker's slots and allowance, and the admission window, allow one more lease."""
        if isinstance(ledger, EvaluationLedger):
            return [ONLY_TASK] if worker.free_slots >= 1 else []
        if worker.free_slots < self._dispatcher.rules.intake.group_size or worker.active_leases + 1 > worker.allowance:
            return []
        assert worker.version is not None
        # Only a fast worker's time is spent on a lease that may turn out to be surplus.
        may_overbook = worker.id in self._fast
        tasks = ledger.tasks_with_room(self._dispatcher.window, worker.version, trainer_waiting, may_overbook)
        return [task for task in tasks if worker.may_take(task, now)]

    def _lease(self, ledger: AnyLedger, worker: WorkerState, prompt: PendingPrompt, now: float) -> None:
        """Lease a prompt to a worker. Its task goes out in the worker's next job."""
        rules = self._dispatcher.rules
        number = next(self._numbers)
        window = self._dispatcher.window
        version = (worker.version or 0) if prompt.evaluated_at is None else prompt.evaluated_at
        task = Task(
            lease=number,
            prompt=prompt.row,
            samples=1 if prompt.evaluation else rules.intake.group_size,
            seed=xxhash.xxh3_64_intdigest(f"{rules.seed} {number}".encode()) >> 11,  # 53 bits, as JSON holds exactly.
            evaluation=prompt.evaluation,
            version=prompt.evaluated_at,
            step=max(0, window.taken - window.staleness(version)),
            **prompt.payload,
        )
        lease = worker.leases[number] = Lease(prompt, task, now, worker.version or 0, progressed_at=now)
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
            notice=worker.notice,
        )
        for lease in leases:
            lease.job = job.number
        worker.withdrawn = {}
        worker.refusal = None
        worker.notice = None
        return job
