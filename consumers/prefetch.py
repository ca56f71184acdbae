"""How much work a worker asks for, so that its batch is refilled without waiting for a round trip."""

from collections import deque

WINDOW = 1.0
"""Seconds of recent output to prefetch: longer than a round trip to the trainer, even across an ocean."""


class PrefetchDepth:
    """Tracks how many samples the worker has just finished, to size its next request. For the loop's thread only."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()

    def note_finished(self, samples: int, now: float) -> None:
        """Record that this many samples finished at time `now`."""
        if samples:
            self._recent.append((now, samples))

    def slots(self, capacity: int, group_size: int, now: float) -> int:
        """Return how many samples to hold leases for: a full batch, and a reserve to refill it from.

        The reserve is half a batch or the last second's output, whichever is more. Each part is at least one group.
        """
        while self._recent and self._recent[0][0] < now - WINDOW:
            self._recent.popleft()
        recent_output = sum(samples for _, samples in self._recent)
        return max(capacity, group_size) + max(capacity // 2, group_size, recent_output)
