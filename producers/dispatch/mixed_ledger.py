"""The ledger of a run that mixes several tasks, which fills every batch in the proportions of their weights."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from russet.environments.protocol import Prompt
from russet.producers.dispatch.admission import AdmissionWindow, UsefulShare, leases_for
from russet.producers.dispatch.ledger import Ledger, LedgerSnapshot
from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.producers.dispatch.schedule import Schedule
from russet.queues.messages import Payload
from russet.queues.records import Group
from russet.queues.summary import FLAT_STREAK, PromptCounts, TaskState, TaskSummary
from russet.queues.tasks import task_of

RECENT_GROUPS = 64
"""A task's share of useful groups is measured over this many."""


class TaskSnapshot(BaseModel):
    """One task's part of the ledger, as a checkpoint stores it."""

    cursor: int = 0
    """How many of the task's own prompts have been read from the backlog."""
    trained: int = 0
    flat: int = 0
    failed: int = 0
    flat_streak: int = 0
    phase: float = 0.5
    """Where it stands in the `Schedule`."""


class MixedSnapshot(LedgerSnapshot):
    """A mixed ledger as a checkpoint stores it. Its `cursor` is the sum of the tasks' own."""

    tasks: dict[str, TaskSnapshot] = Field(default_factory=dict)


@dataclass
class _Task:
    """Where one task's prompts are."""

    weight: float
    saved: TaskSnapshot
    spans: list[range] = field(default_factory=list)
    """The numbers of its prompts in the backlog."""
    enqueued: int = 0
    to_reread: dict[int, None] = field(default_factory=dict)
    outstanding: int = 0
    excused: int = 0
    buffered: int = 0
    training: int = 0
    useful: UsefulShare = field(default_factory=lambda: UsefulShare(RECENT_GROUPS))
    trials: float = 0.0
    """While it is flat, how many of its prompts may go out."""

    @property
    def unsettled(self) -> int:
        return self.enqueued - self.saved.trained - self.saved.flat - self.saved.failed

    @property
    def supply(self) -> int:
        """The most groups that it can still give to a batch."""
        return self.unsettled - self.training - self.excused

    @property
    def is_flat(self) -> bool:
        return self.saved.flat_streak >= FLAT_STREAK

    @property
    def state(self) -> TaskState:
        if not self.weight:
            return "untrained"
        if not self.unsettled:
            return "out of prompts"
        return "flat" if self.is_flat else "training"

    def unread(self) -> Iterator[int]:
        """Yield the numbers of its prompts that are still to be fetched from the backlog."""
        yield from self.to_reread
        skip = self.saved.cursor
        for span in self.spans:
            yield from span[skip:]
            skip = max(0, skip - len(span))


