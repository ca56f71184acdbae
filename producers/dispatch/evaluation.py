"""One pass over the held-out prompts, at one version. It is outside the prompt counts."""

from collections.abc import Sequence

from russet.environments.protocol import Prompt
from russet.producers.dispatch.prompt_queue import PendingPrompt, PromptQueue
from russet.queues.records import Group


class Evaluation:
    def __init__(self, version: int, prompts: Sequence[tuple[Prompt, list[int]]]) -> None:
        self.version, self.asked = version, len(prompts)
        self.line = PromptQueue()
        self.leased: dict[int, PendingPrompt] = {}
        self.groups: list[Group] = []
        for number, (prompt, tokens) in enumerate(prompts):
            self.line.add(PendingPrompt(number, prompt, tokens, evaluation=True))

    @property
    def done(self) -> bool:
        return not self.line and not self.leased

    def lease(self, ticket: PendingPrompt) -> None:
        self.leased[ticket.id] = ticket

    def accept(self, ticket: PendingPrompt, group: Group) -> None:
        del self.leased[ticket.id]
        self.groups.append(group)

    def give_back(self, ticket: PendingPrompt, failure: str | None = None) -> None:
        del self.leased[ticket.id]
        if not failure:
            self.line.add(ticket, again=True)
