"""The bookkeeping of one evaluation."""

from collections.abc import Sequence

from russet.environments.protocol import Prompt
from russet.producers.dispatch.prompt_queue import PendingPrompt, PromptQueue
from russet.queues.messages import Payload
from russet.queues.records import Group


class EvaluationLedger:
    """Tracks one pass over the held-out prompts, at one version. They are outside the run's prompt counts.

    It has the same methods as `Ledger` for a prompt's way out and back, so dispatch treats both alike.
    """

    def __init__(self, version: int, prompts: Sequence[tuple[Prompt, Payload]]) -> None:
        self.version = version
        self.queue = PromptQueue()
        self.leased: dict[int, PendingPrompt] = {}
        self.groups: list[Group] = []
        for number, (row, payload) in enumerate(prompts):
            self.queue.add(PendingPrompt(number, row, payload, evaluation=True))

    @property
    def done(self) -> bool:
        """Whether every prompt has been answered or given up on."""
        return not self.queue and not self.leased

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
