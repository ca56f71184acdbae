"""Many simulated workers on one real run: do they stay busy, and does memory stay level?

Each has the real worker's link to Redis. In place of a model it waits, then returns made-up samples.
"""

import argparse
import logging
import random
import resource
import statistics
import time
from collections import deque
from pathlib import Path

import numpy as np
import psutil

from benchmarks.rig import show, tiny_run
from russet.consumers.identity import Identity
from russet.consumers.link import Link
from russet.queues.connection import connect
from russet.queues.messages import Task
from russet.queues.records import Record, Sample, pack, prompt_digest
from russet.queues.worker_port import WorkerPort

SAMPLES = [
    Sample(
        np.array([3 + index], np.int32), np.array([-2.5], np.float32), np.array([True]), index % 2, "made up", "length"
    )
    for index in range(8)
]


class Simulated:
    def __init__(self, url: str, run: str, number: int, seconds: float) -> None:
        identity = Identity(f"simulated-{number}", f"simulated {number}", "", Path())
        self.link = Link(WorkerPort(connect(url), run, identity.id), identity, 600)
        self.seconds, self.busy = seconds, 0.0
        self._waiting: deque[Task] = deque()
        self._running: tuple[Task, int, float] | None = None

    def turn(self, now: float, elapsed: float) -> None:
        if not (head := self.link.head) or head.version is None:
            return
        tasks, withdrawn = self.link.exchange({self._running[0].lease: self._running[1]} if self._running else {})
        self._waiting = deque(task for task in [*self._waiting, *tasks] if task.lease not in withdrawn)
        spec = head.spec.digest
        self.link.report(engine="simulated", spec=spec, version=head.version, slots=2 * len(SAMPLES))
        if self._running:
            task, version, due = self._running
            self.busy += elapsed
            if now >= due and task.lease not in withdrawn:
                headers, arrays = pack(SAMPLES)
                versions = {"first_version": version, "last_version": head.version}
                made = Record(
                    lease=task.lease, spec=spec, prompt=prompt_digest(task.tokens), samples=headers, **versions
                )
                self.link.send([(made, arrays)])
            if now >= due or task.lease in withdrawn:
                self._running = None
        if not self._running and self._waiting:
            self._running = (self._waiting.popleft(), head.version, now + self.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=180, help="measured, after a third as long to warm up")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options, rng = parser.parse_args(), random.Random(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tiny_run() as run:
        run.env["OMP_NUM_THREADS"] = "1"
        run.train(
            "--workers", 0, data__path=run.prompts(1000), data__epochs=10_000, train__groups_per_step=options.workers
        )
        url, name = (run.worker_env()[key] for key in ("RQ_REDIS_URL", "RUSSET_RUN"))
        run.wait_for(lambda summary: summary.versions)
        crowd = [Simulated(url, name, number, rng.uniform(4, 6)) for number in range(options.workers)]
        redis, trainer = connect(url), psutil.Process(run.trainer.pid)

        then = time.monotonic()

        def drive(seconds: float) -> tuple[float, float]:
            """Returns the median memory of Redis and of the trainer, in MB."""
            nonlocal then
            end, sizes = time.monotonic() + seconds, []
            while (now := time.monotonic()) < end:
                for worker in crowd:
                    worker.turn(now, now - then)
                then = now
                sizes.append((redis.info("memory")["used_memory"], trainer.memory_info().rss))
                time.sleep(0.2)
            return tuple(round(statistics.median(each) / 1e6, 1) for each in zip(*sizes, strict=True))

        drive(options.seconds / 3)
        before, began = run.summary(), then
        for worker in crowd:
            worker.busy = 0.0
        first, _, last = (drive(options.seconds / 3) for _ in range(3))
        after, seconds = run.summary(), then - began
        logging.disable()  # Each link is about to report that Redis has gone.
    figures = {
        "workers": sum(worker.present for worker in after.workers),
        "mean_busy_share": round(statistics.mean(worker.busy for worker in crowd) / seconds, 3),
        "least_busy_share": round(min(worker.busy for worker in crowd) / seconds, 3),
        "groups_trained": after.work.trained - before.work.trained,
        "dropped_or_withdrawn": sum(after.dropped.values()) + after.work.withdrawn,
        "redis_mb": [first[0], last[0]],
        "redis_ratio": round(last[0] / first[0], 3),
        "trainer_mb": [first[1], last[1]],
        "trainer_ratio": round(last[1] / first[1], 3),
    }
    show(figures, options.json)


if __name__ == "__main__":
    main()
