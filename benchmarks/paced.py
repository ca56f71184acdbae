"""A worker class that takes 200 ms for each group, and whose groups are never flat."""

import time

from benchmarks.rewards import alternating
from russet import Worker
from russet.consumers.text.scheduler import Scheduler
from russet.environments.builtin.quickstart import Quickstart

__all__ = ["Worker"]

SECONDS_PER_GROUP = 0.2
_prefill = Scheduler._prefill


def paced_prefill(self, turns):
    """Prefill as usual, then sleep for what is left of the groups' time."""
    due = time.monotonic() + SECONDS_PER_GROUP * len({turn.group for turn in turns})
    sampled = _prefill(self, turns)
    time.sleep(max(0.0, due - time.monotonic()))
    return sampled


Scheduler._prefill = paced_prefill
Quickstart.step = lambda self, prompt, episodes: alternating(episodes)
