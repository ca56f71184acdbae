"""The trainer's side of Redis. The term is a fencing token: once a later one claims the run, this one cannot write."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from redis import Redis, WatchError
from redis.client import Pipeline
from rq.suspension import WORKERS_SUSPENDED

from russet.queues.connection import BLOCK_MS, FIELD, INVITE_FIELD, read_streams, wake_trainer
from russet.queues.keys import LISTED_SECONDS, OPERATOR, RUNS, Keys, credential_of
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
from russet.queues.summary import Summary, accounts_by_credential

log = logging.getLogger(__name__)

ALIVE_TTL = 20
"""Seconds after the trainer's last summary at which it counts as dead."""
READ_BATCH = 256
"""The most entries that one read takes from each stream."""
MAX_JOBS = 32
"""The length limit of a job stream. A job that is trimmed unread shows in the heartbeat, and is reissued."""
MAX_RECEIPTS = 1000
RELIST_SECONDS = 60
WORKER_TTL = 86_400
"""Seconds after their last write at which a worker's job and receipt streams expire."""


class Superseded(Exception):
    """A later trainer has claimed the run."""


class RunKeysLost(Exception):
    """Redis does not hold this term's claim, as after it restarts empty. Call `claim`, and send the head again."""


@dataclass
class Incoming:
    """What one read brought from the workers."""

    records: list[tuple[str, bytes, bytes]] = field(default_factory=list)
    """Each record as (worker id, JSON header, arrays), still unparsed."""
    heartbeats: dict[str, Heartbeat] = field(default_factory=dict)
    """The latest heartbeat of each worker, by worker id."""


@dataclass
class Outgoing:
    """What the trainer sends in one transaction. Each job and receipt is paired with its worker's id."""

    jobs: list[tuple[str, Job]] = field(default_factory=list)
    receipts: list[tuple[str, Receipt]] = field(default_factory=list)
    head: Head | None = None
    summary: Summary | None = None


