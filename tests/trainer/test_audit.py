"""Verdicts on groups of every age, from a real engine that updates its weights while it decodes."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from russet.consumers.text.engines.choice import load_engine
from russet.consumers.text.episodes import play_group
from russet.environments.chat import Tokenizer
from russet.environments.protocol import Environment, Grade
from russet.environments.token_env import TokenEnv, TokenLimits
from russet.producers.dispatch.staleness import WIDEST
from russet.queues.verdicts import Rejected
from russet.trainer.text import audit
from russet.trainer.text.audit import Auditor
from russet.weights.planes import WeightFormat, digest_of
from tests.support.aged import altered, sample_across, unmarked
from tests.support.decoding import task
from tests.support.learners import batch, learner_for, step
from tests.support.messages import SPEC, group, sample
from tests.support.tiny import reference_logprobs

AGE = 10
LENGTH = 24


class FoxFirst(Environment):
    def grade(self, prompt, completion):
        return Grade(float(completion.startswith("fox")))


class Trained:
    """A tiny policy with its auditor, and every version that it has published."""

    def __init__(self, model, folder, max_staleness=None):
        self.folder = folder
        self.policy = learner_for(model, folder)
        self.token_env = TokenEnv(FoxFirst(), Tokenizer(model), TokenLimits(13, 64, {2}))
        spec = SPEC.model_copy(update={"max_new_tokens": LENGTH})
        self.auditor = Auditor(self.policy, spec, self.token_env, folder / "undo", max_staleness)
        self.auditor.after_update(0)
        self.planes = [dict(self.policy.plane())]

    def train(self, steps, rate=1e-3, verified=True):
        for _ in range(steps):
            if verified:
                self.auditor.before_update()
            step(self.policy, batch(), rate)
            self.auditor.after_update(len(self.planes))
            self.planes.append(dict(self.policy.plane()))
        return self

    def sample(self, versions, count=1, really=None):
        """Return groups that claim to span `versions`. With `really`, that plane draws all of their tokens."""
        engine = load_engine("torch", self.folder / "description", 13, WeightFormat())
        tasks = [task(lease, [1, 9, 3 + lease], samples=8, length=LENGTH) for lease in range(count)]
        planes = {version: really or self.planes[version] for version in versions}
        return sample_across(engine, partial(play_group, self.token_env), tasks, planes, passes=2)

    def verdicts(self, groups):
        return [each.verdict if isinstance(each, Rejected) else each for each in self.auditor.check(groups)]


@pytest.fixture
def fresh(tiny, tmp_path):
    return Trained(tiny("llama"), tmp_path)


@pytest.fixture(scope="module")
def moved(tiny, tmp_path_factory):
    return Trained(tiny("llama"), tmp_path_factory.mktemp("moved")).train(AGE)


@pytest.mark.parametrize(
    ("verdict", "changes"),
    [
        ("bad_reward", {"reward": lambda each: 1.0}),
        ("bad_logprobs", {"logprobs": lambda each: each.logprobs - 0.2}),
        ("env_error", {"reward": lambda each: 0.0, "outcome": lambda each: "timeout"}),
        ("bad_reward", {"reward": lambda each: 1.0, "outcome": lambda each: "timeout"}),
        ("malformed", {"mask": lambda each: np.array([False, True, True])}),
    ],
)
def test_a_false_claim_is_rejected_and_rounding_is_not(tiny, fresh, verdict, changes):
    drawn = [[5, 6, 2], [7, 8, 2], [3, 3, 2]]
    honest = group(
        [sample(each, float(each[0] == 5), reference_logprobs(tiny("llama"), [1, 9, 3], each)) for each in drawn]
    )
    rounded = altered(honest, logprobs=lambda each: each.logprobs - 0.05)
    assert fresh.verdicts([rounded, altered(honest, **changes)]) == [True, verdict]


@pytest.mark.parametrize("versions", [[0], [0, 1, 2, 3], range(AGE + 1)], ids=str)
def test_old_honest_groups_pass_conclusively_though_the_present_weights_would_fail_them(moved, versions):
    groups = moved.sample(versions, count=8)
    assert {each.first_version for each in groups} == {0}
    assert max(each.experience.last_version for each in groups) == versions[-1]
    assert moved.verdicts(groups) == [True] * 8
    assert digest_of(dict(moved.policy.plane())) == digest_of(moved.planes[AGE])
    claiming_to_be_fresh = [replace(each, first_version=AGE) for each in groups]
    assert moved.verdicts(claiming_to_be_fresh) == ["bad_logprobs"] * 8


@pytest.mark.parametrize("versions", [[0], [0, 1, 2, 3], range(AGE + 1)], ids=str)
def test_old_honest_groups_with_no_marks_pass_conclusively_unless_their_versions_differ_widely(moved, versions):
    verdicts = moved.verdicts([unmarked(each) for each in moved.sample(versions, count=8)])
    assert set(verdicts) == {len(versions) <= 4}


@pytest.mark.parametrize("versions", [[0], [0, 1, 2, 3]], ids=str)
@pytest.mark.parametrize("marks", [True, False])
def test_old_groups_with_forged_log_probabilities_or_from_other_weights_are_all_caught(moved, versions, marks):
    rng = np.random.default_rng(0)
    honest = moved.sample(versions, count=8)
    shuffled = {name: rng.permutation(bits) for name, bits in moved.planes[0].items()}
    lies = {
        "shifted": [altered(each, logprobs=lambda s: s.logprobs - (0.2 if marks else 0.4)) for each in honest],
        "uniform": [altered(each, logprobs=lambda s: np.full_like(s.logprobs, -np.log(13))) for each in honest],
        "another model": moved.sample(versions, count=8, really=shuffled),
        "another version": moved.sample(versions, count=8, really=moved.planes[AGE]),
    }
    for name, groups in lies.items():
        assert set(moved.verdicts(groups if marks else [*map(unmarked, groups)])) == {"bad_logprobs"}, name


def test_claiming_a_long_span_with_no_marks_does_not_hide_false_first_tokens(moved):
    def first_forged(each):
        return each.logprobs - 0.6 * (np.arange(len(each.logprobs)) == 0).astype(np.float32)

    (honest,) = map(unmarked, moved.sample(range(AGE + 1)))
    (rejected,) = moved.auditor.check([altered(honest, logprobs=first_forged)])
    assert "first tokens'" in rejected.detail


def test_limits_on_tokens_and_memory_divide_the_work_and_change_no_verdict(moved, monkeypatch):
    honest = moved.sample([0, 2, 4], count=2) + moved.sample([5, 6], count=2)
    forged = altered(honest[0], logprobs=lambda each: each.logprobs - 0.2)
    sweeps = []
    replay = moved.policy.replay
    monkeypatch.setattr(moved.policy, "replay", lambda replays: sweeps.append(replays) or replay(replays))
    assert moved.verdicts([*honest, forged]) == [True] * 4 + ["bad_logprobs"]
    assert [len(each) for each in sweeps] == [5 * 8]

    sweeps.clear()
    monkeypatch.setattr(audit, "GROUP_TOKENS", 1)
    monkeypatch.setattr(audit, "SWEEP_BYTES", 1)
    assert moved.verdicts([*honest, forged]) == [True] * 4 + ["bad_logprobs"]
    assert [len(each) for each in sweeps] == [1] * 5


def test_a_busy_trainer_pauses_its_audits_in_proportion_to_how_far_back_they_went(fresh):
    fresh.train(16)
    fresh.auditor.check(fresh.sample([9]))
    assert fresh.auditor.due
    fresh.auditor.check(fresh.sample([0]))
    assert [fresh.auditor.due, fresh.train(1).auditor.due, fresh.train(1).auditor.due] == [False, False, True]


def test_a_group_older_than_the_log_is_stale_from_an_invite_and_inconclusive_from_the_operator(tiny, tmp_path):
    trained = Trained(tiny("llama"), tmp_path, max_staleness=1).train(5)
    (too_old,), (just_kept,) = trained.sample([1, 2]), trained.sample([2, 3])
    assert trained.verdicts([too_old, replace(too_old, worker="own"), just_kept]) == ["stale", False, True]
    assert trained.verdicts([altered(too_old, reward=lambda _: 7.0)]) == ["bad_reward"]
    assert sorted(path.name for path in (tmp_path / "undo" / "0").iterdir()) == ["3", "4", "5"]


def test_the_log_is_kept_for_as_long_as_an_adaptive_bound_can_admit_a_group():
    assert audit.ADAPTIVE_MAX_AGE >= WIDEST


def test_a_run_keeps_a_log_only_while_it_is_verified(fresh):
    fresh.train(2, verified=False)
    assert not (fresh.folder / "undo").exists()
    fresh.train(2)
    assert fresh.verdicts(fresh.sample([1]) + fresh.sample([2])) == ["stale", True]
    fresh.train(1, verified=False)
    assert list((fresh.folder / "undo" / "0").iterdir()) == []


@pytest.mark.parametrize("fault", ["deleted", "emptied", "flipped", "no memory"])
def test_an_audit_that_cannot_be_finished_accuses_nobody_and_leaves_the_weights_whole(fresh, fault, monkeypatch):
    def fail(*_):
        raise MemoryError

    groups = fresh.train(3).sample([0, 1])
    entry = fresh.folder / "undo" / "0" / "2"
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    with monkeypatch.context() as patch:
        if fault == "no memory":
            patch.setattr(fresh.policy.network, "hidden_states", fail)
        elif fault == "deleted":
            shutil.rmtree(fresh.folder / "undo")
        else:
            entry.write_bytes(data if fault == "flipped" else b"")
        assert fresh.verdicts(groups) == ["stale"]
    assert digest_of(dict(fresh.policy.plane())) == digest_of(fresh.planes[3])
    assert fresh.train(2).verdicts(fresh.sample([3, 4])) == [True]
