"""The statistics of an evaluation: choosing its prompts, pass@k, and confidence intervals."""

import heapq
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import xxhash

from russet.environments.protocol import Grade

Z = 1.96
"""The normal quantile for a two-sided 95% interval."""


@dataclass(frozen=True)
class Attempt:
    """One graded sample of a model on a prompt."""

    grade: Grade
    truncated: bool
    """Whether it reached the token limit."""
    turns: list[dict[str, str]]
    """The model's and the environment's turns, each with its `role` and `content`."""

    @property
    def right(self) -> bool:
        """Whether the sample passes: its outcome is `right`, or its grader named none and gave it at least 1."""
        return self.grade.outcome == "right" or (self.grade.outcome == "graded" and self.grade.reward >= 1)

    @property
    def outcome(self) -> str:
        """The label under which the sample is counted: `right`, `cut_off`, the grader's own label, or else `wrong`."""
        if self.right:
            return "right"
        if self.truncated:
            return "cut_off"
        return "wrong" if self.grade.outcome == "graded" else self.grade.outcome


@dataclass(frozen=True)
class Estimate:
    """A measured value, with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Scores:
    """One model's results over all the prompts."""

    model: str
    pass_at: dict[int, Estimate]
    """pass@k, for k = 1 and for k = the number of samples drawn for each prompt."""
    reward: float
    """The mean over all samples."""
    outcomes: dict[str, int]
    """How many samples had each outcome, commonest first."""


def choose_prompts(lines: Iterable[bytes], count: int, seed: int) -> list[bytes]:
    """Choose `count` of the lines pseudo-randomly, by taking those with the lowest seeded hashes.

    The choice does not depend on the lines' order, and a larger count only adds to it.
    """
    return heapq.nsmallest(count, lines, key=lambda line: xxhash.xxh3_64_intdigest(line, seed))


def pass_at(k: int, samples: int, right: int) -> float:
    """Estimate one prompt's pass@k: the chance that k of its samples include a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def wilson_interval(values: Sequence[float]) -> Estimate:
    """Return the mean of the prompts' pass rates, with Wilson's 95% interval.

    Each prompt counts as one trial, since its samples are not independent.
    """
    count = len(values)
    mean = statistics.fmean(values)
    centre = (mean + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half_width = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return Estimate(mean, max(0.0, min(mean, centre - half_width)), min(1.0, max(mean, centre + half_width)))


def summarise(model: str, groups: Sequence[Sequence[Attempt]]) -> Scores:
    """Compute a model's pass@k, mean reward and outcome counts. `groups` has equally many samples for each prompt."""
    samples = len(groups[0])
    attempts = [attempt for group in groups for attempt in group]
    right_counts = [sum(attempt.right for attempt in group) for group in groups]
    return Scores(
        model=model,
        pass_at={k: wilson_interval([pass_at(k, samples, n) for n in right_counts]) for k in sorted({1, samples})},
        reward=statistics.fmean(attempt.grade.reward for attempt in attempts),
        outcomes=dict(Counter(attempt.outcome for attempt in attempts).most_common()),
    )


def paired_difference(first: Sequence[Sequence[Attempt]], second: Sequence[Sequence[Attempt]]) -> Estimate:
    """Return the second model's pass@1 minus the first's on the same prompts, with Agresti and Min's 95% interval."""
    gaps = [
        statistics.fmean(each.right for each in after) - statistics.fmean(each.right for each in before)
        for before, after in zip(first, second, strict=True)
    ]
    # Half a prompt is added to each of the four cells (both right, both wrong, and each alone right), so that agreement
    # on a few prompts does not give an interval of zero width.
    count = len(gaps) + 2
    centre = sum(gaps) / count
    half_width = Z * math.sqrt(((sum(gap**2 for gap in gaps) + 1) / count - centre**2) / count)
    return Estimate(statistics.fmean(gaps), max(-1.0, centre - half_width), min(1.0, centre + half_width))
