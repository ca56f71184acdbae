"""How much work a worker asks for, so that its batch is refilled without waiting for a round trip."""

from collections import deque

WINDOW = 1.0
"""Seconds of output to prefetch: longer than a round trip to the trainer, even across an ocean."""
MEMORY = 5.0
"""Seconds over which the busiest window is taken. By the latest one, a worker that ran dry would ask for even less."""


class PrefetchDepth:
    """Tracks how many samples the worker has just finished, to size its next request. For the loop's thread only."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()
        self._peaks: deque[tuple[float, int]] = deque()
        """A sliding maximum: the end and the output of recent windows, in decreasing order of output."""

    def note_finished(self, samples: int, now: float) -> None:
        """Record that this many samples finished at time `now`."""
        if not samples:
            return
        self._recent.append((now, samples))
        while self._recent[0][0] < now - WINDOW:
            self._recent.popleft()
        output = sum(samples for _, samples in self._recent)
        while self._peaks and self._peaks[-1][1] <= output:
            self._peaks.pop()
        self._peaks.append((now, output))

    def slots(self, capacity: int, group_size: int, now: float) -> int:
        """Return how many samples to hold leases for: a full batch, and a reserve to refill it from.

        The reserve is half a batch or the best recent second's output, if that is more. Each part is a group or more.
        """
        while self._peaks and self._peaks[0][0] < now - MEMORY:
            self._peaks.popleft()
        best_output = self._peaks[0][1] if self._peaks else 0
        return max(capacity, group_size) + max(capacity // 2, group_size, best_output)
