"""The staleness bound: how many steps old a group may be when it is trained on."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

from russet.queues.summary import Staleness

DRIFT_LIMIT = 0.04
"""The most drift that is healthy. A group's drift is the mean square of its actions' log importance weights."""
FIRST_BOUND = 16
NARROWEST = 1
"""At 0 no sample would be old, so nothing could show that the bound may widen again."""
WIDEST = 256
MAX_GROWTH = 4
"""The bound widens to at most this many times the age that has been measured."""
RECENT_STEPS = 6
FRESH_GROUPS = 16
"""The drift of this many groups of age 0 is the engines' own difference, which no bound can lessen."""
OLDEST_GROUPS = 4
"""The evidence is this many of the oldest groups in that many recent steps, less the one that drifts fastest.

So one odd or forged group cannot narrow the bound.
"""


class StalenessBound:
    """The bound that `train.max_staleness` sets or, if that is unset, one that follows the measured drift.

    Drift grows at most with the square of age, which is when every step moves the policy the same way. So groups of age
    `a` with drift `d` put the limit at age `a * sqrt(DRIFT_LIMIT / d)`: 0.01 at 10 steps allows 20. The bound rises to
    that age while the drift is healthy, and falls to it while it is not.
    """

    def __init__(self, fixed: int | None, earlier: Staleness | None = None) -> None:
        """`earlier` is the bound in the last term's summary, from which an adaptive one carries on."""
        self.adaptive = fixed is None
        if fixed is not None:
            self._state = Staleness(bound=fixed, adaptive=False, reason="train.max_staleness sets it")
        elif earlier and earlier.adaptive:
            self._state = earlier
        else:
            self._state = Staleness(bound=FIRST_BOUND, adaptive=True, reason="no old sample has been measured yet")
        self._recent: deque[list[tuple[int, float]]] = deque(maxlen=RECENT_STEPS)
        self._fresh: deque[float] = deque(maxlen=FRESH_GROUPS)

    @property
    def steps(self) -> int:
        """The bound. Work is handed out, and steps are held, so that no group is older."""
        return self._state.bound

    @property
    def drop_beyond(self) -> int:
        """The age past which a group is dropped. An adaptive bound leaves room for work begun before it narrowed."""
        return 2 * self.steps if self.adaptive else self.steps

    @property
    def attainable(self) -> int:
        """The widest that the bound can be expected to become, if older samples come to be measured."""
        drift = self._state.drift
        has_headroom = self.adaptive and (drift is None or drift < DRIFT_LIMIT / MAX_GROWTH)
        return WIDEST if has_headroom else self.steps

    def summary(self) -> Staleness:
        """Return the bound, with the evidence for it."""
        return self._state

    def observe(self, groups: Iterable[tuple[int, float]]) -> None:
        """Adapt to one step's groups, each given as its age and its drift."""
        measured = [(age, drift) for age, drift in groups if math.isfinite(drift)]
        self._recent.append([(age, drift) for age, drift in measured if age > 0])
        self._fresh.extend(drift for age, drift in measured if age == 0)
        newest_first = (group for step in reversed(self._recent) for group in step)
        oldest = sorted(newest_first, key=lambda group: -group[0])[:OLDEST_GROUPS]
        if not self.adaptive or len(oldest) < OLDEST_GROUPS:
            return
        oldest.remove(max(oldest, key=lambda group: group[1] / group[0] ** 2))
        age = statistics.fmean(age for age, _ in oldest)
        drift = max(0.0, statistics.fmean(drift for _, drift in oldest) - statistics.median(self._fresh or [0.0]))
        age_at_limit = int(age * math.sqrt(DRIFT_LIMIT / max(drift, DRIFT_LIMIT / MAX_GROWTH**2)))
        healthy = drift <= DRIFT_LIMIT
        bound = max(self.steps, min(age_at_limit, WIDEST)) if healthy else min(self.steps, max(age_at_limit, NARROWEST))
        reason = (
            f"the oldest recent samples, at age {age:.0f}, have drifted by {drift:.2g}, "
            f"{'within' if healthy else 'past'} the limit of {DRIFT_LIMIT:g}"
        )
        self._state = Staleness(bound=bound, adaptive=True, reason=reason, drift=drift)
