"""A worker with the real link to Redis. In place of running a model it waits, then returns made-up samples."""

import threading
import time
from collections import deque
from pathlib import Path

import numpy as np

from russet.consumers.connection import RunConnection
from russet.consumers.identity import Identity
from russet.queues.connection import connect
from russet.queues.text import Sample, TextRecord, pack_samples, prompt_digest
from russet.queues.worker_channel import WorkerChannel

GROUP_SIZE = 8


def made_up(flat: bool) -> tuple[list, bytes]:
    logprobs, mask = np.array([-2.5], np.float32), np.array([True])
    rewards = enumerate([0, not flat] * (GROUP_SIZE // 2))
    return pack_samples(
        [Sample(np.array([3 + row], np.int32), logprobs, mask, reward, "", "length") for row, reward in rewards]
    )


class Simulated:
    """Decodes one group at a time, with `line` more waiting."""

    def __init__(self, url: str, run: str, name: str, seconds: float, line: int = 1, flat: bool = False) -> None:
        identity = Identity(name, name, "", Path())
        self.link = RunConnection(WorkerChannel(connect(url), run, identity.id), identity, 600)
        self.seconds, self._slots, (self._headers, self._arrays) = seconds, (1 + line) * GROUP_SIZE, made_up(flat)
        self.spans: list[tuple[float, float]] = []
        """When each group that it returned began and ended. Withdrawn work does not count."""
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def busy(self, start: float, end: float) -> float:
        return sum(max(0.0, min(end, last) - max(start, first)) for first, last in self.spans) / (end - start)

    def leave(self, wait: bool = True) -> None:
        self._leaving.set()
        self.link.wake()
        if wait:
            self._thread.join()

    def _work(self) -> None:
        link, waiting, task, version, began, spec = self.link, deque(), None, 0, 0.0, None
        while not self._leaving.is_set():
            tasks, withdrawn = link.exchange({task.lease: version} if task else {})
            waiting += tasks
            waiting = deque(each for each in waiting if each.lease not in withdrawn) if withdrawn else waiting
            if (head := link.head) and head.version is not None:
                spec = spec or head.spec.digest
                link.report(engine="simulated", spec=spec, version=head.version, slots=self._slots)
            if task and task.lease in withdrawn:
                task = None
            if task and time.monotonic() >= began + self.seconds:
                versions = {"first_version": version, "last_version": head.version}
                made = TextRecord(
                    lease=task.lease, spec=spec, prompt=prompt_digest(task.tokens), samples=self._headers, **versions
                )
                link.send([(made, self._arrays)])
                self.spans.append((began, began + self.seconds))
                task = None
            if not task and waiting:
                task, version, began = waiting.popleft(), head.version, time.monotonic()
            else:
                link.wait(min(1.0, began + self.seconds - time.monotonic()) if task else 1.0)
        link.close()
