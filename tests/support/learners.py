"""Learners built as a run builds them, and batches for them."""

import numpy as np
import torch

from russet.models.source import write_description
from russet.trainer.config import TrainSection
from russet.trainer.ranks import Ranks
from russet.trainer.text.building import PolicySetup, build_policy, write_base
from russet.trainer.text.replay import Replay
from russet.weights.planes import WeightFormat
from tests.support.messages import group, sample

RATE = 3e-3
REPLAY = Replay([1, 9, 3], [4, 5, 6, 7, 8, 9], [True] * 6, [(0, 0), (3, 1)])
"""A sample whose first half is from version 0, and whose second is from version 1."""


def setup_for(model, folder, plane="bf16", **settings):
    config = TrainSection(**{"kl_budget": 0, "max_grad_norm": 1e9} | settings)
    weight_format, base = WeightFormat(plane, config.lora_rank, config.alpha), None
    write_description(model, folder / "description")
    if config.lora_rank or config.kl_penalty:
        write_base(model, weight_format, base := folder / "base")
    fields = {"vocabulary": 13, "temperature": 1.0, "max_new_tokens": 12, "seed": 0, "checkpoint": None}
    return PolicySetup(
        description=folder / "description", model=model, base=base, weight_format=weight_format, train=config, **fields
    )


def learner_for(model, folder, device="cpu", **settings):
    return build_policy(setup_for(model, folder, **settings), Ranks(torch.device(device)))


def batch(seed=0, groups=3):
    rng = np.random.default_rng(seed)

    def drawn(reward):
        length = rng.integers(3, 12)
        mask = np.arange(length) != rng.integers(1, length + 3)
        return sample(
            rng.integers(3, 13, length), reward, rng.uniform(-3, -2, length), mask=mask | (np.arange(length) == 0)
        )

    return [group([drawn(reward) for reward in (1.0, 0.0, 0.5, 0.5)], [1, 9, 3 + number]) for number in range(groups)]


def step(learner, groups, rate=RATE):
    gradient = learner.backward(groups)
    return gradient, learner.update(rate)


def logged_step(learner, folder, version, groups, rate=RATE):
    """Take the step that makes `version`, as a verified run does. Also returns the oldest version within reach."""
    learner.begin_undo_entry(folder / "undo", version)
    return *step(learner, groups, rate), learner.commit_undo_entry(version, 100)
