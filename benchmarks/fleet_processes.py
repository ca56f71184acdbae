"""Trained groups a second from 16 simulated workers, against the sum of their speeds.

Their speeds differ tenfold, and four leave on the way. A step is 48 groups, at the default train.max_staleness.
"""

import logging
import random
import time

from benchmarks.compare import parser_for, report
from benchmarks.rig import tiny_run
from benchmarks.simulated import Simulated
from tests.support.runs import until

WORKERS, LEAVERS, BATCH, FASTEST = 16, 4, 48, 0.2


def one_round(seed: int, seconds: float) -> tuple[float, float, float]:
    """Trained and possible groups a second, from one step to a later one; and the share that was wasted."""
    with tiny_run() as run:
        run.env["OMP_NUM_THREADS"] = "1"
        run.train("--workers", 0, data__path=run.prompts(1000), data__epochs=1000, train__groups_per_step=BATCH)
        url, name = (run.worker_env()[key] for key in ("RQ_REDIS_URL", "RUSSET_RUN"))
        run.wait_for(lambda summary: summary.versions)
        crowd = [Simulated(url, name, f"w{n}", FASTEST * 10 ** (n / (WORKERS - 1))) for n in range(WORKERS)]

        def after_next_step() -> tuple[float, int]:
            steps = len(run.rows("metrics.jsonl"))
            until(lambda: len(run.rows("metrics.jsonl")) > steps)
            return time.monotonic(), sum(row["groups"] for row in run.rows("metrics.jsonl"))

        run.wait_for(lambda summary: summary.steps >= 2)
        (began, before), left = after_next_step(), {}
        for worker in random.Random(seed).sample(crowd, LEAVERS):
            time.sleep(seconds / (LEAVERS + 1))
            left[worker] = time.monotonic()
            worker.leave()
        time.sleep(max(0.0, began + seconds - time.monotonic()))
        (ended, after), summary = after_next_step(), run.summary()
        for worker in crowd:
            worker.leave(wait=False)
    possible = sum((left.get(worker, ended) - began) / worker.seconds for worker in crowd)
    wasted = sum(summary.dropped.values()) + summary.work.withdrawn
    return (after - before) / (ended - began), possible / (ended - began), wasted / (wasted + summary.work.trained)


if __name__ == "__main__":
    parser = parser_for(__doc__, model=False)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    logging.disable()
    rounds = [one_round(seed, options.seconds) for seed in range(options.rounds)]
    wasted = round(max(each[2] for each in rounds), 4)
    report("fleet", "groups a second", [each[:2] for each in rounds], options.json, dropped_or_withdrawn=wasted)
