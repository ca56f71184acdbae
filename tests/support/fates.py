"""Summaries of a fleet whose sampled tokens have met given fates."""

from russet.monitoring.waste import combined
from russet.producers.dispatch.staleness import StalenessBound
from russet.queues.summary import PromptCounts, Summary, Work, WorkerSummary

ADAPTIVE = StalenessBound(None).summary()


def fixed(steps):
    """Return the bound that `train.max_staleness` sets."""
    return StalenessBound(steps).summary()


def worker(name, **tokens_by_fate):
    """Return a present worker that has lost enough groups for its tokens to be judged."""
    return WorkerSummary(
        id=f"id-{name}", name=name, present=True, groups=1, withdrawn=20, tokens_by_fate=tokens_by_fate
    )


def fleet_summary(workers=None, by_length=None, **fields):
    """Return a running, adaptive run's summary. Without `by_length`, the workers' samples are all of one length."""
    workers = workers or [worker("a"), worker("b")]
    by_length = by_length or {"64": dict(combined(each.tokens_by_fate for each in workers).counts)}
    usual = {
        "activity": "waiting for groups",
        "prompts": PromptCounts(enqueued=9, waiting=8, trained=1),
        "work": Work(withdrawn=20, tokens_by_length=by_length),
        "staleness": ADAPTIVE,
    }
    return Summary(run="r", workers=workers, **usual | fields)
