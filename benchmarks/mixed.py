"""A worker class whose groups are never flat, so that every prompt must reach the optimiser."""

import itertools
import time

from russet.environments.protocol import Grade
from russet.environments.quickstart import Quickstart
from tests.support.faulty import Worker

__all__ = ["Worker"]

_rewards = itertools.cycle([0.0, 1.0])


def grade(self, prompt, completion):
    time.sleep(0.008)  # So that a fault finds work in flight.
    return Grade(next(_rewards), "mixed")


Quickstart.grade = grade
