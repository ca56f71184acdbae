"""A prompt that is not yet settled, and the queue in which it waits for a worker."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from russet.environments.protocol import Prompt
from russet.queues.messages import Payload
from russet.queues.tasks import ONLY_TASK, task_of

CRASHES_BEFORE_SOLO = 2


@dataclass
class PendingPrompt:
    """A prompt that has been read from the backlog, with the history of its attempts."""

    id: int
    row: Prompt
    payload: Payload
    evaluated_at: int | None = None
    """For a held-out prompt, the version that must answer it."""
    attempts: int = 0
    """Failed attempts so far."""
    crashes: int = 0
    """Those of them that ended with the loss of the worker."""
    refunds: int = 0
    """Attempts that were returned to it, since its worker had only been out of touch."""
    not_before: float = 0.0
    """The end of its back-off."""
    avoid: set[str] = field(default_factory=set)
    """Workers that have failed it. It returns to one only if there is no other."""
    reassigned: bool = False
    """It has been taken from a slow worker once, and will not be again."""
    times_late: int = 0
    """How often its lease has been withdrawn for going stale. The trainer waits longer for it each time."""

    @property
    def task(self) -> str:
        """The name of its task."""
        return task_of(self.row)

    @property
    def evaluation(self) -> bool:
        """Whether it is a held-out prompt."""
        return self.evaluated_at is not None

    @property
    def solo(self) -> bool:
        """Whether it must be its worker's only task, because it may be what crashes workers."""
        return self.crashes >= CRASHES_BEFORE_SOLO

    def may_go_to(self, worker: str, ready: Collection[str]) -> bool:
        """Whether this worker may have it: yes, unless the worker has failed it and another in `ready` has not."""
        return worker not in self.avoid or self.avoid.issuperset(ready)


class PromptQueue:
    """Prompts waiting for a worker. Within a task, those being retried go before fresh ones."""

    def __init__(self) -> None:
        self._fresh: defaultdict[str, deque[PendingPrompt]] = defaultdict(deque)
        self._retries: dict[int, PendingPrompt] = {}

    def __len__(self) -> int:
        return self.fresh_count + len(self._retries)

    def __iter__(self) -> Iterator[PendingPrompt]:
        yield from self._retries.values()
        for prompts in self._fresh.values():
            yield from prompts

    @property
    def fresh_count(self) -> int:
        """How many of the waiting prompts have never been issued."""
        return sum(map(len, self._fresh.values()))

    def fresh_of(self, task: str) -> int:
        """Return how many of those are this task's."""
        return len(self._fresh.get(task, ()))

    def add(self, prompt: PendingPrompt, retry: bool = False) -> None:
        """Put a prompt at the back of the fresh ones or, if it has been issued before, of the retries."""
        if retry or prompt.attempts:
            self._retries[prompt.id] = prompt
        else:
            self._fresh[ONLY_TASK if prompt.evaluation else prompt.task].append(prompt)

    def due_solos(self, now: float) -> list[PendingPrompt]:
        """List the prompts that must go out alone and whose back-off is over."""
        return [prompt for prompt in self._retries.values() if prompt.solo and prompt.not_before <= now]

    def remove_solo(self, prompt: PendingPrompt) -> None:
        """Take out a prompt that `due_solos` listed."""
        del self._retries[prompt.id]

    def pop(self, worker: str, ready: Collection[str], now: float, task: str = ONLY_TASK) -> PendingPrompt | None:
        """Take out the next prompt of a task that this worker may have, skipping solo ones. None if there is none.

        Held-out prompts wait together, whatever their tasks.
        """
        for prompt in self._retries.values():
            is_due = prompt.not_before <= now and not prompt.solo
            if is_due and (prompt.evaluation or prompt.task == task) and prompt.may_go_to(worker, ready):
                return self._retries.pop(prompt.id)
        return fresh.popleft() if (fresh := self._fresh.get(task)) else None
