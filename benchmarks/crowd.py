"""Many simulated workers on one real run: do they stay busy, and does memory stay level?"""

import argparse
import logging
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks.rig import show, tiny_run
from benchmarks.simulated import Simulated
from russet.queues.connection import connect

PER_PROCESS = 50
"""Simulated workers in one process. Each has three threads, and many more would mostly wait for the GIL."""
SLOWEST = 6.0
"""The most seconds that a worker takes for a group."""


def simulate(url: str, run: str, numbers: range, start: float, end: float) -> list[float]:
    """Run one simulated worker for each number, and return the share of `start` to `end` that each was busy."""
    logging.disable()
    crowd = [Simulated(url, run, f"simulated-{n}", random.Random(n).uniform(4, SLOWEST)) for n in numbers]
    time.sleep(end + SLOWEST + 1 - time.monotonic())  # So that the groups that straddle the end are returned.
    return [worker.busy(start, end) for worker in crowd]


def main() -> None:
    """Run the crowd against a real trainer, and print the workers' busy shares and the growth of memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=180, help="measured, after a third as long to warm up")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = parser.parse_args()
    shards = [range(options.workers)[first : first + PER_PROCESS] for first in range(0, options.workers, PER_PROCESS)]
    with tiny_run() as run, ProcessPoolExecutor(len(shards), multiprocessing.get_context("spawn")) as pool:
        run.env["OMP_NUM_THREADS"] = "1"
        # The workers' log-probabilities are made up, so there is no true drift for an adaptive bound to follow.
        settings = {"train__groups_per_step": options.workers, "train__max_staleness": 2}
        run.train("--workers", 0, data__path=run.prompts(1000), data__epochs=10_000, **settings)
        url, name = (run.worker_env()[key] for key in ("RQ_REDIS_URL", "RUSSET_RUN"))
        run.wait_for(lambda summary: summary.versions)
        redis = connect(url)
        trainer = psutil.Process(run.trainer.pid)
        third = options.seconds / 3
        start = time.monotonic() + third
        jobs = [pool.submit(simulate, url, name, shard, start, start + options.seconds) for shard in shards]

        def memory_until(end: float) -> list[float]:
            """Sample Redis's and the trainer's memory until the time `end`, and return their medians in MB."""
            sizes = []
            while time.monotonic() < end:
                sizes.append((redis.info("memory")["used_memory"], trainer.memory_info().rss))
                time.sleep(0.5)
            return [round(statistics.median(each) / 1e6, 1) for each in zip(*sizes, strict=True)]

        memory_until(start)
        before = run.summary()
        cpu = sum(trainer.cpu_times()[:2])
        first, _, last = (memory_until(start + part * third) for part in (1, 2, 3))
        after = run.summary()
        cpu = sum(trainer.cpu_times()[:2]) - cpu
        busy = [share for job in jobs for share in job.result()]
    figures = {
        "workers": sum(worker.present for worker in after.workers),
        "mean_busy_share": round(statistics.mean(busy), 3),
        "least_busy_share": round(min(busy), 3),
        "groups_trained": after.work.trained - before.work.trained,
        "dropped_or_withdrawn": sum(after.dropped.values()) + after.work.withdrawn,
        "trainer_cores": round(cpu / options.seconds, 2),
        "redis_mb": [first[0], last[0]],
        "redis_ratio": round(last[0] / first[0], 3),
        "trainer_mb": [first[1], last[1]],
        "trainer_ratio": round(last[1] / first[1], 3),
    }
    show(figures, options.json)


if __name__ == "__main__":
    main()
