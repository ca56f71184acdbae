"""Slow workers and a trainer on a virtual clock, around the real dispatcher and planner.

Only sampling, the optimiser step and the network are modelled. Every heartbeat and record is a real message.
"""

import bisect
import math
import random
import statistics
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from russet.consumers.prefetch import PrefetchDepth
from russet.consumers.text.config import RolloutSection
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.queues.compatibility import PINNING
from russet.queues.messages import Job, Task
from russet.queues.text import TextGroup
from russet.queues.verdicts import Verdict
from russet.trainer.config import EvalSection
from tests.support.dispatch import ScriptedWorker, VirtualRun
from tests.support.messages import SPEC, record, sample

TICK = 2.0
STEP_SECONDS = 10.0
UPDATE_SHARE = 1 / 15
"""A worker has a step's weights after this share of its time for a group: 4 s at a minute a group."""
FLAT_SHARE = 0.3
ROLLOUT = RolloutSection()
MEAN_LENGTH = ROLLOUT.max_new_tokens / 8
LENGTH_SIGMA = 0.9
"""Lengths are log-normal. The longest tenth of groups holds about a third of all tokens."""


@dataclass(frozen=True)
class Machine:
    """One worker of a fleet."""

    seconds: float
    """For a group of the mean length."""
    groups: int
    """How many it decodes at once."""
    leaves_at: float = math.inf
    says_goodbye: bool = True


@dataclass
class Attempt:
    """The work that one worker did on one lease."""

    worker: str
    task: Task
    length: int
    """The tokens in each of its samples."""
    sampled: float = 0.0
    """Of those, how many have been sampled."""
    tokens_in_time: float = 0.0
    """Over all its samples, the tokens that were sampled before the horizon."""


class SlowWorker(ScriptedWorker):
    """Decodes its machine's number of groups at once, in the order that they came, and prefetches as a worker does."""

    def __init__(self, run: "FleetRun", name: str, machine: Machine) -> None:
        super().__init__(run, name, 0, [PINNING])
        self.machine = machine
        self.capacity = machine.groups * ROLLOUT.group_size
        self.slots = PrefetchDepth().slots(self.capacity, ROLLOUT.group_size, 0.0)
        self.tokens_per_second = MEAN_LENGTH / machine.seconds
        """In each sample."""
        self.gone = False
        self._decoding: dict[int, Attempt] = {}

    def receive(self, job: Job) -> None:
        super().receive(job)
        for task in job.tasks:
            self.began[task.lease] = None
            self.run.note_issue(self.name, task)
            if task.version not in (None, self.version):
                del self.tasks[task.lease]

    def work(self, newest_version: int) -> None:
        """Do one tick's work, and send a heartbeat."""
        if self.run.now >= self.machine.leaves_at:
            self.gone = True
            if self.machine.says_goodbye:
                self.beat(leaving=True)
            return
        if all(task.version is None for task in self.tasks.values()):
            self.version = newest_version
        self._decoding = {lease: each for lease, each in self._decoding.items() if lease in self.tasks}
        left = TICK
        while left and self._admit():
            until_one_ends = min(each.length - each.sampled for each in self._decoding.values())
            seconds = min(left, until_one_ends / self.tokens_per_second)
            self._decode(seconds * self.tokens_per_second)
            left -= seconds
        self.beat(progress={lease: int(each.sampled) * each.task.samples for lease, each in self._decoding.items()})

    def _admit(self) -> bool:
        """Begin the waiting tasks that fit. Returns whether anything is being decoded."""
        rows = sum(each.task.samples for each in self._decoding.values())
        for lease, task in self.tasks.items():
            if lease not in self._decoding:
                rows += task.samples
                if rows > self.capacity:
                    break
                self.began[lease] = self.version
                self._decoding[lease] = self.run.attempts_by_lease[lease]
        return bool(self._decoding)

    def _decode(self, tokens: float) -> None:
        """Add this many tokens to every sample, and send the groups that are then complete."""
        for lease, attempt in list(self._decoding.items()):
            attempt.sampled += tokens
            if self.run.now <= self.run.horizon:
                attempt.tokens_in_time += tokens * attempt.task.samples
            if attempt.sampled >= attempt.length - 1e-6:
                flat = self.run.rng.random() < FLAT_SHARE
                rewards = [float(index % 2 and not flat) for index in range(attempt.task.samples)]
                samples = [sample([5] * attempt.length, reward) for reward in rewards]
                self.send(record(samples, lease, self.began[lease], spec=self.run.digest, last_version=self.version))
                del self._decoding[lease], self.tasks[lease]


