"""Reads prompts from the backlog, and tells an environment that can start none from a stretch of bad rows."""

import itertools
from collections.abc import Callable, Sequence

from russet.environments.hosting.calls import CANNOT_START
from russet.environments.protocol import BadPrompt, Prompt, Unavailable
from russet.errors import UserError
from russet.producers.prompts.backlog import Backlog
from russet.queues.messages import Payload
from russet.queues.tasks import task_of
from russet.weights.stores import StoreError

MIN_FAILURES = 3
"""The fewest prompts that must fail to start for the run to end."""
OTHERS_TRIED = 8
UNSTARTABLE = (
    "the environment can start no prompt: {error}. Correct it, and run the same command to resume. "
    "If the rows are at fault, correct them and {cure}"
)
Fetched = tuple[int, Prompt, Payload, str | None]
"""A prompt's number, its row, its payload, and any reason to fail it."""


class PromptFetcher:
    """Reads prompts and has the workload prepare them.

    A prompt that the environment cannot start is set aside, so this also keeps a broken one from using up the backlog.
    """

    def __init__(self, backlog: Backlog, prepare: Callable[[Prompt], Payload]) -> None:
        self._backlog = backlog
        self._prepare = prepare
        self._started: set[str] = set()
        """The tasks of which a prompt has started."""

    def fetch(self, numbers: Sequence[int]) -> tuple[list[Fetched], str | None]:
        """Return these prompts, which are all of one task, or as many as came before an outage, and its cause.

        Raises UserError if the task starts neither these prompts nor any from elsewhere in the backlog.
        """
        prompts: list[Fetched] = []
        try:
            for number in numbers:
                prompts.append(self._fetch_one(number))
            if self._is_in_doubt(prompts) and len(prompts) >= MIN_FAILURES:
                self._require_another_start(prompts[0])
        except (StoreError, Unavailable) as error:
            return ([] if self._is_in_doubt(prompts) else prompts), str(error)
        return prompts, None

    def _fetch_one(self, number: int) -> Fetched:
        row = self._backlog.prompt(number)
        try:
            payload = self._prepare(row)
        except BadPrompt as error:
            return number, row, {}, str(error)
        self._started.add(task_of(row))
        return number, row, payload, None

    def _is_in_doubt(self, prompts: Sequence[Fetched]) -> bool:
        """Whether these prompts all failed to start, in a task of which none has started yet."""
        return all(task_of(row) not in self._started and _is_unstarted(failure) for _, row, _, failure in prompts)

    def _require_another_start(self, unstarted: Fetched) -> None:
        """Raise UserError unless the environment starts another prompt of this task, even one too long to train on."""
        _, row, _, error = unstarted
        task = task_of(row)
        if all(_is_unstarted(failure) for *_, failure in map(self._fetch_one, self._spread(task))):
            cure = f"put them in a new task, with tasks.{task}.weight=0" if task else "begin again with another --dir"
            raise UserError(UNSTARTABLE.format(error=str(error).removeprefix(f"{CANNOT_START}: "), cure=cure))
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


def _is_unstarted(failure: str | None) -> bool:
    return failure is not None and failure.startswith(CANNOT_START)
