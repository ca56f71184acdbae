"""A worker class whose groups are never flat, so that every prompt must reach the optimiser."""

import time

from russet.environments.builtin.quickstart import Quickstart
from russet.environments.protocol import Grade
from tests.support.faulty import Worker

__all__ = ["Worker"]


def step(self, prompt, episodes):
    """Grade a group's samples 0 and 1 in turn, whatever they say."""
    time.sleep(0.016)  # So that a fault finds work in flight.
    return [Grade(index % 2, "mixed") for index in range(len(episodes))]


Quickstart.step = step