class TrainerChannel:
    """One term's access to its run in Redis: it reads workers' streams and the inbox, and writes all the rest.

    It owns the read cursors, and has no lock. In `RedisIO`, one thread calls `receive` and `delete_received`, another
    `receive_inbox` and `reply`, and `claim` and `send` are called under one lock. A write raises Superseded or
    RunKeysLost if Redis's term is not this one.
    """

    def __init__(self, client: Redis, run: str, term: int) -> None:
        self.client = client
        self._keys = Keys(run)
        self._term = term
        self._cursors: dict[str, bytes] = {}
        self._undeleted: dict[str, list[bytes]] = {}
        self._inbox_cursor = {self._keys.inbox: b"0", self._keys.wake: b"0"}
        self._listing_due = 0.0
        self._unreadable: set[str] = set()
        """The credentials that have sent a heartbeat which could not be read. Each is warned of once."""

    def claim(self) -> None:
        """Record this term as the run's owner, at the start or after Redis lost its keys. Raises Superseded."""
        self._listing_due = 0.0
        with self.client.pipeline() as pipe:
            if self._watch_term(pipe) != self._term:
                pipe.multi()
                pipe.set(self._keys.term, self._term)
                # Requests to an earlier term are not meant for this one. A command that still waits sends its own
                # again, and one that has gone may have told its user that nothing was enqueued.
                pipe.delete(self._keys.stop, self._keys.inbox, self._keys.heartbeats())
                pipe.execute()
                # Read from the start: entry ids come from the server's clock, and a new server's may be behind.
                self._cursors = {}
                self._inbox_cursor = {self._keys.inbox: b"0", self._keys.wake: b"0"}

    def wake(self) -> None:
        """Make `receive` and `receive_inbox` return at once. Any thread may call it."""
        wake_trainer(self.client, self._keys)

    def receive(self, workers: Iterable[str], invites: Iterable[str] = (), block_ms: int = BLOCK_MS) -> Incoming:
        """Wait for new records from `workers`, and for heartbeats from the operator's workers and `invites`.

        The entries stay in Redis until `delete_received`.
        """
        record_streams = {self._keys.records(worker): worker for worker in workers}
        heartbeat_streams = {self._keys.heartbeats(credential): credential for credential in (OPERATOR, *invites)}
        streams = [*record_streams, *heartbeat_streams, self._keys.wake]
        cursors = self._cursors = {key: self._cursors.get(key, b"0") for key in streams}
        incoming = Incoming()
        for key, fields in read_streams(self.client, cursors, READ_BATCH, block_ms):
            if key == self._keys.wake:
                continue
            self._undeleted.setdefault(key, []).append(cursors[key])
            message = fields.get(FIELD, b"")
            if key in record_streams:
                incoming.records.append((record_streams[key], message, fields.get(b"arrays", b"")))
                continue
            try:
                heartbeat = Heartbeat.decode(message[:MAX_WORKER_MESSAGE_BYTES])
            except Unreadable as error:
                if (credential := heartbeat_streams[key]) not in self._unreadable:
                    self._unreadable.add(credential)
                    cure = "Install the trainer's russet on it"
                    log.warning("A worker of %s is ignored, since the trainer %s. %s.", credential, error, cure)
                continue
            # An invite may write only to its own stream, so this stops it from speaking for another's worker.
            if credential_of(heartbeat.worker) == heartbeat_streams[key] and not heartbeat.worker.startswith(
                f"{OPERATOR}."
            ):
                incoming.heartbeats[heartbeat.worker] = heartbeat
        # A full batch means that more records wait. Drop that worker's heartbeat, which would make them look lost.
        for key, worker in record_streams.items():
            if len(self._undeleted.get(key, ())) >= READ_BATCH:
                incoming.heartbeats.pop(worker, None)
        return incoming

    def delete_received(self) -> None:
        """Delete from Redis the entries that `receive` has returned since the last call."""
        if self._undeleted:
            entries, self._undeleted = self._undeleted, {}
            self._write(deleted=entries)

    def send(self, outgoing: Outgoing) -> None:
        """Write the jobs, receipts, head and summary in one transaction. A summary also keeps the run listed."""
        self._write(outgoing)
        if outgoing.summary and time.monotonic() >= self._listing_due:
            self._listing_due = time.monotonic() + RELIST_SECONDS
            # The list of runs is in another cluster slot, so it cannot be part of the transaction.
            pipe = self.client.pipeline(transaction=False)
            now = time.time()
            pipe.zadd(RUNS, {self._keys.run: now})
            pipe.zremrangebyscore(RUNS, 0, now - LISTED_SECONDS)
            pipe.execute()

    def requests(self) -> tuple[str | None, bool]:
        """Return "now" or "drain" if `russet stop` has been run during this term, and whether rq is suspended."""
        found: Any = self.client.mget(self._keys.stop, WORKERS_SUSPENDED)
        request, suspended = found
        return None if request is None else str(request.decode()), suspended is not None

    def receive_inbox(self, block_ms: int = BLOCK_MS) -> list[PromptChunk | InviteChange]:
        """Wait for commands' requests, and delete from the inbox those that it returns."""
        messages: list[PromptChunk | InviteChange] = []
        cursor = self._inbox_cursor
        ids = []
        for key, fields in read_streams(self.client, cursor, block_ms=block_ms):
            if key == self._keys.wake:
                continue
            ids.append(cursor[key])
            with suppress(Unreadable):  # A command of another format cannot read the head either, and reports that.
                messages.append(
                    InviteChange.decode(fields[INVITE_FIELD])
                    if INVITE_FIELD in fields
                    else PromptChunk.decode(fields.get(FIELD, b""))
                )
        if ids:
            self._write(deleted={self._keys.inbox: ids})
        return messages

    def reply(self, request_id: str, reply: Reply) -> None:
        """Send a reply to the command that is waiting on this request id."""
        key = self._keys.reply(request_id)
        pipe = self.client.pipeline()
        pipe.rpush(key, reply.encode())
        pipe.expire(key, 600)
        pipe.execute()

    def _watch_term(self, pipe: Pipeline) -> int | None:
        """WATCH the run's term key, and return its value if it has one. Raises Superseded if it is a later term."""
        pipe.watch(self._keys.term)
        term: Any = pipe.get(self._keys.term)
        if term is not None and int(term) > self._term:
            raise Superseded
        return None if term is None else int(term)

    def _write(self, outgoing: Outgoing | None = None, deleted: dict[str, list[bytes]] | None = None) -> None:
        """Send `outgoing` and delete the stream entries in `deleted`, atomically, if this term still owns the run."""
        keys = self._keys
        with self.client.pipeline() as pipe:
            if self._watch_term(pipe) != self._term:
                raise RunKeysLost
            pipe.multi()
            for key, ids in (deleted or {}).items():
                pipe.xdel(key, *ids)
            if outgoing:
                posts = [(keys.jobs(worker), job.encode(), MAX_JOBS) for worker, job in outgoing.jobs]
                posts += [(keys.receipts(worker), each.encode(), MAX_RECEIPTS) for worker, each in outgoing.receipts]
                for key, message, limit in posts:
                    pipe.xadd(key, {FIELD: message}, maxlen=limit, approximate=False)
                for key in {key for key, _, _ in posts}:
                    pipe.expire(key, WORKER_TTL)
                if outgoing.head:
                    pipe.xadd(keys.head, {FIELD: outgoing.head.encode()}, maxlen=1, approximate=False)
                if outgoing.summary:
                    pipe.set(keys.summary, outgoing.summary.encode())
                    for credential, account in accounts_by_credential(outgoing.summary).items():
                        if credential in outgoing.summary.invites:
                            pipe.set(keys.account(credential), account.encode())
                    pipe.set(keys.alive, self._term, ex=ALIVE_TTL)
            try:
                pipe.execute()
            except WatchError:
                raise RunKeysLost from None  # If a later term took the run instead, the next `claim` finds that out.


def latest_term(client: Redis, run: str) -> int:
    """Return the number of the last term that claimed the run in this Redis, or 0 if none has."""
    term: Any = client.get(Keys(run).term)
    return int(term or 0)
