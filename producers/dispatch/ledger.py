"""The record of where every training prompt is."""

import heapq
import itertools
from typing import Any

from pydantic import BaseModel, Field

from russet.environments.protocol import Prompt
from russet.producers.dispatch.admission import AdmissionWindow
from russet.producers.dispatch.prompt_queue import PendingPrompt, PromptQueue
from russet.queues.messages import Payload
from russet.queues.records import Group
from russet.queues.summary import PromptCounts, TaskSummary
from russet.queues.tasks import ONLY_TASK


class LedgerSnapshot(BaseModel):
    """The ledger as a checkpoint stores it. Every prompt below the cursor is settled, unless it is listed."""

    cursor: int = 0
    unsettled: dict[int, tuple[int, int]] = Field(default_factory=dict)
    """Each such prompt's attempts and crashes."""
    trained: int = 0
    flat: int = 0
    failed: int = 0


class Ledger:
    """Holds each enqueued prompt in exactly one place, so that the counts always add up.

    A prompt moves from the backlog to `queue`, `leased`, perhaps `auditing`, then `buffered` and `training`. It is
    settled once it is trained, flat or failed, and from then on is only a count. `give_back` returns it to `queue`.
    """

    def __init__(
        self, snapshot: LedgerSnapshot, enqueued: int, replace_failed: bool = False, spare: tuple[int, int] = (0, 0)
    ) -> None:
        """With `replace_failed`, the backlog's prompts are all alike, and each that fails adds one more to it.

        `spare` is the size and number of epochs that are there only in case of need, and are counted once they begin.
        """
        self._spare = spare
        self.enqueued = enqueued
        self._replace_failed = replace_failed
        self.queue = PromptQueue()
        self.leased: dict[int, PendingPrompt] = {}
        self.excused: set[int] = set()
        """Those of the leased prompts that no batch waits for, since they are stuck or have failed."""
        self.auditing: dict[int, tuple[PendingPrompt, Group]] = {}
        self.buffered: dict[int, tuple[PendingPrompt, Group]] = {}
        self.training: dict[int, tuple[PendingPrompt, Group]] = {}
        self.failures: list[dict[str, Any]] = []
        """Rows for failed.jsonl that are not yet written."""
        self._cursor = snapshot.cursor
        self._to_reread = dict(snapshot.unsettled)
        self._trained = snapshot.trained
        self._flat = snapshot.flat
        self._failed = snapshot.failed

    @property
    def waiting(self) -> int:
        """How many prompts are still to go to a worker, whether in the backlog or the queue."""
        return self.enqueued - self._cursor + len(self._to_reread) + len(self.queue)

    @property
    def outstanding(self) -> int:
        """How many prompts are leased or awaiting an audit, and so may yet give a usable group."""
        return len(self.leased) - len(self.excused) + len(self.auditing)

    def returned(self) -> list[tuple[PendingPrompt, Group]]:
        """List the prompts whose groups have come back but are not yet settled."""
        return [*self.auditing.values(), *self.buffered.values(), *self.training.values()]

    def counts(self) -> PromptCounts:
        """Count the prompts in each state."""
        size, epochs = self._spare
        unbegun = size and size * max(0, epochs - 1 - (self.enqueued - self.waiting) // size)
        return PromptCounts(
            enqueued=self.enqueued - unbegun,
            waiting=self.waiting - unbegun,
            in_flight=self.outstanding + len(self.excused) + len(self.buffered) + len(self.training),
            trained=self._trained,
            flat=self._flat,
            failed=self._failed,
        )

    def task_counts(self, task: str) -> PromptCounts:
        """Count one task's prompts, with those of epochs that have not begun. Unless tasks are mixed, that is all."""
        return self.counts().model_copy(update={"enqueued": self.enqueued, "waiting": self.waiting})

    def task_summaries(self) -> dict[str, TaskSummary]:
        """In a run that mixes tasks, say where each stands."""
        return {}

    @property
    def read_ahead(self) -> int:
        """How many fresh prompts are queued, of the task whose prompts `next_to_read` would list."""
        return self.queue.fresh_count

    def next_to_read(self, count: int) -> list[int]:
        """List up to `count` prompts to fetch from the backlog. Each must then be passed to `add_read`, in order."""
        return list(itertools.islice(itertools.chain(self._to_reread, range(self._cursor, self.enqueued)), count))

    def add_read(self, number: int, row: Prompt, payload: Payload, failure: str | None = None) -> None:
        """Queue a prompt that was fetched from the backlog or, with a `failure`, set it aside for good."""
        prompt = PendingPrompt(number, row, payload)
        if number in self._to_reread:
            prompt.attempts, prompt.crashes = self._to_reread.pop(number)
        else:
            assert number == self._cursor
            self._cursor += 1
        if failure:
            self._set_aside(prompt, failure)
        else:
            self.queue.add(prompt)

    def tasks_with_room(
        self, window: AdmissionWindow, version: int, trainer_waiting: bool, may_overbook: bool
    ) -> list[str]:
        """List the tasks of which one more group, begun at `version`, would find a batch. The most needed is first."""
        limit = window.lease_limit(version, len(self.buffered), trainer_waiting, may_overbook)
        return [ONLY_TASK] if self.outstanding < limit else []

    def places(self, task: str, count: int) -> int:
        """Return how many of the next `count` places in batches are for this task's groups."""
        return count

    def flat_is_progress(self, task: str) -> bool:
        """Whether a flat group of this task brings a batch nearer, as it does if the task will soon be passed over."""
        return False

    def lease(self, prompt: PendingPrompt) -> None:
        """Note that a prompt from the queue has gone to a worker."""
        self.leased[prompt.id] = prompt

    def excuse(self, prompt: PendingPrompt) -> None:
        """Stop expecting a group for a leased prompt, so that another may take its place in the window."""
        self.excused.add(prompt.id)

    def expect(self, prompt: PendingPrompt) -> None:
        """Expect a group for an excused prompt after all."""
        self.excused.remove(prompt.id)

    def hold_for_audit(self, prompt: PendingPrompt, group: Group) -> None:
        """Keep a group out of batches until it has been verified."""
        self._remove(prompt)
        self.auditing[prompt.id] = (prompt, group)

    def accept(self, prompt: PendingPrompt, group: Group) -> None:
        """Buffer a group for a coming batch or, if it has nothing to teach, settle its prompt as flat."""
        self._remove(prompt)
        if group.experience.useful:
            self.buffered[prompt.id] = (prompt, group)
        else:
            self._flat += 1

    def give_back(self, prompt: PendingPrompt, failure: str | None = None) -> None:
        """Return a prompt in flight to the queue or, with a `failure`, set it aside for good."""
        self._remove(prompt)
        if failure:
            self._set_aside(prompt, failure)
        else:
            self.queue.add(prompt, retry=True)

    def has_batch(self, count: int) -> bool:
        """Whether `count` groups are buffered, or else all that can still come."""
        return len(self.buffered) >= (count if self.waiting or self.outstanding else 1)

    def next_batch(self, count: int) -> list[Group]:
        """List up to `count` buffered groups, in the order of their versions and then of their leases."""
        groups = (group for _, group in self.buffered.values())
        return heapq.nsmallest(count, groups, key=lambda group: (group.first_version, group.lease))

    def take(self, count: int) -> list[Group]:
        """Move the groups that `next_batch` lists into training, and return them."""
        groups = self.next_batch(count)
        for group in groups:
            self.training[group.prompt_id] = self.buffered.pop(group.prompt_id)
        return groups

    def settle(self) -> None:
        """Count the prompts in training as trained."""
        self._trained += len(self.training)
        self.training = {}

    def snapshot(self) -> LedgerSnapshot:
        """Return the state for a checkpoint. A resume issues again every prompt that is now in flight."""
        prompts = itertools.chain(self.queue, self.leased.values(), (prompt for prompt, _ in self.returned()))
        unsettled = self._to_reread | {prompt.id: (prompt.attempts, prompt.crashes) for prompt in prompts}
        return LedgerSnapshot(
            cursor=self._cursor,
            unsettled=dict(sorted(unsettled.items())),
            trained=self._trained,
            flat=self._flat,
            failed=self._failed,
        )

    def _remove(self, prompt: PendingPrompt) -> None:
        """Take a prompt in flight out of the one place that holds it."""
        places: tuple[dict[int, Any], ...] = (self.leased, self.auditing, self.buffered, self.training)
        (place,) = (place for place in places if prompt.id in place)
        del place[prompt.id]
        self.excused.discard(prompt.id)

    def _set_aside(self, prompt: PendingPrompt, reason: str) -> None:
        """Settle a prompt as failed, and keep its row for failed.jsonl."""
        self._failed += 1
        self.enqueued += self._replace_failed
        self.failures.append({"id": prompt.id, "reason": reason, "attempts": prompt.attempts, "row": prompt.row})
