"""Shows runs and their workers to `rq info`. Each run is one rq queue, named by its id.

The trainer writes rq's registry from the heartbeats, so workers need no access to rq's keys.
"""

from typing import Any

import rq
from redis import Redis
from rq.worker_registration import WORKERS_BY_QUEUE_KEY

from russet.queues.keys import Keys
from russet.queues.summary import Summary
from russet.queues.trainer_channel import ALIVE_TTL
from russet.queues.verdicts import DROPS


class Queue(rq.Queue):
    """An rq queue whose depth is the number of prompts waiting in the run of that name."""

    @property
    def count(self) -> int:
        """The number of prompts waiting in the run, or rq's own job count if no run has this name."""
        summary: Any = self.connection.get(Keys(self.name).summary)
        return Summary.decode(summary).prompts.waiting if summary else super().count


def update_registry(client: Redis, summary: Summary) -> None:
    """List a live run and its present workers in rq's registry, for `rq info`, and unlist those that are gone."""
    running = summary.state == "running"
    pipe = client.pipeline(transaction=False)
    (pipe.sadd if running else pipe.srem)(Queue.redis_queues_keys, Queue.redis_queue_namespace_prefix + summary.run)
    for worker in summary.workers:
        key = rq.Worker.redis_worker_namespace_prefix + worker.id
        listed = running and worker.present
        for registry in (rq.Worker.redis_workers_keys, WORKERS_BY_QUEUE_KEY % summary.run):
            (pipe.sadd if listed else pipe.srem)(registry, key)
        if listed:
            dropped = sum(worker.receipts.get(verdict, 0) for verdict in DROPS)
            fields: dict[Any, Any] = {
                "queues": summary.run,
                "hostname": worker.host if worker.host.isprintable() else "",
                # `rq info` prints this field beside the host, so it is used to show the engine.
                "ip_address": worker.engine if worker.engine.isalnum() else "starting",
                "pid": worker.pid,
                "state": "busy" if worker.leases else "idle",
                "successful_job_count": sum(worker.receipts.values()) - dropped,
                "failed_job_count": dropped,
            }
            pipe.hset(key, mapping=fields)
            pipe.expire(key, ALIVE_TTL)
    pipe.execute()


def live_runs(client: Redis) -> list[str]:
    """Return the sorted ids of the runs in this Redis whose trainer is alive."""
    return sorted(queue.name for queue in Queue.all(client) if client.exists(Keys(queue.name).alive))