class MixedLedger(Ledger):
    """A `Ledger` that reads, admits and batches each task's prompts apart, as a `Schedule` of their weights says.

    A batch waits until every task has filled its places in it, and a task is leased only as many prompts as will fill
    its own places in the window. So neither speeds nor flat groups can skew what is trained.

    Two kinds of task are not waited for, and the others share their places: one that is out of prompts, and one whose
    last FLAT_STREAK groups were all flat. The second is still sampled at the rate of its weight, and is back in the mix
    with its first useful group. The prompts of a task that has no weight are kept, but are neither read nor counted.
    """

    def __init__(
        self, snapshot: MixedSnapshot, weights: Mapping[str, float], batches: Sequence[tuple[str, range]]
    ) -> None:
        """`batches` has the task and the numbers of each batch of the backlog. It grows as prompts are enqueued."""
        super().__init__(snapshot, batches[-1][1].stop if batches else 0)
        self._batches = batches
        self._batches_seen = 0
        # A store can hold the prompts of a task whose table a crash kept from the run's record.
        weights = {**weights, **{name: 0.0 for name, _ in batches if name not in weights}}
        self._by_name = {
            name: _Task(weight, snapshot.tasks.get(name, TaskSnapshot()).model_copy())
            for name, weight in weights.items()
        }
        self._schedule = Schedule(
            {name: weight for name, weight in weights.items() if weight},
            {name: task.saved.phase for name, task in self._by_name.items()},
        )
        for number in snapshot.unsettled:
            self._by_name[next(name for name, span in batches if number in span)].to_reread[number] = None

    @property
    def _tasks(self) -> dict[str, _Task]:
        """Each task's account, once it has all the batches that `enqueued` counts."""
        while self._batches_seen < len(self._batches) and self._batches[self._batches_seen][1].stop <= self.enqueued:
            name, span = self._batches[self._batches_seen]
            self._by_name[name].spans.append(span)
            self._by_name[name].enqueued += len(span)
            self._batches_seen += 1
        return self._by_name

    # Counting.

    @property
    def waiting(self) -> int:
        return super().waiting - self._without_weight()

    def counts(self) -> PromptCounts:
        counts = super().counts()
        return counts.model_copy(update={"enqueued": counts.enqueued - self._without_weight()})

    def task_counts(self, task: str) -> PromptCounts:
        return self.task_summaries()[task].prompts

    def task_summaries(self) -> dict[str, TaskSummary]:
        summaries = {}
        for name, task in self._tasks.items():
            in_flight = task.outstanding + task.excused + task.buffered + task.training
            waiting = task.unsettled - in_flight if task.weight else 0
            states = task.saved.model_dump(include={"trained", "flat", "failed"})
            states |= {"waiting": waiting, "in_flight": in_flight}
            prompts = PromptCounts(enqueued=sum(states.values()), **states)
            summaries[name] = TaskSummary(weight=task.weight, state=task.state, prompts=prompts)
        return summaries

    def snapshot(self) -> MixedSnapshot:
        tasks = {
            name: task.saved.model_copy(update={"phase": self._schedule.phase(name)} if task.weight else {})
            for name, task in self._tasks.items()
        }
        return MixedSnapshot(**dict(super().snapshot()), tasks=tasks)

    def _without_weight(self) -> int:
        """Return how many unsettled prompts belong to tasks that have no weight."""
        return sum(task.unsettled for task in self._tasks.values() if not task.weight)

    # Reading the backlog.

    @property
    def read_ahead(self) -> int:
        return self.queue.fresh_of(name) if (name := self._least_read()) else 0

    def next_to_read(self, count: int) -> list[int]:
        return list(itertools.islice(self._tasks[name].unread(), count)) if (name := self._least_read()) else []

    def add_read(self, number: int, row: Prompt, payload: Payload, failure: str | None = None) -> None:
        task = self._tasks[task_of(row)]
        if number in task.to_reread:
            del task.to_reread[number]
        else:
            task.saved.cursor += 1
            self._cursor += 1
            self._to_reread[number] = (0, 0)  # It is out of the backlog's order, as a prompt that is read again is.
        super().add_read(number, row, payload, failure)

    def _least_read(self) -> str | None:
        """Return the task with the fewest prompts in the queue, among those that have more in the backlog."""
        unread = (
            name
            for name, task in self._tasks.items()
            if task.weight and (task.to_reread or task.saved.cursor < task.enqueued)
        )
        return min(unread, key=self.queue.fresh_of, default=None)

    # Admission.

    def tasks_with_room(
        self, window: AdmissionWindow, version: int, trainer_waiting: bool, may_overbook: bool
    ) -> list[str]:
        horizon = window.horizon(version, trainer_waiting)
        supply = self._supply()
        places = self._schedule.places(horizon, supply)
        before_last = self._schedule.places(horizon - window.groups_per_step, supply)
        overbook = window.overbooks(trainer_waiting, may_overbook)
        needed_at = {}
        for name, count in places.items():
            task = self._tasks[name]
            if task.supply > supply[name]:
                if task.trials >= 1 and task.outstanding < self._share_of(name, horizon):
                    needed_at[name] = -1.0
            elif task.outstanding < leases_for(
                count - task.buffered, 0 if overbook else count - before_last[name], task.useful.value
            ):
                needed_at[name] = self._schedule.position(name, task.buffered + task.outstanding * task.useful.value)
        return sorted(needed_at, key=needed_at.__getitem__)

    def places(self, task: str, count: int) -> int:
        supply = self._supply()
        passed_over = self._tasks[task].supply > supply[task]
        return self._share_of(task, count) if passed_over else self._schedule.places(count, supply)[task]

    def flat_is_progress(self, task: str) -> bool:
        others_wait = any(each.buffered for name, each in self._tasks.items() if name != task)
        return others_wait and not self._tasks[task].is_flat

    def _supply(self) -> dict[str, int]:
        """Return how many groups batches may wait for from each task. None from a flat one, unless only such remain."""
        supply = {name: task.supply for name, task in self._tasks.items() if task.weight}
        useful = {name: self._tasks[name].buffered if self._tasks[name].is_flat else supply[name] for name in supply}
        return useful if any(useful.values()) else supply

    def _share_of(self, name: str, count: int) -> int:
        """Return a task's share of `count` places by weight alone, rounded up."""
        return math.ceil(count * self._tasks[name].weight / sum(task.weight for task in self._tasks.values()))

    # A prompt's way out and back.

    def lease(self, prompt: PendingPrompt) -> None:
        super().lease(prompt)
        task = self._tasks[prompt.task]
        task.outstanding += 1
        task.trials = max(0.0, task.trials - 1)

    def excuse(self, prompt: PendingPrompt) -> None:
        if prompt.id not in self.excused:
            self._tasks[prompt.task].outstanding -= 1
            self._tasks[prompt.task].excused += 1
        super().excuse(prompt)

    def expect(self, prompt: PendingPrompt) -> None:
        super().expect(prompt)
        self._tasks[prompt.task].excused -= 1
        self._tasks[prompt.task].outstanding += 1

    def hold_for_audit(self, prompt: PendingPrompt, group: Group) -> None:
        super().hold_for_audit(prompt, group)
        self._tasks[prompt.task].outstanding += 1

    def accept(self, prompt: PendingPrompt, group: Group) -> None:
        super().accept(prompt, group)
        task = self._tasks[prompt.task]
        useful = group.experience.useful
        task.useful.observe(useful)
        if useful:
            task.buffered += 1
            task.saved.flat_streak = 0
        else:
            task.saved.flat += 1
            task.saved.flat_streak += 1

    def _remove(self, prompt: PendingPrompt) -> None:
        task = self._tasks[prompt.task]
        if prompt.id in self.training:
            task.training -= 1
        elif prompt.id in self.buffered:
            task.buffered -= 1
        elif prompt.id in self.excused:
            task.excused -= 1
        else:
            task.outstanding -= 1
        super()._remove(prompt)

    def _set_aside(self, prompt: PendingPrompt, reason: str) -> None:
        super()._set_aside(prompt, reason)
        self._tasks[prompt.task].saved.failed += 1

    # Batches.

    def has_batch(self, count: int) -> bool:
        places = self._schedule.places(count, self._supply())
        return any(places.values()) and all(self._tasks[name].buffered >= each for name, each in places.items())

    def next_batch(self, count: int) -> list[Group]:
        places = self._schedule.places(count, self._supply())
        groups = []
        for group in super().next_batch(len(self.buffered)):
            if places[name := task_of(group.prompt)]:
                places[name] -= 1
                groups.append(group)
        return groups

    def take(self, count: int) -> list[Group]:
        groups = super().take(count)
        taken = Counter(task_of(group.prompt) for group in groups)
        self._schedule.advance(taken)
        trained_weight = sum(task.weight for task in self._tasks.values() if task.state == "training")
        for name, task in self._tasks.items():
            task.buffered -= taken[name]
            task.training += taken[name]
            if task.is_flat and trained_weight:
                due = len(groups) * task.weight / trained_weight
                task.trials = min(task.trials, 1.0) + due
        return groups

    def settle(self) -> None:
        super().settle()
        for task in self._tasks.values():
            task.saved.trained += task.training
            task.training = 0
