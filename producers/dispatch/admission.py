"""How much work may be out, so that groups are admitted when they can be used and not dropped later."""

import math
from collections import deque
from dataclasses import dataclass, field

SHARE_FLOOR = 0.1


@dataclass
class AdmissionWindow:
    """Ties versions to steps. Within a term, each step publishes exactly one version."""

    groups_per_step: int
    max_staleness: int
    last_step: int
    taken: int
    """Batches handed to the trainer, which is the step at which the next one will be judged."""
    first_version: int | None = None
    head: int | None = None
    _useful: int = 0
    _offset: int = field(init=False)
    _recent: deque[bool] = field(init=False)

    def __post_init__(self) -> None:
        self._offset = -self.taken
        self._recent = deque(maxlen=max(12, 4 * self.groups_per_step))

    def move_head(self, version: int) -> None:
        if self.first_version is None:
            self.first_version = version
            self._offset += version
        self.head = version

    def published(self, version: int | None) -> bool:
        """Whether this term has published the version."""
        if version is None or self.first_version is None or self.head is None:
            return False
        return self.first_version <= version <= self.head

    def staleness(self, version: int) -> int:
        return self.taken - (version - self._offset)

    def too_old(self, version: int) -> bool:
        return self.staleness(version) > self.max_staleness

    def observe(self, useful: bool) -> None:
        self._useful += useful - (len(self._recent) == self._recent.maxlen and self._recent[0])
        self._recent.append(useful)

    def limit(self, version: int, buffered: int, starved: bool) -> int:
        """The number of leases out, beyond which a group begun at `version` would find no batch to join."""
        steps_left = self.last_step - self.taken
        # A waiting trainer gets one batch to spare at the end, so that the last step waits for no particular worker.
        batches = min(self.max_staleness + 1 - self.staleness(version), steps_left + starved if steps_left > 0 else 0)
        places = max(0, batches * self.groups_per_step - buffered)
        share = max(SHARE_FLOOR, (self._useful + 1) / (len(self._recent) + 1))
        # Flat groups take no place, so more go out than there are places. A surplus for the window's
        # last batch would go stale, so that batch is overbooked only when the trainer has nothing to do.
        exact = 0 if starved else min(places, self.groups_per_step)
        return exact + math.floor((places - exact) / share)
