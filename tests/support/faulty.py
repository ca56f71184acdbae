"""A worker class on a machine that has no torch, whose grader fails in the way that a row's `fault` column names.

It is on battery power while the file BATTERY_FILE exists, lies if CHEAT is set, and lags if LAG is.
"""

import os
import signal
import sys
from types import SimpleNamespace

import psutil

from russet import Worker
from russet.environments.builtin.quickstart import Quickstart

__all__ = ["Worker"]

sys.modules["torch"] = None
_grade = Quickstart.grade


def grade(self, prompt, completion):
    """Fail in the way that the row's `fault` names, or else grade as usual."""
    match prompt.get("fault"):
        case "abort":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise ConnectionError("the judge is down")
        case "none":
            return None
    return _grade(self, prompt, completion)


Quickstart.grade = grade
if "BATTERY_FILE" in os.environ:
    psutil.sensors_battery = lambda: SimpleNamespace(power_plugged=not os.path.exists(os.environ["BATTERY_FILE"]))
if "LAG" in os.environ:
    __import__("tests.support.lagging")
if "CHEAT" in os.environ:
    __import__("tests.support.cheats")
