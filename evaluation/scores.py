"""What an evaluation's samples add up to."""

import heapq
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import xxhash

from russet.environments.protocol import Grade

Z = 1.96
"""For 95% intervals."""


@dataclass(frozen=True)
class Attempt:
    grade: Grade
    cut: bool
    turns: list[dict[str, str]]

    @property
    def right(self) -> bool:
        """A grader that names no outcome passes a sample by giving it at least 1."""
        return self.grade.outcome == "right" or (self.grade.outcome == "graded" and self.grade.reward >= 1)

    @property
    def outcome(self) -> str:
        named = "wrong" if self.grade.outcome == "graded" else self.grade.outcome
        return "right" if self.right else "cut_off" if self.cut else named


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Scores:
    model: str
    pass_at: dict[int, Estimate]
    reward: float
    outcomes: dict[str, int]


def choose(lines: Iterable[bytes], count: int, seed: int) -> list[bytes]:
    """The same prompts whatever their order in the file. A larger count only adds to them."""
    return heapq.nsmallest(count, lines, key=lambda line: xxhash.xxh3_64_intdigest(line, seed))


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples include a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def proportion(values: Sequence[float]) -> Estimate:
    """Wilson's interval. Prompts are the trials, since one prompt's samples are not independent."""
    count, mean = len(values), statistics.fmean(values)
    centre = (mean + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return Estimate(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))


def summarise(model: str, groups: Sequence[Sequence[Attempt]]) -> Scores:
    samples, attempts = len(groups[0]), [attempt for group in groups for attempt in group]
    rights = [sum(attempt.right for attempt in group) for group in groups]
    return Scores(
        model,
        {k: proportion([pass_at(k, samples, right) for right in rights]) for k in sorted({1, samples})},
        statistics.fmean(attempt.grade.reward for attempt in attempts),
        dict(Counter(attempt.outcome for attempt in attempts).most_common()),
    )


def difference(first: Sequence[Sequence[Attempt]], second: Sequence[Sequence[Attempt]]) -> Estimate:
    """The second model's pass@1 less the first's, prompt by prompt, with Agresti and Min's interval."""
    gaps = [
        statistics.fmean(each.right for each in after) - statistics.fmean(each.right for each in before)
        for before, after in zip(first, second, strict=True)
    ]
    # Half a made-up prompt for each way that two models can do, so that agreement on a few is not certainty.
    count = len(gaps) + 2
    centre = sum(gaps) / count
    half = Z * math.sqrt(((sum(gap**2 for gap in gaps) + 1) / count - centre**2) / count)
    return Estimate(statistics.fmean(gaps), max(-1.0, centre - half), min(1.0, centre + half))
