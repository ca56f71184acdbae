"""The trainer's side of Redis. Every write is refused once a later term has claimed the run."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from redis import Redis, WatchError
from redis.client import Pipeline

from russet.queues.connection import FIELD, INVITE_FIELD, read_streams
from russet.queues.keys import LISTED_FOR, OPERATOR, RUNS, Keys, credential_of
from russet.queues.messages import (
    MAX_WORKER_MESSAGE_BYTES,
    Head,
    Heartbeat,
    InviteChange,
    Job,
    PromptChunk,
    Receipt,
    Reply,
    Unreadable,
)
from russet.queues.summary import Summary, accounts

ALIVE_TTL = 20
READ_AT_ONCE = 256
KEPT_JOBS = 32
"""A job trimmed before its worker reads it is noticed from the heartbeat, and reissued."""
KEPT_RECEIPTS = 1000
WORKER_TTL = 86_400
"""Seconds that a departed worker's streams stay."""


class Superseded(Exception):
    """A later trainer has claimed the run."""


class RunKeysLost(Exception):
    """Redis has lost the run's keys."""


@dataclass
class Incoming:
    records: list[tuple[str, bytes, bytes]] = field(default_factory=list)
    """Worker, header and arrays."""
    heartbeats: dict[str, Heartbeat] = field(default_factory=dict)


@dataclass
class Outgoing:
    jobs: list[tuple[str, Job]] = field(default_factory=list)
    receipts: list[tuple[str, Receipt]] = field(default_factory=list)
    head: Head | None = None
    summary: Summary | None = None


class TrainerChannel:
    def __init__(self, client: Redis, run: str, term: int) -> None:
        self.client = client
        self._keys = Keys(run)
        self._term = term
        self._cursors: dict[str, bytes] = {}
        self._read: dict[str, list[bytes]] = {}
        self._inbox = {self._keys.inbox: b"0"}

    def claim(self) -> None:
        """Take the run for this term, or take it again after Redis was emptied."""
        with self.client.pipeline() as pipe:
            if self._watch_term(pipe) != self._term:
                pipe.multi()
                pipe.set(self._keys.term, self._term)
                # A request to stop an earlier term is not meant for this one.
                pipe.delete(self._keys.stop, self._keys.heartbeats())
                pipe.execute()
                # Entry ids come from the server's clock, and a new server's may be behind.
                self._cursors, self._inbox = {}, {self._keys.inbox: b"0"}

    def receive(self, workers: Iterable[str], invites: Iterable[str] = ()) -> Incoming:
        """Wait briefly for these workers' records, and for the operator's and these invites' heartbeats."""
        senders = {self._keys.records(worker): worker for worker in workers}
        beating = {self._keys.heartbeats(credential): credential for credential in (OPERATOR, *invites)}
        cursors = self._cursors = {key: self._cursors.get(key, b"0") for key in [*senders, *beating]}
        incoming = Incoming()
        for key, fields in read_streams(self.client, cursors, READ_AT_ONCE):
            self._read.setdefault(key, []).append(cursors[key])
            message = fields.get(FIELD, b"")
            if key in senders:
                incoming.records.append((senders[key], message, fields.get(b"arrays", b"")))
                continue
            try:
                heartbeat = Heartbeat.decode(message[:MAX_WORKER_MESSAGE_BYTES])
            except Unreadable:
                continue  # It names nobody to answer. A worker of another format cannot read the head, and says so.
            if credential_of(heartbeat.worker) == beating[key] and not heartbeat.worker.startswith(f"{OPERATOR}."):
                incoming.heartbeats[heartbeat.worker] = heartbeat
        # A heartbeat that is ahead of its worker's records would make them look lost.
        for key, worker in senders.items():
            if len(self._read.get(key, ())) >= READ_AT_ONCE:
                incoming.heartbeats.pop(worker, None)
        return incoming

    def delete_received(self) -> None:
        """Delete what `receive` has returned."""
        if self._read:
            entries, self._read = self._read, {}
            self._write(deleted=entries)

    def send(self, outgoing: Outgoing) -> None:
        self._write(outgoing)
        if outgoing.summary:
            # Apart from the rest, since this key is in another cluster slot.
            pipe, now = self.client.pipeline(transaction=False), time.time()
            pipe.zadd(RUNS, {self._keys.run: now})
            pipe.zremrangebyscore(RUNS, 0, now - LISTED_FOR)
            pipe.execute()

    def stop_request(self) -> str | None:
        request: Any = self.client.get(self._keys.stop)
        return None if request is None else str(request.decode())

    def receive_inbox(self) -> list[PromptChunk | InviteChange]:
        messages: list[PromptChunk | InviteChange] = []
        inbox, ids = self._inbox, []
        for key, fields in read_streams(self.client, inbox):
            ids.append(inbox[key])
            with suppress(Unreadable):  # Its sender cannot read the head either, and says so.
                messages.append(
                    InviteChange.decode(fields[INVITE_FIELD])
                    if INVITE_FIELD in fields
                    else PromptChunk.decode(fields.get(FIELD, b""))
                )
        if ids:
            self._write(deleted={self._keys.inbox: ids})
        return messages

    def reply(self, batch: str, reply: Reply) -> None:
        key = self._keys.reply(batch)
        pipe = self.client.pipeline()
        pipe.rpush(key, reply.encode())
        pipe.expire(key, 600)
        pipe.execute()

    def _watch_term(self, pipe: Pipeline) -> int | None:
        pipe.watch(self._keys.term)
        term: Any = pipe.get(self._keys.term)
        if term is not None and int(term) > self._term:
            raise Superseded
        return None if term is None else int(term)

    def _write(self, outgoing: Outgoing | None = None, deleted: dict[str, list[bytes]] | None = None) -> None:
        keys = self._keys
        with self.client.pipeline() as pipe:
            if self._watch_term(pipe) != self._term:
                raise RunKeysLost
            pipe.multi()
            for key, ids in (deleted or {}).items():
                pipe.xdel(key, *ids)
            if outgoing:
                posts = [(keys.jobs(worker), job.encode(), KEPT_JOBS) for worker, job in outgoing.jobs]
                posts += [(keys.receipts(worker), each.encode(), KEPT_RECEIPTS) for worker, each in outgoing.receipts]
                for key, message, kept in posts:
                    pipe.xadd(key, {FIELD: message}, maxlen=kept, approximate=False)
                for key in {key for key, _, _ in posts}:
                    pipe.expire(key, WORKER_TTL)
                if outgoing.head:
                    pipe.xadd(keys.head, {FIELD: outgoing.head.encode()}, maxlen=1, approximate=False)
                if outgoing.summary:
                    pipe.set(keys.summary, outgoing.summary.encode())
                    for credential, account in accounts(outgoing.summary).items():
                        if credential in outgoing.summary.invites:
                            pipe.set(keys.account(credential), account.encode())
                    pipe.set(keys.alive, self._term, ex=ALIVE_TTL)
            try:
                pipe.execute()
            except WatchError:
                raise RunKeysLost from None  # The claim that follows finds out whether the term moved on instead.


def latest_term(client: Redis, run: str) -> int:
    term: Any = client.get(Keys(run).term)
    return int(term or 0)
