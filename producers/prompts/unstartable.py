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


class StartCheck:
    """Keeps a broken environment from using up the backlog, as every prompt that it cannot start is set aside."""

    def __init__(self, backlog: Backlog, prepare: Callable[[Prompt], Payload]) -> None:
        self._backlog = backlog
        self._prepare = prepare
        self._started: set[str] = set()
        """The tasks of which a prompt has started."""

    def check(self, row: Prompt, failures: Sequence[str | None]) -> None:
        """Raise UserError if the task of `row` starts neither the prompts just read nor any from elsewhere.

        `failures` has the reason for each of those read, or None if it was prepared.
        """
        task = task_of(row)
        if None in failures:
            self._started.add(task)
        unstarted = [each for each in failures if each and each.startswith(CANNOT_START)]
        if task in self._started or len(unstarted) < max(MIN_FAILURES, len(failures)):
            return
        if not any(map(self._starts, self._spread(task))):
            cure = f"put them in a new task, with tasks.{task}.weight=0" if task else "begin again with another --dir"
            raise UserError(UNSTARTABLE.format(error=unstarted[0].removeprefix(f"{CANNOT_START}: "), cure=cure))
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
