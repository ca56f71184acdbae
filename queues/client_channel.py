"""What the commands that talk to a run ask of Redis."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from redis import Redis, ResponseError

from russet.errors import UserError, brief
from russet.queues.connection import FIELD, INVITE_FIELD, OUTAGE_ERRORS
from russet.queues.keys import LISTED_FOR, RUNS, Keys
from russet.queues.messages import Head, InviteChange, Message, PromptChunk, Reply, Unreadable
from russet.queues.summary import Account, Summary

Kind = TypeVar("Kind", bound=Message)
RESEND_AFTER = 5
PATIENCE = 120.0
"""Seconds that one chunk may wait for the trainer."""


@dataclass(frozen=True)
class Snapshot:
    """What one scrape sees."""

    summaries: list[Summary]
    reachable: bool | None = True
    """None when there is no Redis to reach."""
    memory_used: int | None = None
    memory_limit: int | None = None


def snapshot(client: Redis, known: Callable[[], list[Summary]] | None = None, run: str | None = None) -> Snapshot:
    """Redis's memory, with the `known` summaries or else those in Redis: one run's, or all of the last day's."""
    summaries, info = known() if known else [], {}
    try:
        with suppress(ResponseError):  # Some hosts withhold INFO.
            info = dict(client.info("memory"))
        if not known:
            listed: Any = client.zrangebyscore(RUNS, time.time() - LISTED_FOR, "inf")
            for name in [run] if run else [each.decode() for each in listed]:
                with suppress(UserError):  # Deleted since, or of a later format.
                    summaries.append(ClientChannel(client, name).summary())
    except OUTAGE_ERRORS:
        return Snapshot(summaries, reachable=False)
    return Snapshot(summaries, True, info.get("used_memory"), info.get("maxmemory") or info.get("total_system_memory"))


class ClientChannel:
    def __init__(self, client: Redis, run: str) -> None:
        self.client = client
        self._keys = Keys(run)
        self.run = run

    def head(self) -> Head:
        entries: Any = self.client.xrevrange(self._keys.head, count=1)
        return self._decode(Head, entries[0][1][FIELD] if entries else None)

    def summary(self) -> Summary:
        found: Any = self.client.mget(self._keys.summary, self._keys.alive)
        data, alive = found
        summary = self._decode(Summary, data)
        return summary if alive else summary.without_trainer()

    def request_stop(self, drain: bool) -> None:
        # A request to drain does not undo a request to stop now.
        self.client.set(self._keys.stop, "drain" if drain else "now", nx=drain)

    def account(self, credential: str) -> Account:
        data: Any = self.client.get(self._keys.account(credential))
        return self._decode(Account, data) if data else Account()

    def send_prompts(self, chunk: PromptChunk) -> None:
        """Return once the trainer has stored the chunk. Sending one twice is harmless."""
        if cause := self._ask({FIELD: chunk.encode()}, chunk.batch, chunk.index):
            outcome = (
                "The prompts may have been stored: check `russet status`" if chunk.sizes else "Nothing was enqueued"
            )
            raise UserError(f"Enqueueing stopped because {cause}. {outcome}, and try again once the run is live.")

    def change_invite(self, order: InviteChange) -> None:
        if cause := self._ask({INVITE_FIELD: order.encode()}, order.id, 0):
            raise UserError(f"The invites may be unchanged, because {cause}. Try again once the run is live.")

    def _ask(self, entry: dict[Any, Any], sender: str, index: int) -> str | None:
        """Send until the trainer answers, and raise its refusal. Returns why there was no answer, if there was none."""
        deadline = time.monotonic() + PATIENCE
        cause = "the trainer did not answer"
        while time.monotonic() < deadline:
            try:
                self.client.xadd(self._keys.inbox, entry, maxlen=64)
                while answer := self._pop(self._keys.reply(sender)):
                    if answer.index == index:
                        if answer.error:
                            raise UserError(answer.error)
                        return None
                if self.client.exists(self._keys.head) and self.head().state != "running":
                    return "the run ended"
            except OUTAGE_ERRORS as error:
                cause = f"Redis is out of reach ({brief(error)})"
                time.sleep(1)
        return cause

    def _pop(self, key: str) -> Reply | None:
        popped: Any = self.client.blpop([key], timeout=RESEND_AFTER)
        return Reply.decode(popped[1]) if popped else None

    def _decode(self, kind: type[Kind], data: bytes | None) -> Kind:
        if data is None:
            raise UserError(f"This Redis has no run {self.run}. `russet status --dir DIR` shows a run's id.")
        try:
            return kind.decode(data)
        except Unreadable as error:
            raise UserError(f"This russet {error}. Install the version that the trainer uses.") from error
