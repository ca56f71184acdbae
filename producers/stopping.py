"""When a run ends by itself: it has done what was asked, or has waited too long."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from russet.queues.batches import Ending
from russet.queues.summary import REWARD_REACHED, PromptCounts, Summary

USED_UP = "its prompts are used up"


@dataclass(frozen=True)
class StopRules:
    """When a run stops waiting."""

    max_idle: float
    """Seconds without a usable group, while prompts wait, after which the run ends."""
    evaluation_timeout: float
    open_ended: bool
    """The run has no prompts of its own, so running out of them does not end it."""
    goal: str | None = None
    """The setting that the last step reaches, as KEY=VALUE, if that is not `train.steps`."""


class IdleTimer:
    """Measures how long a wait has gone on without a new usable group."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._since = time.monotonic()
        self._usable_groups = -1

    def expired(self, usable_groups: int, expecting: bool) -> bool:
        """Whether the limit has passed. The timer restarts when a group has come, or when none is expected."""
        now = time.monotonic()
        if usable_groups != self._usable_groups or not expecting:
            self._since = now
            self._usable_groups = usable_groups
        return now - self._since > self._limit


def prevailing_ending(endings: Sequence[Ending]) -> Ending | None:
    """Return the first failure among a run's endings, or else the first. It evaluates only if they all allow that."""
    if not (endings := list(endings)):
        return None
    first = next((each for each in endings if each.state == "failed"), endings[0])
    return replace(first, evaluate=all(each.evaluate for each in endings))


def how_to_go_on(summary: Summary) -> str:
    """Return what makes a finished run train further, as a sentence with no full stop."""
    reason = summary.reason or ""
    keys = []
    if reason.startswith(REWARD_REACHED):
        keys.append("train.target_reward")
    if summary.steps >= summary.target_steps:
        keys.append("train.steps" if "train.steps=" in reason else summary.words.length_key)
    if not summary.is_control and (reason.startswith(USED_UP) or not summary.prompts.waiting):
        keys += summary.recipe.epochs_keys
    return f"Raise {' and '.join(keys or [summary.words.length_key])} to go on"


def settled_ending(counts: PromptCounts, draining: bool, stall_cause: Callable[[], str]) -> Ending:
    """Return the ending of a run whose prompts are all settled. If none was trained on, it says why."""
    reason = "all that was enqueued is settled" if draining else USED_UP
    if counts.flat and not counts.trained:
        reason += f", and none taught it anything: {stall_cause()}"
    elif counts.failed and not counts.trained:
        reason += ", and none could be used. failed.jsonl says why"
    return Ending("stopped" if draining else "finished", reason)
