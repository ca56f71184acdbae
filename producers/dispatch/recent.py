"""What has happened lately, as the evidence for a diagnosis, and where the trainer's time has gone."""

import math
from collections import Counter, deque
from dataclasses import dataclass

from russet.queues.records import Group
from russet.queues.summary import PHASES, Activity, Recent
from russet.queues.verdicts import Verdict

GROUPS = 64
HORIZON = 300.0
"""Seconds over which a moment's weight falls to about a third."""


@dataclass(frozen=True)
class _Seen:
    drop: Verdict | None = None
    flat: bool = False
    reward: float = 0.0
    truncated: float = 0.0


class RecentStats:
    def __init__(self, seconds: dict[str, float]) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0) | seconds
        """By phase, over all terms."""
        self.mismatch: float | None = None
        self._seen: deque[_Seen] = deque(maxlen=GROUPS)
        self._then: float | None = None
        self._watched = self._starved = self._idle = 0.0

    def accepted(self, group: Group) -> None:
        reward = sum(sample.reward for sample in group.experience.samples) / len(group.experience.samples)
        truncated = sum(sample.stop == "length" and sample.reward <= 0 for sample in group.experience.samples) / len(
            group.experience.samples
        )
        self._seen.append(_Seen(None, (not group.experience.useful), reward, truncated))

    def dropped(self, verdict: Verdict) -> None:
        self._seen.append(_Seen(verdict))

    def passed(self, now: float, activity: Activity, has_prompts: bool, idle_share: float | None) -> None:
        """The time since the last call went on `activity`. `idle_share` is None when no worker is ready."""
        elapsed, self._then = 0.0 if self._then is None else now - self._then, now
        phase = _phase(activity, has_prompts)
        self.seconds[phase] += elapsed
        if has_prompts and idle_share is not None and phase in ("waiting", "training"):
            kept = math.exp(-elapsed / HORIZON)
            weight = HORIZON * (1 - kept)
            self._watched = kept * self._watched + weight
            self._starved = kept * self._starved + weight * (phase == "waiting")
            self._idle = kept * self._idle + weight * idle_share

    def summary(self) -> Recent:
        accepted = [seen for seen in self._seen if not seen.drop]
        flat = [seen for seen in accepted if seen.flat]
        return Recent(
            groups=len(accepted),
            flat=len(flat),
            flat_reward=sum(seen.reward for seen in flat) / max(1, len(flat)),
            cut_off=sum(seen.truncated for seen in accepted) / max(1, len(accepted)),
            dropped=dict(Counter(seen.drop.value for seen in self._seen if seen.drop)),
            mismatch=self.mismatch,
            seconds=self._watched,
            trainer_waiting=self._starved / self._watched if self._watched else 0.0,
            workers_idle=self._idle / self._watched if self._watched else 0.0,
        )


def _phase(activity: Activity, has_prompts: bool) -> str:
    if activity == "waiting for groups":
        return "waiting" if has_prompts else "idle"
    return activity if activity in PHASES else "other"
