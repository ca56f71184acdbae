"""The trainer's side of Redis. Every write is refused once a later term has claimed the run."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from redis import Redis, WatchError
from redis.client import Pipeline

from russet.queues.connection import FIELD, after, read
from russet.queues.keys import LISTED_FOR, RUNS, Keys
from russet.queues.messages import Chunk, ChunkReply, Head, Heartbeat, Job, Receipt, Unreadable
from russet.queues.summary import Summary

ALIVE_TTL = 20
KEPT_JOBS = 32
"""A job trimmed before its worker reads it is noticed from the heartbeat, and reissued."""
KEPT_RECEIPTS = 1000
WORKER_TTL = 86_400
"""Seconds that a departed worker's streams stay."""


class Superseded(Exception):
    """A later trainer has claimed the run."""


class Emptied(Exception):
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


class RunPort:
    def __init__(self, client: Redis, run: str, term: int) -> None:
        self.client = client
        self._keys = Keys(run)
        self._term = term
        self._cursors: dict[str, bytes] = {}
        self._untrimmed: dict[str, bytes] = {}
        self._inbox = {self._keys.inbox: b"0"}

    def claim(self) -> None:
        """Take the run for this term, or take it again after Redis was emptied."""
        with self.client.pipeline() as pipe:
            if self._watch_term(pipe) != self._term:
                pipe.multi()
                pipe.set(self._keys.term, self._term)
                # A request to stop an earlier term is not meant for this one.
                pipe.delete(self._keys.stop, self._keys.heartbeats)
                pipe.execute()
                # Entry ids come from the server's clock, and a new server's may be behind.
                self._cursors, self._inbox = {}, {self._keys.inbox: b"0"}

    def receive(self, workers: Iterable[str]) -> Incoming:
        """Wait briefly for heartbeats, and for records from these workers."""
        senders = {self._keys.records(worker): worker for worker in workers}
        cursors = self._cursors = {key: self._cursors.get(key, b"0") for key in [*senders, self._keys.heartbeats]}
        incoming = Incoming()
        for key, fields in read(self.client, cursors):
            self._untrimmed[key] = cursors[key]
            if key in senders:
                incoming.records.append((senders[key], fields.get(FIELD, b""), fields.get(b"arrays", b"")))
                continue
            try:
                heartbeat = Heartbeat.decode(fields.get(FIELD, b""))
            except Unreadable:
                continue  # It names nobody to answer. A worker of another format cannot read the head, and says so.
            incoming.heartbeats[heartbeat.worker] = heartbeat
        return incoming

    def trim(self) -> None:
        """Delete what `receive` has returned."""
        if self._untrimmed:
            untrimmed, self._untrimmed = self._untrimmed, {}
            self._write(trimmed=untrimmed)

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

    def receive_chunks(self) -> list[Chunk]:
        chunks = []
        inbox = self._inbox
        entries = list(read(self.client, inbox))
        for _, fields in entries:
            try:
                chunks.append(Chunk.decode(fields.get(FIELD, b"")))
            except Unreadable:
                continue  # Its sender cannot read the head either, and says so.
        if entries:
            self._write(trimmed=inbox)
        return chunks

    def reply(self, batch: str, reply: ChunkReply) -> None:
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

    def _write(self, outgoing: Outgoing | None = None, trimmed: dict[str, bytes] | None = None) -> None:
        keys = self._keys
        with self.client.pipeline() as pipe:
            if self._watch_term(pipe) != self._term:
                raise Emptied
            pipe.multi()
            for key, cursor in (trimmed or {}).items():
                pipe.xtrim(key, minid=after(cursor), approximate=False)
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
                    pipe.set(keys.alive, self._term, ex=ALIVE_TTL)
            try:
                pipe.execute()
            except WatchError:
                raise Emptied from None  # The claim that follows finds out whether the term moved on instead.


def latest_term(client: Redis, run: str) -> int:
    term: Any = client.get(Keys(run).term)
    return int(term or 0)
