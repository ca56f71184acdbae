"""Continuous batching: tasks join the batch as rows come free, and a row leaves it while it waits for an answer."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from russet.consumers.text.engines.protocol import Engine, SampledTokens, SamplingParams
from russet.environments.token_env import Result
from russet.queues.text import TextTask

log = logging.getLogger(__name__)

PREFILL_TOKENS = 4096
"""Most prompt tokens admitted at once, so that running rows are not held up for long."""
PATIENCE = 6
"""Most steps for which a task that fits is held back."""


@dataclass(eq=False)
class Row:
    rollout: "Rollout"
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    turn: int = 0
    """Where its present turn began."""
    decoding: bool = True
    parked: object = None
    """Its cache, between turns."""
    result: Result | None = None


@dataclass(eq=False)
class Rollout:
    """A task's samples, in progress or finished."""

    task: TextTask
    first_version: int
    last_version: int
    rows: list[Row] = field(default_factory=list)
    error: Exception | None = None
    """The environment's, or a MemoryError if it did not fit with the engine to itself."""


class Rollouts:
    def __init__(
        self,
        engine: Engine,
        ends_turn: Callable[[Sequence[int], int], bool],
        temperature: float,
        rows: int,
        multi_turn: bool = False,
    ) -> None:
        self._engine, self._ends_turn, self._temperature, self._multi_turn = engine, ends_turn, temperature, multi_turn
        self.capacity = rows
        """Rows held at once, decoding or parked. A lone group runs whole, whatever this is."""
        self._waiting: deque[TextTask] = deque()
        self._rows: list[Row] = []
        self._returning: deque[tuple[Row, list[int]]] = deque()
        self._running: dict[int, Rollout] = {}
        self._finished: list[Rollout] = []
        self._stinted = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._finished)

    @property
    def blocked(self) -> bool:
        """Nothing can be decoded until a task or an answer comes."""
        return not (self._rows or self._returning or (self._waiting and self._fits(self._waiting[0], self._held())))

    def started(self) -> dict[int, int]:
        """The version that each running lease began with."""
        return {lease: rollout.first_version for lease, rollout in self._running.items()}

    def add(self, tasks: Iterable[TextTask]) -> None:
        for task in tasks:
            (self._waiting.appendleft if task.evaluation else self._waiting.append)(task)

    def cancel(self, leases: Collection[int]) -> None:
        if leases:
            self._waiting = deque(task for task in self._waiting if task.lease not in leases)
            for lease in self._running.keys() & leases:
                self._end(self._running[lease])

    def answer(self, row: Row, ruling: Result | list[int]) -> None:
        """End a row that `advance` returned, or send it on after these tokens."""
        if not self._is_running(row.rollout):
            return
        if not isinstance(ruling, Result):
            self._returning.append((row, ruling))
            return
        row.result, row.parked = ruling, None
        if all(each.result for each in row.rollout.rows):
            self._finished.append(self._end(row.rollout))

    def fail(self, rollout: Rollout, error: Exception) -> None:
        if self._is_running(rollout):
            rollout.error = error
            self._finished.append(self._end(rollout))

    def take_finished(self) -> list[Rollout]:
        finished, self._finished = self._finished, []
        return finished

    def advance(self, version: int) -> list[list[Row]]:
        """Take in what fits, or else draw one token on every row. Returns the rows that now need an answer.

        Those of a multi-turn task come one by one, and any other's as a whole group.
        """
        try:
            self._drop_idle_rows()
            if self._returning:
                rows, draw = self._resume(*self._returning.popleft())
            elif tasks := self._take_what_fits():
                rows, draw = self._admit(tasks, version)
            elif rows := self._rows:
                draw = self._engine.step([row.tokens[-1] for row in rows], self._dice(rows))
            else:
                return []
            ended = self._append(rows, draw, version)
        except MemoryError as error:
            self._shrink(error)
            return []
        if self._multi_turn:
            return [[row] for row in ended]
        touched = dict.fromkeys(row.rollout for row in ended)
        return [rollout.rows for rollout in touched if not any(row.decoding for row in rollout.rows)]

    def _append(self, rows: list[Row], draw: SampledTokens, version: int) -> list[Row]:
        """`rows` are the last in the batch. Returns those whose turns have ended."""
        first = len(self._rows) - len(rows)
        for index, (row, token, logprob) in enumerate(zip(rows, draw.tokens, draw.logprobs, strict=True), first):
            row.tokens.append(token)
            row.logprobs.append(logprob)
            row.mask.append(True)
            row.rollout.last_version = version
            if len(row.tokens) >= row.rollout.task.max_new_tokens:
                row.decoding = False
            elif self._ends_turn(row.tokens, row.turn):
                row.decoding, row.parked = False, self._engine.park(index) if self._multi_turn else None
        return [row for row in rows if not row.decoding]

    def _is_running(self, rollout: Rollout) -> bool:
        return self._running.get(rollout.task.lease) is rollout

    def _end(self, rollout: Rollout) -> Rollout:
        for row in rollout.rows:  # Rows and their rollout are a cycle, which Python would free only later.
            row.decoding, row.parked = False, None
        self._returning = deque(each for each in self._returning if each[0].rollout is not rollout)
        return self._running.pop(rollout.task.lease)

    def _drop_idle_rows(self) -> None:
        live = [row.decoding for row in self._rows]
        if all(live):
            return
        # The last rows fill the gaps, so that most rows stay where they are.
        count = sum(live)
        spare = [index for index in range(count, len(live)) if live[index]]
        order = [index if live[index] else spare.pop() for index in range(count)]
        self._rows = [self._rows[index] for index in order]
        self._engine.keep(order)

    def _held(self) -> int:
        if not self._multi_turn:
            return len(self._rows)
        return sum(row.decoding or row.parked is not None for each in self._running.values() for row in each.rows)

    def _fits(self, task: TextTask, rows: int) -> bool:
        return not rows or rows + task.samples <= self.capacity

    def _take_what_fits(self) -> list[TextTask]:
        tasks: list[TextTask] = []
        rows, tokens = self._held(), 0
        # Prompts that enter together share a pass and their template, so a few free rows wait a little for more.
        self._stinted = self._stinted + 1 if self._waiting and self._rows else 0
        if 0 < self._stinted <= PATIENCE and 2 * rows > self.capacity:
            return tasks
        self._stinted = 0
        while self._waiting:
            task = self._waiting[0]
            if not self._fits(task, rows) or (tasks and tokens + len(task.tokens) > PREFILL_TOKENS):
                break
            tasks.append(self._waiting.popleft())
            rows, tokens = rows + task.samples, tokens + len(task.tokens)
        return tasks

    def _admit(self, tasks: list[TextTask], version: int) -> tuple[list[Row], SampledTokens]:
        rows = []
        for task in tasks:
            rollout = self._running[task.lease] = Rollout(task, version, version)
            rollout.rows = [Row(rollout, np.random.default_rng([task.seed, index])) for index in range(task.samples)]
            rows += rollout.rows
        self._rows = self._rows + rows
        prompts, copies = [task.tokens for task in tasks], [task.samples for task in tasks]
        return rows, self._engine.admit(prompts, copies, self._dice(rows))

    def _resume(self, row: Row, told: list[int]) -> tuple[list[Row], SampledTokens]:
        unseen, parked = [row.tokens[-1], *told], row.parked
        row.tokens += told
        row.logprobs += [0.0] * len(told)
        row.mask += [False] * len(told)
        row.turn, row.decoding, row.parked = len(row.tokens), True, None
        self._rows = [*self._rows, row]
        return [row], self._engine.resume(parked, unseen, self._dice([row]))

    def _dice(self, rows: list[Row]) -> SamplingParams:
        temperatures = [0.0 if row.rollout.task.evaluation else self._temperature for row in rows]
        uniforms = [row.rng.random(dtype=np.float32) for row in rows]
        return SamplingParams(np.array(temperatures, np.float32), np.array(uniforms, np.float32))

    def _shrink(self, error: MemoryError) -> None:
        """After a failed allocation: start the running tasks again, half as many at a time."""
        rows, lost = self._held(), dict.fromkeys(row.rollout for row in self._rows)
        rollouts = [each for each in self._running.values() if self._multi_turn or each in lost]
        self._rows = []
        self._engine.keep([])
        if len(rollouts) == 1:
            return self.fail(rollouts[0], MemoryError(str(error)))
        self.capacity = max(1, min(self.capacity, rows) // 2)
        log.warning("Out of memory (%s). Trying again with %d samples at once.", error, self.capacity)
        return self._waiting.extendleft(self._end(rollout).task for rollout in reversed(rollouts))
