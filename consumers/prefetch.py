"""How much work a worker asks for, so that its rows are refilled without waiting for a round trip."""

from collections import deque

HORIZON = 1.0
"""Seconds: longer than a record's way to the trainer and a job's way back, across an ocean."""


class PrefetchDepth:
    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()

    def finished(self, samples: int, now: float) -> None:
        if samples:
            self._recent.append((now, samples))

    def slots(self, rows: int, group_size: int, now: float) -> int:
        """Its rows, and in line half as many again, or as many as it has just got through."""
        while self._recent and self._recent[0][0] < now - HORIZON:
            self._recent.popleft()
        return max(rows, group_size) + max(rows // 2, group_size, sum(samples for _, samples in self._recent))
