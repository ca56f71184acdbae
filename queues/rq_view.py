"""Shows runs and their workers to `rq info`. Each run is one rq queue, named by its id.

The trainer writes rq's registry from the heartbeats, so workers need no access to rq's keys.
"""

import math
from typing import Any

import rq
from redis import Redis
from rq.registry import BaseRegistry
from rq.worker_registration import WORKERS_BY_QUEUE_KEY

from russet.queues.keys import Keys
from russet.queues.summary import SUSPENDED, PromptCounts, Summary, WorkerSummary
from russet.queues.trainer_channel import ALIVE_TTL
from russet.queues.verdicts import DROPS

RENEW_SECONDS = 60


class _Tally(BaseRegistry):
    """Stands in for one of rq's job registries, of which a run has only the count."""

    def __init__(self, queue: rq.Queue, count: int) -> None:
        super().__init__(queue=queue)
        self._count = count

    def get_job_count(self, cleanup: bool = True) -> int:
        return self._count

    def cleanup(self, *arguments: Any, **options: Any) -> None:
        """Do nothing, since there are no rq jobs to expire."""


class Queue(rq.Queue):
    """An rq queue that counts the prompts of the run of that name as its jobs. With no such run, it is rq's own."""

    @property
    def count(self) -> int:
        """The number of prompts that are waiting."""
        prompts = self._prompts()
        return prompts.waiting if prompts else super().count

    @property
    def started_job_registry(self) -> Any:
        """What `rq info` counts as executing: the prompts in flight."""
        prompts = self._prompts()
        return _Tally(self, prompts.in_flight) if prompts else super().started_job_registry

    @property
    def finished_job_registry(self) -> Any:
        """What `rq info` counts as finished: the prompts that were trained on or flat."""
        prompts = self._prompts()
        return _Tally(self, prompts.trained + prompts.flat) if prompts else super().finished_job_registry

    @property
    def failed_job_registry(self) -> Any:
        """What `rq info` counts as failed: the prompts that were set aside."""
        prompts = self._prompts()
        return _Tally(self, prompts.failed) if prompts else super().failed_job_registry

    def _prompts(self) -> PromptCounts | None:
        """Read the run's counts from its summary, or return None if no run has this name."""
        summary: Any = self.connection.get(Keys(self.name).summary)
        return Summary.decode(summary).prompts if summary else None


class Registry:
    """Lists a live run and its present workers for `rq info`. It writes only changes, as some hosts bill commands."""

    def __init__(self, client: Redis) -> None:
        self._client = client
        self._written: dict[str, dict[Any, Any]] = {}
        """What was last written of each worker. That of an unlisted one is empty."""
        self._renewed_at = -math.inf

    def forget(self) -> None:
        """Have the next `update` write everything, since Redis may have lost it."""
        self._written = {}
        self._renewed_at = -math.inf

    def update(self, summary: Summary, now: float) -> None:
        """Bring the registry up to date, and keep its entries from expiring. After an error, call `forget`."""
        running = summary.state == "running"
        age = now - self._renewed_at
        pipe = self._client.pipeline(transaction=False)
        if age > RENEW_SECONDS + ALIVE_TTL:  # The trainer was held up, and the entries may have expired.
            self.forget()
        if age > RENEW_SECONDS:
            self._renewed_at = now
        if age > RENEW_SECONDS or not running:
            queue = Queue.redis_queue_namespace_prefix + summary.run
            (pipe.sadd if running else pipe.srem)(Queue.redis_queues_keys, queue)
        renewals: dict[str, int] = {}
        for worker in summary.workers:
            key = rq.Worker.redis_worker_namespace_prefix + worker.id
            before = self._written.get(key)
            fields = self._written[key] = _fields(summary.run, worker) if running and worker.present else {}
            if before is None or bool(before) != bool(fields):
                for registry in (rq.Worker.redis_workers_keys, WORKERS_BY_QUEUE_KEY % summary.run):
                    (pipe.sadd if fields else pipe.srem)(registry, key)
            if fields and fields != before:
                pipe.hset(key, mapping=fields)
            if fields and (not before or age > RENEW_SECONDS):
                renewals[key] = len(pipe)
                pipe.expire(key, RENEW_SECONDS + 2 * ALIVE_TTL)
        replies = pipe.execute()
        for key, place in renewals.items():
            if not replies[place]:  # Redis has lost it, so the next update writes it again.
                del self._written[key]


def _fields(run: str, worker: WorkerSummary) -> dict[Any, Any]:
    """Describe a worker in the fields of rq's own."""
    dropped = sum(worker.receipts.get(verdict, 0) for verdict in DROPS)
    return {
        "queues": run,
        "hostname": worker.host if worker.host.isprintable() else "",
        # `rq info` prints this field beside the host, so it is used to show the engine.
        "ip_address": worker.engine if worker.engine.isalnum() else "starting",
        "pid": worker.pid,
        "state": "busy" if worker.leases else "suspended" if worker.problem == SUSPENDED else "idle",
        "successful_job_count": sum(worker.receipts.values()) - dropped,
        "failed_job_count": dropped,
    }


def live_runs(client: Redis) -> list[str]:
    """Return the sorted ids of the runs in this Redis whose trainer is alive."""
    return sorted(queue.name for queue in Queue.all(client) if client.exists(Keys(queue.name).alive))
