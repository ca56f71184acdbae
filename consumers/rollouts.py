"""Continuous batching: tasks join the batch as rows come free, and leave it as whole groups."""

import logging
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from russet.consumers.engines.protocol import Dice, Draw, Engine
from russet.queues.messages import Task
from russet.queues.records import StopReason

log = logging.getLogger(__name__)

PREFILL_TOKENS = 4096
"""Most prompt tokens admitted at once, so that running rows are not held up for long."""


@dataclass
class Row:
    rollout: "Rollout"
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop: StopReason | None = None


@dataclass
class Rollout:
    """A task's samples, in progress or finished."""

    task: Task
    first_version: int
    last_version: int
    rows: list[Row] = field(default_factory=list)
    fitted: bool = True
    """False if it ran out of memory with the engine to itself."""


class Rollouts:
    def __init__(self, engine: Engine, stop_ids: Collection[int], temperature: float, rows: int) -> None:
        self._engine, self._stop_ids, self._temperature = engine, frozenset(stop_ids), temperature
        self.capacity = rows
        """Rows decoded at once. A lone group runs whole, whatever this is."""
        self._waiting: deque[Task] = deque()
        self._rows: list[Row] = []
        self._running: dict[int, Rollout] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def started(self) -> dict[int, int]:
        """The version that each running lease began with."""
        return {lease: rollout.first_version for lease, rollout in self._running.items()}

    def add(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            (self._waiting.appendleft if task.evaluation else self._waiting.append)(task)

    def cancel(self, leases: Collection[int]) -> None:
        if leases:
            self._waiting = deque(task for task in self._waiting if task.lease not in leases)
            self._running = {lease: each for lease, each in self._running.items() if lease not in leases}

    def advance(self, version: int) -> list[Rollout]:
        """Admit what fits, or else draw one token on every row. Returns the rollouts that are complete."""
        try:
            self._drop_idle_rows()
            if tasks := self._take_what_fits():
                rows, draw = self._admit(tasks, version)
            elif rows := self._rows:
                draw = self._engine.step([row.tokens[-1] for row in rows], self._dice(rows))
            else:
                return []
        except MemoryError as error:
            return self._shrink(str(error))
        for row, token, logprob in zip(rows, draw.tokens, draw.logprobs, strict=True):
            row.tokens.append(token)
            row.logprobs.append(logprob)
            row.rollout.last_version = version
            if token in self._stop_ids:
                row.stop = "stop"
            elif len(row.tokens) >= row.rollout.task.max_new_tokens:
                row.stop = "length"
        done = [lease for lease, rollout in self._running.items() if all(row.stop for row in rollout.rows)]
        return [self._running.pop(lease) for lease in done]

    def _drop_idle_rows(self) -> None:
        live = [not row.stop and self._running.get(row.rollout.task.lease) is row.rollout for row in self._rows]
        if all(live):
            return
        # The last rows fill the gaps, so that most rows stay where they are.
        count = sum(live)
        spare = [index for index in range(count, len(live)) if live[index]]
        order = [index if live[index] else spare.pop() for index in range(count)]
        self._rows = [self._rows[index] for index in order]
        self._engine.keep(order)

    def _take_what_fits(self) -> list[Task]:
        tasks: list[Task] = []
        rows, tokens = len(self._rows), 0
        while self._waiting:
            task = self._waiting[0]
            if (rows and rows + task.samples > self.capacity) or (tasks and tokens + len(task.tokens) > PREFILL_TOKENS):
                break
            tasks.append(self._waiting.popleft())
            rows, tokens = rows + task.samples, tokens + len(task.tokens)
        return tasks

    def _admit(self, tasks: list[Task], version: int) -> tuple[list[Row], Draw]:
        rows = []
        for task in tasks:
            rollout = self._running[task.lease] = Rollout(task, version, version)
            rollout.rows = [Row(rollout, np.random.default_rng([task.seed, index])) for index in range(task.samples)]
            rows += rollout.rows
        self._rows = self._rows + rows
        prompts, copies = [task.tokens for task in tasks], [task.samples for task in tasks]
        return rows, self._engine.admit(prompts, copies, self._dice(rows))

    def _dice(self, rows: list[Row]) -> Dice:
        temperatures = [0.0 if row.rollout.task.evaluation else self._temperature for row in rows]
        uniforms = [row.rng.random(dtype=np.float32) for row in rows]
        return Dice(np.array(temperatures, np.float32), np.array(uniforms, np.float32))

    def _shrink(self, cause: str) -> list[Rollout]:
        """After a failed allocation: start the running tasks again, half as many at a time."""
        rollouts, rows = list(self._running.values()), len(self._rows)
        self._running, self._rows = {}, []
        self._engine.keep([])
        if len(rollouts) == 1:
            rollouts[0].fitted = False
            return rollouts
        self.capacity = max(1, min(self.capacity, rows) // 2)
        log.warning("Out of memory (%s). Trying again with %d samples at once.", cause, self.capacity)
        self._waiting.extendleft(rollout.task for rollout in reversed(rollouts))
        return []
