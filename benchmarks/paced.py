"""A worker class that takes 200 ms for a group, and whose groups are never flat."""

import time

from benchmarks.rewards import alternating
from russet import Worker
from russet.consumers.text.rollouts import Rollouts
from russet.environments.builtin.quickstart import Quickstart

__all__ = ["Worker"]
_admit = Rollouts._admit


def admit(self, tasks, version):
    due, admitted = time.monotonic() + 0.2 * len(tasks), _admit(self, tasks, version)
    time.sleep(max(0.0, due - time.monotonic()))
    return admitted


Rollouts._admit, Quickstart.step = admit, lambda self, prompt, episodes: alternating(episodes)
