"""The threads that carry the dispatcher's decisions to Redis and the store, and bring their news back."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from russet.environments.protocol import BadPrompt, Prompt, Unavailable
from russet.errors import UserError, brief
from russet.producers.coordinator import Coordinator
from russet.producers.dispatch.planner import Planner
from russet.producers.invitations import Invitations
from russet.producers.prompts.backlog import Backlog
from russet.producers.prompts.enqueue import Inbox
from russet.queues import rq_view
from russet.queues.batches import Ending
from russet.queues.connection import OUTAGE_ERRORS
from russet.queues.keys import OPERATOR, credential_of
from russet.queues.messages import Head, InviteChange, Reply
from russet.queues.summary import Summary
from russet.queues.trainer_channel import Outgoing, RunKeysLost, Superseded, TrainerChannel
from russet.weights.stores import StoreError

log = logging.getLogger(__name__)

SUMMARY_INTERVAL = 0.5
HEAD_RENEWAL = 3600.0
"""Well inside the life of the URLs that the head carries."""
PAUSE = 0.25
CLOCK_JUMP = 5.0
"""A gap this long between turns means that this process was not running."""


class RedisIO:
    def __init__(
        self,
        desk: Coordinator,
        port: TrainerChannel,
        backlog: Backlog,
        invitations: Invitations,
        tokenise: Callable[[Prompt], list[int]],
        head: Callable[[], Head],
        save: Callable[[Summary], None],
    ) -> None:
        self._desk, self._port, self._backlog = desk, port, backlog
        self._tokenise, self._head, self._save = tokenise, head, save
        self._dispatcher, self._planner = desk.dispatcher, Planner(desk.dispatcher)
        self._invitations = invitations
        desk.dispatcher.trust.invited = set(invitations.hashes)
        self.on_broken_route: Callable[[], None] = lambda: None
        self._inbox, self.superseded = Inbox(backlog), False
        self._closing, self._closing_inbox = threading.Event(), threading.Event()
        self._claimed, self._head_due, self._summary_due = False, 0.0, 0.0
        self._turned = time.monotonic()
        self._sending = threading.RLock()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        self.flush()
        loops = (
            (self._read_inbox, self._closing_inbox),
            *((turn, self._closing) for turn in (self._listen, self._speak, self._feed)),
        )
        self._threads = [threading.Thread(target=self._repeat, args=loop, daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    def move_head(self, version: int) -> None:
        with self._desk.changed:
            self._dispatcher.window.move_head(version)
            self._dispatcher.fleet.note_version(version, time.monotonic())
            self._head_due = 0.0
            self._desk.touch()

    def flush(self) -> None:
        """Save the summary, and send it and the head now if Redis will take them."""
        with self._sending:
            self._head_due = self._summary_due = 0.0
            self._attempt(self._send)

    def close_inbox(self) -> None:
        self._closing_inbox.set()
        for thread in self._threads[:1]:
            thread.join(30)

    def close(self) -> None:
        self._closing_inbox.set()
        self._closing.set()
        for thread in self._threads:
            thread.join(2)

    def _repeat(self, turn: Callable[[], None], closing: threading.Event) -> None:
        try:
            while not closing.is_set() and not self.superseded:
                if not self._attempt(turn):
                    closing.wait(PAUSE)
        except Exception as error:
            log.debug("The dispatcher failed", exc_info=True)
            reason = str(error) if isinstance(error, UserError) else f"the dispatcher failed: {brief(error)}"
            self._desk.end(Ending("failed", reason.rstrip("."), evaluate=False))

    def _attempt(self, turn: Callable[[], None]) -> bool:
        try:
            turn()
        except Superseded:
            self.superseded = True
            self._desk.end(Ending("failed", "a later trainer has taken over this run", evaluate=False))
        except RunKeysLost:
            self._interrupted()
        except OUTAGE_ERRORS as error:
            if not self._desk.obstacle and not self._closing.is_set():
                log.warning("Redis is out of reach (%s). Nothing is lost; trying again.", brief(error))
            self._desk.obstacle = f"Redis is out of reach ({brief(error)})"
            self._interrupted()
        else:
            return True
        return False

    def _interrupted(self) -> None:
        with self._desk.changed:
            self._claimed = False
            self._dispatcher.on_outage(time.monotonic())

    def _listen(self) -> None:
        with self._desk.changed:
            workers = [member.id for member in self._dispatcher.fleet.present()]
        incoming = self._port.receive(workers, self._invitations.hashes)
        with self._desk.changed:
            now = time.monotonic()
            for worker, header, arrays in incoming.records:
                self._dispatcher.on_record(worker, header, arrays, now)
            for heartbeat in incoming.heartbeats.values():
                if credential_of(heartbeat.worker) in (OPERATOR, *self._dispatcher.trust.invited):
                    self._dispatcher.on_heartbeat(heartbeat, now)
            self._desk.touch()
        if any(beat.needs_anchor and not beat.leaving for beat in incoming.heartbeats.values()):
            self.on_broken_route()
        self._port.trim()

    def _speak(self) -> None:
        with self._sending:
            seen = self._desk.changes
            self._send()
        with self._desk.changed:
            if seen == self._desk.changes:
                self._desk.changed.wait(PAUSE)

    def _send(self) -> None:
        desk, fleet, now = self._desk, self._dispatcher.fleet, time.monotonic()
        outgoing = Outgoing()
        if now >= self._summary_due or not self._claimed:
            # On disk first, so that no counter that anybody has seen is lost with this process.
            self._summary_due, outgoing.summary = now + SUMMARY_INTERVAL, desk.summary()
            self._save(outgoing.summary)
        if not self._claimed:
            self._port.claim()
            self._invitations.restore(self._port.client)
            self._claimed, self._head_due = True, 0.0
        if now >= self._head_due:
            self._head_due = now + HEAD_RENEWAL
            outgoing.head = self._head()
        with desk.changed:
            now = time.monotonic()
            if now - self._turned > CLOCK_JUMP:
                self._dispatcher.on_outage(now)
            self._turned = now
            self._dispatcher.tick(now)
            outgoing.jobs, outgoing.receipts = self._planner.plan(now, desk.starved), list(fleet.receipts)
            with suppress(OSError):  # They are kept, and a checkpoint does not go ahead without them.
                desk.write_failures()
        if outgoing.jobs or outgoing.receipts or outgoing.head or outgoing.summary:
            self._port.send(outgoing)
        with desk.changed:
            del fleet.receipts[: len(outgoing.receipts)]
        if outgoing.summary:
            rq_view.mirror(self._port.client, outgoing.summary)
            self._obey(self._port.stop_request())
            if desk.obstacle:
                log.info("Redis is back.")
                desk.obstacle = None

    def _obey(self, request: str | None) -> None:
        if request == "drain":
            self._desk.draining = True
        elif request:
            self._desk.end(Ending("stopped", "`russet stop` asked it to"))

    def _feed(self) -> None:
        """Keep enough tokenised prompts in line to refill the whole window."""
        ledger, window = self._dispatcher.ledger, self._dispatcher.window
        with self._desk.changed:
            ahead = max(64, 2 * (window.max_staleness + 1) * window.groups_per_step)
            if not (numbers := ledger.unread(min(64, max(0, ahead - ledger.line.fresh)))):
                self._desk.changed.wait(PAUSE)
                return
        read: list[tuple[int, Prompt, list[int], str | None]] = []
        try:
            for number in numbers:
                prompt = self._backlog.prompt(number)
                try:
                    read.append((number, prompt, self._tokenise(prompt), None))
                except BadPrompt as error:
                    read.append((number, prompt, [], str(error)))
        except (StoreError, Unavailable) as error:
            if not self._desk.unread_cause:
                log.warning("%s Trying again.", error)
            self._desk.unread_cause = str(error).rstrip(".")
            self._closing.wait(2)
        else:
            self._desk.unread_cause = None
        with self._desk.changed:
            for each in read:
                ledger.read(*each)
            self._desk.touch()

    def _read_inbox(self) -> None:
        for chunk in self._port.receive_inbox():
            if isinstance(chunk, InviteChange):
                self._port.reply(chunk.id, self._carry_out(chunk))
                continue
            reply = self._inbox.store(chunk)
            if chunk.sizes:
                with self._desk.changed:
                    self._dispatcher.ledger.enqueued = len(self._backlog)
                    self._desk.touch()
                self.flush()  # So that `russet status` shows them as soon as `russet enqueue` returns.
            self._port.reply(chunk.batch, reply)

    def _carry_out(self, order: InviteChange) -> Reply:
        with self._sending:  # Or a rebuild of Redis could grant again what is being revoked.
            before = self._invitations.hashes.get(order.name)
            try:
                self._invitations.obey(order, self._port.client)
            except UserError as error:
                return Reply(error=str(error))
            with self._desk.changed:
                self._dispatcher.trust.invited = set(self._invitations.hashes)
                if before != order.hashed:
                    self._dispatcher.dismiss(order.name, "its invite was revoked")
                    self._dispatcher.trust.forget(order.name)
                    for member in self._dispatcher.fleet.present():
                        member.present = credential_of(member.id) != order.name
            self.flush()
        return Reply()
