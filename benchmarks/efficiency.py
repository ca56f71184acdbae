"""Sampled tokens to a held-out score of 0.9: the default method, against that of 0.1.0 at the same learning rate.

The ratio is taken for each task and seed. With --screen, it compares several ways to save sampling, on one seed.
Those that are not in russet are written here, as kinds of `Trial`.
"""

import math
import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from unittest import mock

from torch import Tensor

from benchmarks.compare import report
from benchmarks.trials import METHOD_OF_0_1_0, SLOW_RATES, TASKS, Outcomes, Trial, parser_for_trials
from russet.environments.protocol import Prompt
from russet.queues.text import TextGroup
from russet.recipe.schema import KEYS
from russet.trainer.config import TrainSection
from russet.trainer.learner import StepReport
from russet.trainer.text import losses

REPLAYED_GROUPS = 16
FIRST_SAMPLES = 4
FEW_PROMPTS = 48
IPO_RADIUS = 0.3
WINNING_RATIO = 1.2
"""A smaller gain on one seed could be chance."""


class Replay(Trial):
    """Follows each update with one on a batch drawn from the groups of earlier steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._buffer: deque[TextGroup] = deque(maxlen=REPLAYED_GROUPS)
        self._random = random.Random(self.recipe.seed)

    @property
    def updates(self) -> int:
        return 2 * self.version

    def train_on(self, groups: list[TextGroup]) -> StepReport:
        report = super().train_on(groups)
        super().train_on(self._random.sample(self._buffer or groups, len(groups)))
        self._buffer += groups
        return report


class EarlyStop(Trial):
    """Ends a group as flat if its first samples have the same reward."""

    def intake(self, group: TextGroup) -> TextGroup:
        first = replace(group.experience, samples=group.experience.samples[:FIRST_SAMPLES])
        return group if first.useful else replace(group, experience=first)


class FewPrompts(Trial):
    """Goes round a short list of prompts. A trial never meets a prompt twice otherwise, so it could skip none."""

    def prompt_stream(self, rows: list[Prompt]) -> Iterator[tuple[int, Prompt]]:
        return super().prompt_stream(rows[:FEW_PROMPTS])


class SkipFlat(FewPrompts):
    """After GRESO (Zheng et al., 2025): a prompt whose last n groups were flat is sampled with probability 2^-n."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flat_streaks: Counter[int] = Counter()

    def prompt_stream(self, rows: list[Prompt]) -> Iterator[tuple[int, Prompt]]:
        rng = random.Random(self.recipe.seed)
        return (each for each in super().prompt_stream(rows) if rng.random() < 0.5 ** self._flat_streaks[each[0]])

    def intake(self, group: TextGroup) -> TextGroup:
        self._flat_streaks[group.prompt_id] = 0 if group.experience.useful else self._flat_streaks[group.prompt_id] + 1
        return group


class Ipo(Trial):
    """Trains with prime-rl's IPO loss in place of DPPO."""

    def train_on(self, groups: list[TextGroup]) -> StepReport:
        with mock.patch.dict(losses.LOSSES, dppo=_ipo):
            return super().train_on(groups)


def _ipo(tokens: losses.LossInputs, config: TrainSection) -> tuple[Tensor, Tensor]:
    """Unlike DPPO, it masks a token that has moved far in either direction, and does not cap the importance ratio."""
    masked = (tokens.logprobs.exp() - tokens.worker_logprobs.exp()).abs() > IPO_RADIUS
    ratio = tokens.log_ratio.clamp(max=losses.LARGEST_LOG_RATIO).exp()
    return -(tokens.advantage * ratio).masked_fill(masked, 0.0), masked


@dataclass(frozen=True)
class Method:
    """A change to the method of 0.1.0."""

    kind: type[Trial] = Trial
    settings: Mapping[str, object] = field(default_factory=dict)
    age: int = 0
    """The age, like the next two fields, is the same for the method and for the trial that it is compared with."""
    rate_factor: int = 1
    """Times the task's slow rate. A higher rate makes a shorter trial."""
    control: type[Trial] = Trial

    def sampled_tokens(self, outcomes: Outcomes, task: str, seed: int) -> tuple[float, float]:
        """Return the tokens to the target with the change and without it. Missing the target counts as infinity."""
        shared = {"seed": seed, "train.learning_rate": self.rate_factor * SLOW_RATES[task]}
        changed = outcomes.of(task, {**shared, **self.settings}, self.age, kind=self.kind)
        plain = outcomes.of(task, shared, self.age, kind=self.control)
        print(f"{task}, seed {seed}: {changed}\n  against {plain}")
        with_change, without = (each.sampled_tokens if each.reached else math.inf for each in (changed, plain))
        return with_change, without


def candidates(task: str) -> dict[str, Method]:
    return {
        "reuse": Method(settings={"train.reuse": 2}),
        "twice the learning rate": Method(settings={"train.learning_rate": 2 * SLOW_RATES[task]}),
        "replay": Method(Replay),
        "stopping early": Method(EarlyStop, rate_factor=2),
        "skipping flat prompts": Method(SkipFlat, rate_factor=2, control=FewPrompts),
        # On fresh samples its gradient is DPPO's.
        "IPO": Method(Ipo, age=8),
    }


def screen(outcomes: Outcomes) -> None:
    """Print each candidate's ratio on seed 0. One that does not win on a task is not tried on the next."""
    beaten = set()
    for task in TASKS:
        for name, method in candidates(task).items():
            if name not in beaten:
                changed, plain = method.sampled_tokens(outcomes, task, 0)
                print(f"{name} on {task}: {plain / changed:.2f}\n")
                if not plain / changed >= WINNING_RATIO:
                    beaten.add(name)


if __name__ == "__main__":
    parser = parser_for_trials(__doc__)
    parser.add_argument("--screen", action="store_true", help="compare every candidate, on one seed")
    parser.add_argument("--age", type=int, default=0, help="of both sides' samples, in steps, without --screen")
    options = parser.parse_args()
    outcomes = Outcomes(options.model, options.outcomes)
    if options.screen:
        screen(outcomes)
    else:
        default = Method(settings={key: KEYS[key].default for key in METHOD_OF_0_1_0}, age=options.age)
        pairs = [default.sampled_tokens(outcomes, task, seed) for task in TASKS for seed in range(options.rounds)]
        report("efficiency", "sampled tokens", pairs, options.json, less=True)
