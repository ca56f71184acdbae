"""Admission control: issuing only as many prompts as can be trained on before they go stale."""

import math
from collections import deque

MIN_USEFUL_SHARE = 0.1


class AdmissionWindow:
    """Knows how stale each version is, and from that how many leases may be out.

    The window is the next `max_staleness + 1` batches. Within a term each step publishes exactly one version, so a
    version's age in steps follows from its number.
    """

    def __init__(self, groups_per_step: int, max_staleness: int, last_step: int, taken: int) -> None:
        self.groups_per_step = groups_per_step
        self.max_staleness = max_staleness
        self.last_step = last_step
        self.taken = taken
        """Batches handed to the trainer so far, over all terms."""
        self.head: int | None = None
        """The newest version that this term has published."""
        self._first_version: int | None = None
        self._version_at_step_zero = -taken
        self._recent: deque[bool] = deque(maxlen=max(12, 4 * groups_per_step))
        self._recent_useful = 0

    def move_head(self, version: int) -> None:
        """Note that a version has been published."""
        if self._first_version is None:
            self._first_version = version
            self._version_at_step_zero += version
        self.head = version

    def is_published(self, version: int | None) -> bool:
        """Whether this term has published the version."""
        if version is None or self._first_version is None or self.head is None:
            return False
        return self._first_version <= version <= self.head

    def staleness(self, version: int) -> int:
        """Return how many steps old a group begun at `version` would be in the next batch."""
        return self.taken - (version - self._version_at_step_zero)

    def too_old(self, version: int) -> bool:
        """Whether a group begun at `version` has missed the last batch that could take it."""
        return self.staleness(version) > self.max_staleness

    def observe(self, useful: bool) -> None:
        """Count an accepted group towards the recent share of groups that are not flat."""
        if len(self._recent) == self._recent.maxlen:
            self._recent_useful -= self._recent[0]
        self._recent_useful += useful
        self._recent.append(useful)

    def lease_limit(self, version: int, buffered: int, trainer_waiting: bool) -> int:
        """Return the most leases that may be out for a new group, begun at `version`, still to find a batch.

        That is the free places in the batches that it could join, divided by the share of groups that are useful,
        since flat ones take no place. With 32 places and half of all groups flat, it is 64.
        """
        steps_left = self.last_step - self.taken
        # A waiting trainer gets one batch to spare at the end, so that the last step waits for no particular worker.
        batches_left = steps_left + trainer_waiting if steps_left > 0 else 0
        batches = min(self.max_staleness + 1 - self.staleness(version), batches_left)
        places = max(0, batches * self.groups_per_step - buffered)
        useful_share = max(MIN_USEFUL_SHARE, (self._recent_useful + 1) / (len(self._recent) + 1))
        # A surplus for the window's last batch would go stale, so that one is overbooked only for a waiting trainer.
        not_overbooked = 0 if trainer_waiting else min(places, self.groups_per_step)
        return not_overbooked + math.floor((places - not_overbooked) / useful_share)
