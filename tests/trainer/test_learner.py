"""One step of the text learner: the drift that it reports, and training on a batch more than once."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from russet.recipe.schema import build_recipe, read_recipe
from russet.trainer.checkpoints import Checkpoints, Manifest
from russet.trainer.ranks import Ranks
from russet.trainer.text.building import build_policy
from russet.trainer.text.learner import TextLearner
from russet.trainer.text.policy import DoesNotFit
from russet.weights.planes import digest_of
from tests.support.learners import batch, setup_for
from tests.support.messages import group, sample


@pytest.fixture
def make(tiny, tmp_path):
    def learner(checkpoint=None, **settings):
        setup = setup_for(tiny("llama"), tmp_path, **{"learning_rate": 3e-3, "max_learning_rate": 1} | settings)
        policy = build_policy(setup.model_copy(update={"checkpoint": checkpoint}), Ranks(torch.device("cpu")))
        return TextLearner(policy, None, setup.train)

    return learner


def step(learner, groups):
    return learner.step(groups, 0, 0, lambda: None)


def digest(learner):
    return digest_of(dict(learner.weights()))


def off_by(learner, prompt, offsets):
    """Return a group of two samples whose four log-probabilities are this far below the learner's own."""
    drawn = group([sample([5, 6, 7], 1.0), sample([4], 0.0)], prompt)
    parts = np.split(learner.policy.score(drawn) - np.array(offsets, np.float32), [3])
    samples = [replace(each, logprobs=part) for each, part in zip(drawn.experience.samples, parts, strict=True)]
    return group(samples, prompt)


@pytest.mark.parametrize("micro_batch_tokens", [6, 4096])
def test_drift_is_each_groups_mean_squared_log_ratio_with_outliers_clamped(make, micro_batch_tokens):
    learner = make(micro_batch_tokens=micro_batch_tokens, reuse=2)
    groups = [
        off_by(learner, [1, 9, 3, 3, 3], [0.2, -0.2, 0.4, 0]),
        off_by(learner, [1, 9], [0, 0, 0, 0]),
        off_by(learner, [1, 9, 4], [0, 0, 0, 30]),
    ]
    assert step(learner, groups).group_drift == pytest.approx([0.06, 0, 1], abs=1e-5)


def test_a_reused_batch_gives_the_weights_of_that_many_steps_and_the_report_of_the_first(make):
    reusing = make(reuse=3)
    plain = make(reuse=1)
    start = digest(reusing)
    seen = []
    report = reusing.step(batch(), 0, 0, lambda: seen.append(digest(reusing)))
    reports = [step(plain, batch()) for _ in range(3)]
    assert seen == [start]
    assert digest(reusing) == digest(plain) != start
    assert report == reports[0] != reports[2]


def test_reuse_ends_once_the_kl_budget_cuts_an_update(make):
    reusing, plain = (make(reuse=reuse, learning_rate=0.05, kl_budget=0.1) for reuse in (3, 1))
    report = step(reusing, batch())
    assert 0 < report.step_share < 1
    assert report == step(plain, batch())
    assert digest(reusing) == digest(plain)


@pytest.mark.parametrize("fault", ["not finite", "does not fit"])
def test_a_later_gradient_that_cannot_be_used_leaves_the_first_update_standing(make, fault):
    reusing = make(reuse=2)
    plain = make(reuse=1)
    hidden_states = reusing.policy.network.hidden_states

    def broken(layout):
        if fault == "does not fit":
            raise DoesNotFit("no memory")
        return hidden_states(layout) * torch.nan

    reusing.step(batch(), 0, 0, lambda: setattr(reusing.policy.network, "hidden_states", broken))
    step(plain, batch())
    assert digest(reusing) == digest(plain)
    assert all(master.grad is None for master in reusing.policy.masters.values.values())


def test_an_audit_can_go_back_across_a_step_of_several_updates(make, tmp_path):
    learner = make(reuse=3)
    policy = learner.policy
    start = digest(learner)
    learner.step(batch(), 0, 0, lambda: policy.begin_undo_entry(tmp_path / "undo", 1))
    assert policy.commit_undo_entry(1, 10) == 0
    assert digest(learner) != start
    assert policy.masters.undo_log.move_to(0)
    assert digest(learner) == start


def test_a_learner_that_reuses_batches_resumes_exactly(make, tmp_path):
    learner = make(reuse=2)
    step(learner, batch(0))
    resumed = make(Checkpoints(tmp_path / "checkpoints").save(Manifest(), learner.save), reuse=2)
    assert step(resumed, batch(1)) == step(learner, batch(1))
    assert digest(resumed) == digest(learner)


@pytest.mark.parametrize(("text", "reuse"), [("", 1), ("num_iterations: 3", 3)])
def test_a_trl_config_reuses_a_batch_as_often_as_trl_would(tmp_path, text, reuse):
    (tmp_path / "grpo.yaml").write_text(f"model_name_or_path: a/b\nenv.name: gsm8k\n{text}\n")
    assert build_recipe(read_recipe(str(tmp_path / "grpo.yaml"))).train.reuse == reuse
