"""Jobs a second through one worker, with empty work, against plain rq without its fork.

For russet a job is one prompt, from the backlog to its receipt, through the real trainer's process. Prompts
travel in batches, up to 512 ahead, and that is most of the gain: rq fetches one job at a time.
"""

import logging
import time

import rq

from benchmarks.compare import alternate, parser_for, report
from benchmarks.rig import tiny_run
from benchmarks.simulated import Simulated
from russet.queues.connection import connect
from tests.support.runs import until

if __name__ == "__main__":
    parser = parser_for(__doc__, model=False)
    parser.add_argument("--jobs", type=int, default=5000)
    options = parser.parse_args()
    logging.disable()
    with tiny_run() as run:
        run.train("--workers", 0, data__epochs=0, train__groups_per_step=64)
        url, name = (run.worker_env()[key] for key in ("RQ_REDIS_URL", "RUSSET_RUN"))
        run.wait_for(lambda summary: summary.versions)

        def russet_rate(number: int) -> float:
            """Enqueue the jobs, and return how many a second one simulated worker gets receipts for."""
            run.command("enqueue", run.prompts(options.jobs))
            began = time.perf_counter()
            worker = Simulated(url, name, f"worker-{number}", 0, prefetch=512, flat=True)
            until(lambda: worker.connection.receipts["flat"] >= options.jobs)
            seconds = time.perf_counter() - began
            worker.leave()
            return options.jobs / seconds

        def rq_rate(number: int) -> float:
            """Enqueue the jobs in plain rq, and return how many a second one SimpleWorker completes."""
            queue = rq.Queue(f"plain-{number}", connection=connect(url))
            queue.enqueue_many([queue.prepare_data("time.time", result_ttl=0) for _ in range(options.jobs)])
            began = time.perf_counter()
            worker = rq.SimpleWorker([queue], connection=queue.connection)
            worker.work(burst=True, logging_level="ERROR")
            assert not queue.count
            assert not queue.failed_job_registry.count
            return options.jobs / (time.perf_counter() - began)

        pairs = alternate(options.rounds, russet_rate, rq_rate)
    report("queue", "jobs a second", pairs, options.json)
