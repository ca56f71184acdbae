"""The trainer's I/O threads, between the coordinator on one side and Redis and the backlog on the other."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from redis import OutOfMemoryError

from russet.environments.protocol import Prompt
from russet.errors import UserError, brief
from russet.producers.coordinator import Coordinator
from russet.producers.invitations import Invitations
from russet.producers.prompts.backlog import Backlog
from russet.producers.prompts.enqueue import Inbox
from russet.producers.prompts.fetcher import PromptFetcher
from russet.queues import rq_view
from russet.queues.batches import Ending
from russet.queues.connection import LONG_BLOCK_MS, OUTAGE_ERRORS, REDIS_FULL
from russet.queues.messages import Head, InviteChange, Payload, PromptChunk, Reply
from russet.queues.summary import Summary
from russet.queues.trainer_channel import ALIVE_TTL, Outgoing, RunKeysLost, Superseded, TrainerChannel
from russet.weights.ownership import TAKEN_OVER

log = logging.getLogger(__name__)

SUMMARY_INTERVAL = 0.5
IDLE_SUMMARY_INTERVAL = ALIVE_TTL / 2
"""Seconds after which Redis is sent a summary in which only time has passed. That also shows the trainer alive."""
_MOVES_WITH_TIME: Any = {
    "updated_at": True,
    "work": {"seconds"},
    "recent": {"seconds", "trainer_waiting", "workers_idle", "trainer_holding"},
    "workers": {"__all__": {"seen_at", "memory"}},
}
HEARTBEATS_PER_DELETION = 300
HEAD_RENEWAL = 3600.0
"""Seconds after which an unchanged head is sent again, well inside the life of the URLs that it carries."""
PAUSE = 0.25


class HeadSource(Protocol):
    """Where the head that workers read comes from."""

    @property
    def revision(self) -> int:
        """A number that changes whenever the head should be sent again."""

    def build(self, pinned: int | None) -> Head:
        """Return the present head, with newly signed URLs. It shows no version newer than `pinned`."""


class RedisIO:
    """Does the trainer's network I/O on four threads, and outlasts Redis's outages and restarts.

    One thread receives records and heartbeats. One sends jobs, receipts, the head and the summary. One fetches prompts
    from the backlog, and one serves the inbox of `russet enqueue`, `invite` and `revoke`. They reach the dispatch state
    only through the coordinator's methods.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        channel: TrainerChannel,
        backlog: Backlog,
        invitations: Invitations,
        head: HeadSource,
        prepare: Callable[[Prompt], Payload],
        save_summary: Callable[[Summary], None],
        request_anchor: Callable[[], None],
    ) -> None:
        self._coordinator = coordinator
        self._channel = channel
        self._backlog = backlog
        self._inbox = Inbox(backlog, [name for name, task in coordinator.summary().tasks.items() if task.weight])
        self._invitations = invitations
        self._head = head
        self._registry = rq_view.Registry(channel.client)
        self._fetcher = PromptFetcher(backlog, prepare)
        self._save_summary = save_summary
        self._request_anchor = request_anchor
        self.superseded = False
        """A later trainer has claimed the run, so this one must write nothing more."""
        self._claimed = False
        self._redis_down = False
        self._backlog_down = False
        self._head_sent = -1
        self._pin_sent: int | None = None
        self._head_due = 0.0
        self._summary_due = 0.0
        self._idle_summary_due = 0.0
        self._news_sent = ""
        """The last summary that Redis took, as JSON, less the fields that move with time."""
        self._undeleted_heartbeats = 0
        self._sending = threading.RLock()
        self._closing = threading.Event()
        self._closing_inbox = threading.Event()
        self._inbox_thread = self._thread_for(self._serve_inbox, self._closing_inbox)
        self._threads = [
            self._inbox_thread,
            *(self._thread_for(turn, self._closing) for turn in (self._receive, self._send_and_wait, self._fetch)),
        ]

    def start(self) -> None:
        """Announce the run in Redis, and start the threads."""
        self._coordinator.set_invites(self._invitations.hashes)
        self.flush()
        for thread in self._threads:
            thread.start()

    def flush(self) -> None:
        """Save the summary, and send it and the head now if Redis will take them."""
        with self._sending:
            self._head_due = self._summary_due = self._idle_summary_due = 0.0
            self._attempt(self._send)

    def close_inbox(self) -> None:
        """Stop taking new prompts and invites, once the request in hand is answered."""
        self._closing_inbox.set()
        if self._inbox_thread.is_alive():
            self._wake()
            self._inbox_thread.join(30)

    def close(self) -> None:
        """Stop all the threads."""
        self._closing_inbox.set()
        self._closing.set()
        if any(thread.is_alive() for thread in self._threads):
            self._wake()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(2)

    def _wake(self) -> None:
        """End the threads' blocking reads. In an outage they end by themselves."""
        if not self._redis_down:
            with suppress(*OUTAGE_ERRORS):
                self._channel.wake()

    def _thread_for(self, turn: Callable[[], None], closing: threading.Event) -> threading.Thread:
        """Return a thread, not yet started, that repeats `turn` until `closing`. An unexpected error fails the run."""

        def repeat() -> None:
            try:
                while not closing.is_set() and not self.superseded:
                    if not self._attempt(turn):
                        closing.wait(PAUSE)
            except Exception as error:
                log.debug("The dispatcher failed", exc_info=True)
                reason = str(error) if isinstance(error, UserError) else f"the dispatcher failed: {brief(error)}"
                self._coordinator.end(Ending.failure(reason))

        return threading.Thread(target=repeat, daemon=True)

    def _attempt(self, turn: Callable[[], None]) -> bool:
        """Call `turn`, and return whether it got through. After an outage, the next send claims the run again."""
        try:
            turn()
            return True
        except Superseded:
            self.superseded = True
            self._coordinator.end(Ending.failure(TAKEN_OVER))
            return False
        except RunKeysLost:
            pass
        except OUTAGE_ERRORS as error:
            fault = REDIS_FULL if isinstance(error, OutOfMemoryError) else f"Redis is out of reach ({brief(error)})"
            if not self._redis_down and not self._closing.is_set():
                log.warning("%s. Nothing is lost; trying again.", fault)
            self._redis_down = True
            self._coordinator.set_redis_fault(fault)
        self._claimed = False
        self._coordinator.on_outage()
        return False

    def _receive(self) -> None:
        """Wait for records and heartbeats, hand them to the coordinator, and delete them from Redis."""
        incoming = self._channel.receive(self._coordinator.present_workers(), self._invitations.hashes, LONG_BLOCK_MS)
        self._coordinator.receive(incoming.records, incoming.heartbeats.values())
        if any(beat.needs_anchor and not beat.leaving for beat in incoming.heartbeats.values()):
            self._request_anchor()
        # A deletion takes five commands, so idle workers' heartbeats are deleted many at a time.
        self._undeleted_heartbeats += len(incoming.heartbeats)
        if incoming.records or not incoming.heartbeats or self._undeleted_heartbeats >= HEARTBEATS_PER_DELETION:
            self._undeleted_heartbeats = 0
            self._channel.delete_received()
        if incoming.heartbeats and not incoming.records:
            self._coordinator.pause_while_idle()

    def _send_and_wait(self) -> None:
        """Send what is due, then sleep until something changes."""
        with self._sending:
            self._send()
        self._coordinator.wait_for_change(PAUSE, unless=lambda: self._head.revision != self._head_sent)

    def _send(self) -> None:
        """Send the new jobs and receipts in one transaction, with the head and the summary if they are due."""
        now = time.monotonic()
        outgoing = Outgoing()
        news = self._news_sent
        if now >= self._summary_due or not self._claimed:
            self._summary_due = now + SUMMARY_INTERVAL
            summary = self._coordinator.summary()
            # On disk first, so that no counter that anybody has seen is lost with this process.
            self._save_summary(summary)
            news = summary.model_dump_json(exclude=_MOVES_WITH_TIME)
            if news != self._news_sent or now >= self._idle_summary_due or not self._claimed:
                outgoing.summary = summary
        if not self._claimed:
            self._channel.claim()
            self._invitations.restore(self._channel.client)
            self._registry.forget()
            self._claimed = True
            self._head_due = 0.0
        revision = self._head.revision
        pinned = self._coordinator.pinned_version()
        if now >= self._head_due or (revision, pinned) != (self._head_sent, self._pin_sent):
            self._head_due = now + HEAD_RENEWAL
            self._head_sent = revision
            self._pin_sent = pinned
            outgoing.head = self._head.build(pinned)
        outgoing.jobs, outgoing.receipts = self._coordinator.plan()
        if outgoing.jobs or outgoing.receipts or outgoing.head or outgoing.summary:
            self._channel.send(outgoing)
        self._coordinator.confirm_receipts(len(outgoing.receipts))
        if outgoing.summary:
            self._news_sent = news
            self._idle_summary_due = now + IDLE_SUMMARY_INTERVAL
            self._registry.update(outgoing.summary, now)
            self._apply_stop_request()
            if self._redis_down:
                log.info("Redis is back.")
                self._redis_down = False
                self._coordinator.set_redis_fault(None)

    def _apply_stop_request(self) -> None:
        """Pass on what `russet stop` and `rq suspend` have asked for."""
        request, suspended = self._channel.requests()
        self._coordinator.request_stop(request)
        self._coordinator.set_suspended(suspended)

    def _fetch(self) -> None:
        """Read the next prompts from the backlog, have the workload prepare them, and queue them."""
        if not (numbers := self._coordinator.prompts_to_read(PAUSE)):
            return
        prompts, outage = self._fetcher.fetch(numbers)
        if outage and not self._backlog_down:
            log.warning("%s Trying again.", outage)
        self._backlog_down = outage is not None
        self._coordinator.set_backlog_fault(outage and outage.rstrip("."))
        self._coordinator.add_prompts(prompts)
        if self._backlog_down:
            self._closing.wait(2)

    def _serve_inbox(self) -> None:
        """Wait for commands' requests, and answer each. `russet stop` ends the wait too."""
        for request in self._channel.receive_inbox(LONG_BLOCK_MS):
            if isinstance(request, InviteChange):
                self._channel.reply(request.id, self._change_invite(request))
            else:
                self._channel.reply(request.batch, self._store_chunk(request))
        self._apply_stop_request()

    def _store_chunk(self, chunk: PromptChunk) -> Reply:
        """Store enqueued prompts in the backlog. A batch's last chunk makes them all count."""
        reply = self._inbox.store(chunk)
        if chunk.sizes:
            self._coordinator.set_enqueued(len(self._backlog))
            self.flush()  # So that `russet status` shows them as soon as `russet enqueue` returns.
        return reply

    def _change_invite(self, change: InviteChange) -> Reply:
        """Make, replace or revoke an invite, in Redis, on disk and in the dispatch state."""
        with self._sending:  # Or a rebuild of Redis could grant again what is being revoked.
            repeated = self._invitations.hashes.get(change.name) == change.hashed
            try:
                self._invitations.apply(change, self._channel.client)
            except UserError as error:
                return Reply(error=str(error))
            self._coordinator.set_invites(self._invitations.hashes, revoked=None if repeated else change.name)
            self.flush()
            self._wake()  # So that the new invite's heartbeats are read.
        return Reply()
