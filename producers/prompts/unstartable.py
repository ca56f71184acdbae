"""Tells an environment that can start no prompt from a stretch of rows that are bad."""

import itertools
from collections.abc import Callable, Sequence

from russet.environments.hosting.calls import CANNOT_START
from russet.environments.protocol import BadPrompt, Prompt
from russet.errors import UserError
from russet.producers.prompts.backlog import Backlog
from russet.queues.messages import Payload
from russet.queues.tasks import task_of

MIN_FAILURES = 3
"""The fewest prompts that must fail to start for the run to end."""
OTHERS_TRIED = 8
UNSTARTABLE = (
    "the environment can start no prompt: {error}. Correct it, and run the same command to resume. "
    "If the rows are at fault, correct them and {cure}"
)
Fetched = tuple[int, Prompt, Payload, str | None]
"""A prompt's number, its row, its payload, and any reason to fail it."""


class StartCheck:
    """Keeps a broken environment from using up the backlog, as every prompt that it cannot start is set aside."""

    def __init__(self, backlog: Backlog, prepare: Callable[[Prompt], Payload]) -> None:
        self._backlog = backlog
        self._prepare = prepare
        self._started: set[str] = set()
        """The tasks of which a prompt has started."""

    def is_in_doubt(self, prompts: Sequence[Fetched]) -> bool:
        """Whether prompts that were just read all failed to start, in a task of which none has started yet."""
        if not prompts:
            return False
        task = task_of(prompts[0][1])
        failures = [failure for *_, failure in prompts]
        if None in failures:
            self._started.add(task)
        return task not in self._started and all(each and each.startswith(CANNOT_START) for each in failures)

    def check(self, prompts: Sequence[Fetched]) -> None:
        """Raise UserError if a task starts neither the prompts that were just read nor any from elsewhere."""
        if not self.is_in_doubt(prompts) or len(prompts) < MIN_FAILURES:
            return
        _, row, _, failure = prompts[0]
        task = task_of(row)
        if not any(map(self._starts, self._spread(task))):
            cure = f"put them in a new task, with tasks.{task}.weight=0" if task else "begin again with another --dir"
            raise UserError(UNSTARTABLE.format(error=str(failure).removeprefix(f"{CANNOT_START}: "), cure=cure))
        self._started.add(task)

    def _spread(self, task: str) -> list[int]:
        """List a few of a task's prompts, evenly spaced from its last to its first."""
        spans = [span for name, span in self._backlog.batches if name == task]
        ends = list(itertools.accumulate(map(len, spans)))
        places = {(ends[-1] - 1) * index // (OTHERS_TRIED - 1) for index in range(OTHERS_TRIED)}
        return [
            next(span[place - end] for span, end in zip(spans, ends, strict=True) if place < end)
            for place in sorted(places, reverse=True)
        ]

    def _starts(self, number: int) -> bool:
        """Whether the environment starts this prompt, even if it is then refused, as for its length."""
        try:
            self._prepare(self._backlog.prompt(number))
        except BadPrompt as error:
            return not str(error).startswith(CANNOT_START)
        return True
