"""A worker with a real connection to Redis. In place of running a model it waits, then returns made-up samples."""

import threading
import time
from collections import deque
from pathlib import Path

import numpy as np

from russet.consumers.connection import RunConnection
from russet.consumers.identity import Identity
from russet.queues.connection import connect
from russet.queues.messages import Task
from russet.queues.text import Sample, TextRecord, pack_samples, prompt_digest
from russet.queues.worker_channel import WorkerChannel

GROUP_SIZE = 8


def made_up_group(flat: bool) -> tuple[list, bytes]:
    """Return the headers and arrays of a group of one-token samples, whose rewards are all 0 if `flat`."""
    logprobs = np.array([-2.5], np.float32)
    mask = np.array([True])
    rewards = [0 if flat else row % 2 for row in range(GROUP_SIZE)]
    return pack_samples(
        [
            Sample(np.array([3 + row], np.int32), logprobs, mask, reward, "", "length")
            for row, reward in enumerate(rewards)
        ]
    )


class Simulated:
    """A worker on a thread of its own that takes `seconds` for each group, and prefetches `prefetch` more."""

    def __init__(self, url: str, run: str, name: str, seconds: float, prefetch: int = 1, flat: bool = False) -> None:
        identity = Identity(name, name, "", Path())
        self.connection = RunConnection(WorkerChannel(connect(url), run, identity.id), identity, 600)
        self.seconds = seconds
        self.spans: list[tuple[float, float]] = []
        """When each group that it returned began and ended. Withdrawn work does not count."""
        self._slots = (1 + prefetch) * GROUP_SIZE
        self._headers, self._arrays = made_up_group(flat)
        self._digest = ""
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def busy(self, start: float, end: float) -> float:
        """Return the share of the time from `start` to `end` that it spent on groups that it returned."""
        return sum(max(0.0, min(end, last) - max(start, first)) for first, last in self.spans) / (end - start)

    def leave(self, wait: bool = True) -> None:
        """Hand back its leases and stop. With `wait`, returns only once it has."""
        self._leaving.set()
        self.connection.wake()
        if wait:
            self._thread.join()

    def _work(self) -> None:
        """Take one task at a time, and answer it when its time is up, until told to leave."""
        connection = self.connection
        waiting: deque[Task] = deque()
        task = None
        version = 0
        began = 0.0
        while not self._leaving.is_set():
            tasks, withdrawn = connection.exchange(*self._report_on(task, version, began))
            waiting += tasks
            if withdrawn:
                waiting = deque(each for each in waiting if each.lease not in withdrawn)
            head = connection.head
            if head and head.version is not None:
                self._digest = self._digest or head.spec.digest
                connection.report(engine="simulated", spec=self._digest, version=head.version, slots=self._slots)
            if task and task.lease in withdrawn:
                task = None
            if task and time.monotonic() >= began + self.seconds:
                self._answer(task, version, head.version)
                self.spans.append((began, began + self.seconds))
                task = None
            if task:
                connection.wait(min(1.0, began + self.seconds - time.monotonic()))
            elif waiting:
                task = waiting.popleft()
                version = head.version
                began = time.monotonic()
            else:
                connection.wait(1.0)
        connection.close()

    def _report_on(self, task: Task | None, version: int, began: float) -> tuple[dict[int, int], dict[int, int]]:
        """Return the version and the progress of the task in hand, if there is one, each by lease."""
        if task is None:
            return {}, {}
        share = min(1.0, (time.monotonic() - began) / self.seconds) if self.seconds else 1.0
        return {task.lease: version}, {task.lease: int(GROUP_SIZE * share)}

    def _answer(self, task: Task, first_version: int, last_version: int) -> None:
        """Send the made-up group as this task's record."""
        record = TextRecord(
            lease=task.lease,
            spec=self._digest,
            prompt=prompt_digest(task.tokens),
            samples=self._headers,
            first_version=first_version,
            last_version=last_version,
        )
        self.connection.send([(record, self._arrays)])