class FleetRun(VirtualRun):
    """A run at the default recipe, whose trainer takes `STEP_SECONDS` for a step.

    `drift` gives a token's drift from its age. With `evaluate`, the run has held-out prompts.
    """

    def __init__(
        self,
        machines: Sequence[Machine],
        groups_per_step: int,
        drift: Callable[[int], float],
        seed: int,
        max_staleness: int | None = None,
        evaluate: bool = False,
    ) -> None:
        shape = {"group_size": ROLLOUT.group_size, "max_new_tokens": ROLLOUT.max_new_tokens, "context": 4096}
        super().__init__(10**9, groups_per_step, max_staleness, spec=SPEC.model_copy(update=shape))
        self.digest = self.dispatcher.spec_digest
        self.rng = random.Random(seed)
        self.horizon = 0.0
        self.workers = {f"w{n}": SlowWorker(self, f"w{n}", machine) for n, machine in enumerate(machines)}
        self.attempts_by_lease: dict[int, Attempt] = {}
        self.lengths: dict[int, int] = {}
        """Of each training prompt that has been issued."""
        self.counted: set[int] = set()
        """The leases whose groups were trained on or flat, or that answered a held-out prompt."""
        self.ages: Counter[int] = Counter()
        self.held_out_answers: list[int] = []
        self.steps_during_evaluations: list[int] = []
        """For each finished evaluation, how many answers it had, and how many steps were taken meanwhile."""
        self._drift = drift
        self._evaluation = EvalSection() if evaluate else None
        self._batch = None
        self._step_ends_at = 0.0
        self._published_at = [-math.inf]
        self._begin_evaluation_if_due()

    def note_issue(self, worker: str, task: Task) -> None:
        """Begin the account of a new lease. A training prompt has the same length whenever it is issued."""
        drawn = self.rng.lognormvariate(math.log(MEAN_LENGTH) - LENGTH_SIGMA**2 / 2, LENGTH_SIGMA)
        length = min(math.ceil(drawn), ROLLOUT.max_new_tokens)
        if not task.evaluation:
            length = self.lengths.setdefault(task.prompt["id"], length)
        self.attempts_by_lease[task.lease] = Attempt(worker, task, length)

    def run(self, seconds: float) -> None:
        """Run to the horizon `seconds`, and then on until the fate of all that was sampled before it is known."""
        self.horizon = seconds
        while self.now < seconds:
            self._tick()
        unsettled = deque(each.task for each in self.attempts_by_lease.values() if each.tokens_in_time)
        while unsettled and self.now < 3 * seconds:
            self._tick()
            while unsettled and not self._is_in_flight(unsettled[0]):
                unsettled.popleft()

    def _is_in_flight(self, task: Task) -> bool:
        if task.evaluation:
            return task.version in self.dispatcher.leases.evaluations
        returned = any(group.lease == task.lease for _, group in self.ledger.returned())
        return returned or any(task.lease in worker.leases for worker in self.fleet.present())

    def _tick(self) -> None:
        self.turn(TICK, trainer_waiting=self._batch is None)
        pinned = self.dispatcher.leases.pinned_version(self.window.head)
        for worker in self.workers.values():
            if not worker.gone:
                newest = bisect.bisect_right(self._published_at, self.now - UPDATE_SHARE * worker.machine.seconds) - 1
                worker.work(newest if pinned is None else min(newest, pinned))
        self._train()
        receipts = self.fleet.unsent_receipts
        self.counted.update(each.lease for _, each in receipts if each.verdict in (Verdict.TRAINED, Verdict.FLAT))
        receipts.clear()

    def _train(self) -> None:
        """Do the trainer's part of a tick: finish its step if that is due, and take the next batch if it can."""
        if self._batch and self.now >= self._step_ends_at:
            drifts = list(map(self._group_drift, self._batch.groups, self._batch.ages))
            self.dispatcher.settle(self._batch, drifts, self.now)
            self.ages.update(self._batch.ages)
            self.history += [group.prompt_id for group in self._batch.groups]
            self._batch = None
            self._published_at.append(self.now)
            self.window.move_head(self.window.head + 1)
            self._begin_evaluation_if_due()
        if self._batch:
            return
        leases = self.dispatcher.leases
        for evaluation in [each for each in leases.evaluations.values() if each.is_over(self.now)]:
            leases.end_evaluation(evaluation)
            self.counted.update(group.lease for group in evaluation.groups)
            self.held_out_answers.append(len(evaluation.groups))
            self.steps_during_evaluations.append(self.window.head - evaluation.version)
        self._batch = self.dispatcher.take(self.now)
        self._step_ends_at = self.now + STEP_SECONDS

    def _group_drift(self, group: TextGroup, age: int) -> float:
        """Return the mean drift of a group's tokens. Its worker updated as it decoded, so later tokens are younger."""
        span = group.experience.last_version - group.first_version
        return statistics.fmean(map(self._drift, range(age - span, age + 1)))

    def _begin_evaluation_if_due(self) -> None:
        version = self.window.head
        if self._evaluation and version % self._evaluation.every == 0:
            prompts = [({"id": -1}, self.payload)] * self._evaluation.prompts
            self.dispatcher.leases.evaluations[version] = EvaluationLedger(version, prompts, self._evaluation.timeout)
