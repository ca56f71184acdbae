"""The bookkeeping of evaluations, which go on while the trainer does."""

from collections.abc import Sequence

from russet.environments.protocol import Prompt
from russet.producers.dispatch.prompt_queue import PendingPrompt, PromptQueue
from russet.queues.messages import Payload
from russet.queues.records import Group


class EvaluationLedger:
    """Tracks one pass over the held-out prompts, at one version. They are outside the run's prompt counts.

    It has the same methods as `Ledger` for a prompt's way out and back, so dispatch treats both alike.

    Every answer must come from exactly that version, while the trainer goes on to newer ones. So workers are shown no
    newer version until every prompt has reached a worker, and a worker keeps its weights while it holds one.
    """

    def __init__(self, version: int, prompts: Sequence[tuple[Prompt, Payload]], timeout: float) -> None:
        self.version = version
        self.queue = PromptQueue()
        self.leased: dict[int, PendingPrompt] = {}
        self.groups: list[Group] = []
        self.pinning = True
        """Whether workers are still shown no newer version. Once they have been, there is no going back."""
        self.shown_at: float | None = None
        """When the fleet was first kept back at its version, with no worker holding that."""
        self.stranded: set[str] = set()
        """The workers that have found no sound route to its version."""
        self.reached_at: float | None = None
        """When a worker that may answer it first held its version."""
        self.began_at: float | None = None
        """When its first prompt was leased."""
        self._timeout = timeout
        for number, (row, payload) in enumerate(prompts):
            self.queue.add(PendingPrompt(number, row, payload, evaluated_at=version))

    def is_over(self, now: float) -> bool:
        """Whether its time is up, or no more answers can come: none is out, and none can still be handed out."""
        timed_out = self.began_at is not None and now - self.began_at > self._timeout
        return timed_out or not (self.leased or (self.queue and self.pinning))

    def lease(self, prompt: PendingPrompt) -> None:
        """Note that a prompt from the queue has gone to a worker."""
        self.leased[prompt.id] = prompt

    def accept(self, prompt: PendingPrompt, group: Group) -> None:
        """Keep a prompt's answer for scoring."""
        del self.leased[prompt.id]
        self.groups.append(group)

    def give_back(self, prompt: PendingPrompt, failure: str | None = None) -> None:
        """Return a leased prompt to the queue or, with a `failure`, leave it unanswered."""
        del self.leased[prompt.id]
        if not failure:
            self.queue.add(prompt, retry=True)
