"""What the ledger hands to the trainer."""

from collections import Counter
from dataclasses import dataclass, field

from russet.queues.messages import State
from russet.queues.records import Group


@dataclass
class Tally:
    """Running totals over groups."""

    groups: int = 0
    samples: int = 0
    reward: float = 0.0
    tokens: int = 0
    truncated: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)

    def add(self, group: Group) -> None:
        self.groups += 1
        for sample in group.experience.samples:
            self.samples += 1
            self.reward += sample.reward
            self.tokens += int(sample.mask.sum())
            self.truncated += sample.stop == "length"
            self.outcomes[sample.outcome] += 1


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    staleness: float
    """The groups' mean, in steps."""
    tally: Tally
    """These groups, and the flat ones since the batch before."""


@dataclass(frozen=True)
class Ending:
    state: State
    reason: str
    evaluate: bool = True
    """False when nobody should be kept waiting for a last evaluation."""
