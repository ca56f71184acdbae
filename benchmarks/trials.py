"""Training to a held-out score on the real learner and torch engine, in one process and with no queue.

Sampling and training take turns, so a group's age is set exactly and no group is withdrawn. The figures therefore
measure learning alone: `benchmarks.fleet` measures what dispatch wastes. Both sides compute in bfloat16, as on a GPU,
which is slow on a processor without bfloat16 instructions.
"""

import math
import os
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from russet.consumers.text.records import make_record
from russet.consumers.text.standalone import Standalone, model_in
from russet.environments.protocol import Prompt
from russet.environments.registry import load_environment
from russet.models.network import Network
from russet.queues.records import Group
from russet.queues.text import Completions, TextGroup, unpack_samples
from russet.recipe.schema import build_recipe, read_recipe
from russet.trainer.learner import StepReport
from russet.trainer.text.learner import TextLearner
from russet.trainer.text.policy import Policy
from russet.weights.updates import Patch

TASKS = ("quickstart", "extract")
TARGET = 0.9
HELD_OUT_PROMPTS = 100
SCORE_EVERY = 4
"""In updates, so that every method's figures have the same relative precision."""
GROUPS_PER_STEP = 2


@dataclass(frozen=True)
class Outcome:
    """What a trial had used when its held-out score reached the target, or when it gave up."""

    reached: bool
    steps: int
    trained_tokens: int
    """The tokens of the groups that were trained on, each counted once however many updates it was in."""
    sampled_tokens: int
    """Those, and the tokens of the flat groups that were sampled among them."""


@dataclass
class Trial:
    """One run of a bundled recipe, in which each group was sampled `age` steps before the step that trains on it.

    The first `age` steps train on groups from the starting weights, which are as old as any can then be.
    """

    model: Path
    task: str
    settings: Mapping[str, object]
    """Recipe keys, which override the bundled recipe's."""
    age: int = 0
    version: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        shared = {"train.groups_per_step": GROUPS_PER_STEP, "train.kl_budget": 0}
        self.recipe = build_recipe({**read_recipe(self.task), **shared, **self.settings})
        environment = load_environment(self.recipe.env)
        self._load(environment)
        self.prompts = self.prompt_stream(list(environment.generate(False, self.recipe.seed)))
        self.held_out = list(environment.generate(True, 0))[:HELD_OUT_PROMPTS]
        self._ready: deque[tuple[TextGroup, int]] = deque()
        """Useful groups, oldest first, each with the tokens that were sampled to get it."""
        self._unused: list[tuple[int, Prompt]] = []
        self._useful_share = 0.5
        self.trained_tokens = 0
        self.sampled_tokens = 0

    def run(self, most_steps: int) -> Outcome:
        """Train until the held-out score reaches the target, or for `most_steps`."""
        reached = False
        while not reached and self.version < most_steps:
            self.step()
            reached = self.version * self.recipe.train.reuse % SCORE_EVERY == 0 and self.reaches_target()
        return Outcome(reached, self.version, self.trained_tokens, self.sampled_tokens)

    def step(self) -> StepReport:
        """Sample as far ahead as the age asks, train on the oldest groups, and give the engine the new weights."""
        size = self.recipe.train.groups_per_step
        self._ready += self.useful_groups((self.age + 1) * size - len(self._ready))
        groups, costs = zip(*(self._ready.popleft() for _ in range(size)), strict=True)
        self.trained_tokens += sum(group.experience.steps for group in groups)
        self.sampled_tokens += sum(costs)
        report = self.train_on(list(groups))
        self.version += 1
        for name, bits in self.learner.weights():
            self.worker.engine.write(Patch(name, None, bits.reshape(-1)))
        return report

    def train_on(self, groups: list[TextGroup]) -> StepReport:
        return self.learner.step(groups, self.version, self.version, lambda: None)

    def prompt_stream(self, rows: list[Prompt]) -> Iterator[tuple[int, Prompt]]:
        while True:
            yield from enumerate(rows)

    def intake(self, group: TextGroup) -> TextGroup:
        """Return the part of a group that counts as sampled."""
        return group

    def useful_groups(self, count: int) -> list[tuple[TextGroup, int]]:
        """Sample until `count` groups are not flat. Returns each with its tokens and those of the flat ones before it.

        Prompts are sampled several at once, for speed. Those after the last that was needed go back as if unsampled.
        """
        found: list[tuple[TextGroup, int]] = []
        cost = 0
        while len(found) < count:
            wanted = min(8, math.ceil((count - len(found)) / max(self._useful_share, 0.1)))
            prompts = [self._unused.pop(0) if self._unused else next(self.prompts) for _ in range(wanted)]
            for group in self.sample(prompts):
                if len(found) == count:
                    self._unused.append((group.prompt_id, group.prompt))
                    continue
                experience = self.intake(group).experience
                cost += experience.steps
                self._useful_share += (experience.useful - self._useful_share) / 16
                if experience.useful:
                    found.append((group, cost))
                    cost = 0
        return found

    def reaches_target(self) -> bool:
        """Whether the greedy score on the held-out prompts is at the target. It stops once it cannot be."""
        allowed = round((1 - TARGET) * len(self.held_out), 6)
        rewards: dict[int, float] = {}
        while len(rewards) < len(self.held_out) and (missed := len(rewards) - sum(rewards.values())) <= allowed:
            numbers = range(len(rewards), len(self.held_out))[: int(allowed - missed) + 6]
            tasks = [self.worker.task(number, self.held_out[number], 1, 0) for number in numbers]
            rewards |= {each.task.lease: each.rows[0].result.grade.reward for each in self.worker.play(tasks, 0.0)}
        # The prompts that were missed are likely to be missed again, so the next check begins with them.
        order = sorted(range(len(self.held_out)), key=lambda number: rewards.get(number, 0.5))
        self.held_out = [self.held_out[number] for number in order]
        return len(rewards) - sum(rewards.values()) <= allowed

    def sample(self, prompts: list[tuple[int, Prompt]]) -> list[TextGroup]:
        """Sample one group for each prompt, with the engine's present weights."""
        rollout = self.recipe.rollout
        tasks = [
            self.worker.task(lease, row, rollout.group_size, self.recipe.seed << 40 | self.version << 20 | number)
            for lease, (number, row) in enumerate(prompts)
        ]
        played = {each.task.lease: each for each in self.worker.play(tasks, rollout.temperature)}
        groups = []
        for (number, row), task in zip(prompts, tasks, strict=True):
            samples = unpack_samples(*make_record(played[task.lease], ""))
            groups.append(Group(number, row, Completions(task.tokens, samples), self.version, "trial", task.lease))
        return groups

    def _load(self, environment) -> None:
        os.environ["RUSSET_ENGINE"] = "torch"
        rollout = self.recipe.rollout
        with tempfile.TemporaryDirectory() as scratch:
            self.worker = Standalone(model_in(self.model, Path(scratch)), environment, rollout.max_new_tokens, False)
            vocabulary = self.worker.token_env.bounds.vocabulary
            network = Network.pretrained(self.model, vocabulary, torch.device("cpu"), "auto")
            policy = Policy(network, self.recipe.train, rollout.temperature, rollout.max_new_tokens)
        self.learner = TextLearner(policy, None, self.recipe.train)
