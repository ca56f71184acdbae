"""A worker class that decodes TOKENS_PER_SECOND tokens a second, and writes what it does to the file WORK_LOG.

Its engine is the real one, and sleeps after each step. A row gives its samples' `length` and whether they are `flat`.
"""

import os
import time
from pathlib import Path

from russet import Grade, Worker
from russet.consumers.text.rollouts import Rollouts
from russet.consumers.text.scheduler import Scheduler
from russet.environments.builtin.quickstart import Quickstart
from russet.files.journal import Journal

__all__ = ["Worker"]

RATE = float(os.environ["TOKENS_PER_SECOND"])
LOG = Journal(Path(os.environ["WORK_LOG"]))
CATCH_UP_SECONDS = 0.02
"""A step may begin this late and lose nothing, since a sleep overruns and the real step takes time too."""
_add, _advance, _submit, _append = Rollouts.add, Rollouts.advance, Scheduler.submit, Scheduler._append
_due = 0.0


def add(self, tasks):
    """Log each prompt that the worker is issued."""
    for task in tasks:
        LOG.append({"issued": task.prompt["number"]})
    _add(self, tasks)


def submit(self, turn):
    """End a turn at its row's length, whatever the model says."""
    turn.stop = lambda tokens: len(tokens) >= turn.group.task.prompt["length"]
    _submit(self, turn)


def append(self, turns, sampled, version):
    """Wait until a step's tokens are due, and log them."""
    global _due
    _due = max(_due, time.time() - CATCH_UP_SECONDS) + len(turns) / RATE
    time.sleep(max(0.0, _due - time.time()))
    LOG.append({"at": _due, "tokens": len(turns)})
    _append(self, turns, sampled, version)


def advance(self, version):
    """Log how many versions each finished group spans."""
    finished = _advance(self, version)
    for each in finished:
        LOG.append({"versions": each.last_version - each.first_version + 1})
    return finished


Rollouts.add, Rollouts.advance, Scheduler.submit, Scheduler._append = add, advance, submit, append
Quickstart.step = lambda self, prompt, episodes: [
    Grade(float(index % 2 and not prompt["flat"])) for index in range(len(episodes))
]
