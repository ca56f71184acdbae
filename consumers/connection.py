"""A worker's line to its run. Two threads do all the Redis I/O, so decoding never waits for the network."""

import logging
import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from redis import AuthenticationError

from russet.consumers.identity import Identity
from russet.errors import UserError, brief
from russet.queues.connection import OUTAGE_ERRORS, TIMEOUT
from russet.queues.messages import Head, Heartbeat, Job, Receipt, Task, Unreadable
from russet.queues.records import Record
from russet.queues.verdicts import DROPS, MEANINGS
from russet.queues.worker_channel import WorkerChannel

log = logging.getLogger(__name__)

HEARTBEAT_INTERVAL = 1.0
LONGEST_PAUSE = 2.0
"""Between tries. Short enough to hear that a run has ended before its Redis goes."""
REFUSAL_GRACE = 15.0
"""A Redis that has restarted refuses invites until the trainer has made them again."""
_REFUSED = "Redis refuses this worker's password"


class GaveUp(Exception):
    """The run has been out of reach for longer than the worker's patience."""


class RunConnection:
    def __init__(self, port: WorkerChannel, identity: Identity, patience: float) -> None:
        self._port, self._patience = port, patience
        self._boot = secrets.token_hex(8)
        self._state: dict[str, Any] = {
            "worker": identity.id,
            "boot": self._boot,
            "name": identity.name,
            "host": identity.host,
            "pid": os.getpid(),
        }
        self._lock = threading.Lock()
        self._news, self._due, self._closing = threading.Event(), threading.Event(), threading.Event()
        self._holding: dict[int, int | None] = {}
        self._tasks: list[Task] = []
        self._withdrawn: set[int] = set()
        self._outbox: list[tuple[Record, bytes]] = []
        self._last_job = self._pulse = 0
        self._trouble, self._troubled_since = "", 0.0
        self._error: BaseException | None = None
        self.head: Head | None = None
        self.receipts: Counter[str] = Counter()
        self._reader, self._writer = (
            threading.Thread(target=self._guarded, args=[work], daemon=True) for work in (self._read, self._write)
        )
        self._reader.start()
        self._writer.start()

    def exchange(self, started: dict[int, int]) -> tuple[list[Task], set[int]]:
        """Report progress, and collect the new tasks and the withdrawn leases."""
        self._news.clear()
        with self._lock:
            self._pulse += 1
            self._holding.update({lease: version for lease, version in started.items() if lease in self._holding})
            news, self._tasks, self._withdrawn = (self._tasks, self._withdrawn), [], set()
        return news

    def check(self) -> None:
        if self._error:
            raise self._error

    def wait(self, seconds: float = 0.2) -> None:
        self._news.wait(seconds)

    def wake(self) -> None:
        self._news.set()

    def report(self, **state: Any) -> None:
        """Set fields of the heartbeat, and send one now if that changes it."""
        with self._lock:
            if any(self._state.get(key) != value for key, value in state.items()):
                self._state.update(state)
                self._due.set()

    def send(self, records: list[tuple[Record, bytes]]) -> None:
        if records:
            with self._lock:
                self._outbox += records
                for record, _ in records:
                    self._holding.pop(record.lease, None)
            self._due.set()

    def hand_back(self) -> set[int]:
        """Give up every lease. The next heartbeat returns them, at no cost to their prompts."""
        with self._lock:
            leases, self._holding, self._tasks = set(self._holding), {}, []
        if leases:
            self._due.set()
        return leases

    def close(self) -> None:
        """Send what is finished, and hand the other leases back."""
        self._closing.set()
        self._due.set()
        self._writer.join(TIMEOUT)
        self._reader.join(1)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Unreadable as error:
            self._error = UserError(f"This russet {error}. Install the version that the trainer uses.")
        except Exception as error:
            self._error = error
        self.wake()

    def _read(self) -> None:
        while not self._closing.is_set():
            try:
                messages = self._port.receive()
            except OUTAGE_ERRORS:
                self._closing.wait(LONGEST_PAUSE / 4)  # The writer reports it.
                continue
            for message in messages:
                if isinstance(message, Head):
                    self.head = message
                elif isinstance(message, Job):
                    self._accept(message)
                else:
                    self._note(message)
            if messages:
                self.wake()

    def _accept(self, job: Job) -> None:
        with self._lock:
            if job.boot != self._boot or job.number <= self._last_job:
                return
            self._last_job = job.number
            self._tasks += job.tasks
            self._holding.update({task.lease: None for task in job.tasks})
            reasons = Counter(reason for lease, reason in job.withdrawn.items() if lease in self._holding)
            for lease in job.withdrawn:
                self._holding.pop(lease, None)
                self._withdrawn.add(lease)
        if job.refusal:
            self._error = UserError(
                f"The run has quarantined this worker, because {job.refusal}. "
                "Run `russet doctor`, then ask the run's operator for a new invite."
            )
        for reason, count in reasons.items():
            log.warning("%d of this worker's prompts were withdrawn: %s.", count, reason)

    def _note(self, receipt: Receipt) -> None:
        self.receipts[receipt.verdict] += 1
        if receipt.verdict in DROPS:
            log.warning("Not counted (%s): %s. %s", receipt.verdict, receipt.detail, MEANINGS[receipt.verdict])
        else:
            first = self.receipts[receipt.verdict] == 1
            log.log(
                logging.INFO if first else logging.DEBUG, "Counted (%s). %s", receipt.verdict, MEANINGS[receipt.verdict]
            )

    def _write(self) -> None:
        pause = 0.1
        while True:
            self._due.clear()
            leaving = self._closing.is_set()
            with self._lock:
                records = list(self._outbox)
                heartbeat = Heartbeat(
                    **self._state,
                    term=self.head.term if self.head else 0,
                    holding=self._holding,
                    last_job=self._last_job,
                    pulse=self._pulse,
                    leaving=leaving,
                )
            try:
                alive = self._port.send(records, heartbeat)
            except OUTAGE_ERRORS as error:
                refused = isinstance(error, AuthenticationError)
                self._lost(*([_REFUSED] if refused else ["Redis is out of reach", f" ({brief(error)})"]))
                self._closing.wait(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                with self._lock:
                    del self._outbox[: len(records)]
                pause = 0.1
                self._found() if alive else self._lost("The run has no trainer")
                if not leaving:
                    self._due.wait(HEARTBEAT_INTERVAL)
            if leaving:
                return

    def _found(self) -> None:
        if self._trouble:
            log.info("In touch with the run again.")
        self._trouble = ""

    def _lost(self, trouble: str, detail: str = "") -> None:
        if self._closing.is_set():
            return
        # From the first failure, not the last success: time spent asleep is not time spent trying.
        if trouble != self._trouble:
            self._troubled_since = time.monotonic()
        waited = time.monotonic() - self._troubled_since
        if trouble == _REFUSED and waited > min(REFUSAL_GRACE, self._patience):
            raise UserError(f"{trouble}: its invite was revoked or replaced. Ask the run's operator for a new one.")
        if waited > self._patience:
            raise GaveUp(f"{trouble}{detail}, and has been for {self._patience:.0f} s. Start again once it is back.")
        if trouble != self._trouble:
            longest = REFUSAL_GRACE if trouble == _REFUSED else self._patience
            log.warning("%s%s. Trying for up to %.0f s.", trouble, detail, longest)
        self._trouble = trouble
