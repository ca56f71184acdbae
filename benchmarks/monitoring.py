"""What watching a large run costs: a scrape with 500 workers, and the report of 10,000 steps.

The run is made up, and each worker has had drops for three reasons.
The scrape is real: HTTP to the exporter, which reads the summary from Redis.
"""

import argparse
import random
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from benchmarks.rig import show
from russet.host.redis_server import RedisServer, choose_url
from russet.monitoring.exporter import serve_metrics
from russet.monitoring.report import render_report
from russet.queues.client_channel import snapshot
from russet.queues.connection import connect
from russet.queues.summary import Score, StepMetrics, StoredVersion, Summary, Work, WorkerSummary
from russet.queues.trainer_channel import Outgoing, TrainerChannel
from russet.queues.verdicts import Verdict

Rows = list[dict[str, Any]]
SCRAPES = 30


def made_up_run(workers: int, steps: int) -> tuple[Summary, Rows, Rows]:
    """Return the summary, metrics rows and sample rows of a random run with this many workers and steps."""
    rng = random.Random(0)
    measured = [name for name, field in StepMetrics.model_fields.items() if field.annotation is float]
    metrics = [
        StepMetrics(
            **{name: rng.random() for name in measured},
            step=step,
            version=step,
            groups=16,
            tokens=40_000,
            outcomes={outcome: rng.random() for outcome in ("right", "wrong", "no_answer")},
            seconds={phase: rng.random() for phase in ("wait", "backward", "update")},
            prompt_ids=list(range(16)),
        )
        for step in range(1, steps + 1)
    ]
    text = {"prompt": "word " * 200, "answer": "1", "completion": "word " * 500, "reward": 1.0, "outcome": "right"}
    samples = [
        text | {"step": step, "held_out": held_out, "prompt_id": number}
        for step in range(steps + 1)
        for held_out, count in ((False, 2 * bool(step)), (True, 5 * (step % 25 == 0)))
        for number in range(count)
    ]
    live = {"engine": "mlx", "present": True, "version": steps, "memory": 8 << 30, "update_delay": 0.4, "tokens": 10**7}
    fleet = [
        WorkerSummary(id=f"worker-{n:010x}", name=f"worker {n}", receipts=dict.fromkeys(list(Verdict)[:5], n), **live)
        for n in range(workers)
    ]
    summary = Summary(
        run="large",
        steps=steps,
        target_steps=steps,
        version=steps,
        workers=fleet,
        work=Work(trained=16 * steps),
        dropped=Summary(run="").dropped | {"stale": steps},
        eval=[Score(step=step, version=step, score=rng.random(), prompts=200) for step in range(0, steps + 1, 25)],
        versions=[StoredVersion(version=steps - back, kind="delta", bytes=10**6) for back in range(min(100, steps))],
        last_step=metrics[-1],
    )
    return summary, [row.model_dump() for row in metrics], samples


def scrape_milliseconds(redis_url: str, workers: int) -> list[float]:
    """Put a summary with this many workers in Redis, and return the time of each of SCRAPES scrapes of it."""
    client = connect(redis_url)
    timings = []
    channel = TrainerChannel(client, "large", 1)
    channel.claim()
    channel.send(Outgoing(summary=made_up_run(workers, 100)[0]))
    # The headers that Prometheus sends.
    headers = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}
    with serve_metrics(partial(snapshot, client), "127.0.0.1:0") as url:
        for _ in range(SCRAPES):
            began = time.perf_counter()
            with urlopen(Request(url, headers=headers)) as response:
                response.read()
            timings.append(1000 * (time.perf_counter() - began))
        with urlopen(url) as response:
            assert response.read().count(b"russet_worker_leases{") == workers
    return timings


def main() -> None:
    """Print the time of a scrape and the size of a report, each at two scales."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    as_json = parser.parse_args().json
    url = choose_url(None)
    with tempfile.TemporaryDirectory() as folder, closing(RedisServer(url, Path(folder, "log"))):
        few, many = (scrape_milliseconds(url, workers) for workers in (50, 500))
    short, long = (len(render_report(*made_up_run(500, steps)).encode()) for steps in (1000, 10_000))
    figures = {
        "scrape_ms": round(statistics.median(many), 1),
        "slowest_scrape_ms": round(max(many), 1),
        "scrape_ratio_500_to_50_workers": round(statistics.median(many) / statistics.median(few), 2),
        "report_bytes": long,
        "report_ratio_10000_to_1000_steps": round(long / short, 2),
    }
    show(figures, as_json)


if __name__ == "__main__":
    main()
