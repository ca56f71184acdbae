"""The bookkeeping of the learning benchmarks' trials, on a tiny model."""

import pytest

from benchmarks import trials
from benchmarks.trials import Outcomes, Trial

SETTINGS = {"rollout.max_new_tokens": 3, "train.max_learning_rate": 1, "train.reuse": 1}


class Watched(Trial):
    """Notes the ages of each step's groups."""

    def __post_init__(self):
        super().__post_init__()
        self.ages = []

    def train_on(self, groups):
        self.ages.append({self.version - group.first_version for group in groups})
        return super().train_on(groups)


def test_groups_are_as_old_as_asked_once_the_run_is(tiny):
    trial = Watched(tiny("llama"), "quickstart", SETTINGS, age=2)
    outcome = trial.run(5)
    assert trial.ages == [{0}, {1}, {2}, {2}, {2}]
    assert outcome.bounds == [2] * 5
    assert 0 < outcome.trained_tokens <= outcome.sampled_tokens


def test_a_high_learning_rate_narrows_the_adaptive_bound_and_stale_groups_are_dropped(tiny):
    settings = SETTINGS | {"train.learning_rate": 0.03, "train.max_staleness": None}
    trial = Watched(tiny("llama"), "quickstart", settings, age=8)
    for _ in range(7):
        trial.step()
    assert trial.bound.steps == 1
    assert trial.ages == [{0}, {1}, {2}, {2}, {2}, {1}, {1}]


def test_a_kept_outcome_is_not_run_again(tiny, tmp_path, monkeypatch):
    file = tmp_path / "outcomes.jsonl"
    first = Outcomes(tiny("llama"), file).of("quickstart", SETTINGS, most_steps=1)
    monkeypatch.delattr(trials.Trial, "run")
    assert Outcomes(tiny("llama"), file).of("quickstart", SETTINGS, most_steps=1) == first
    with pytest.raises(AttributeError, match="run"):
        Outcomes(tiny("llama"), file).of("quickstart", SETTINGS | {"seed": 1}, most_steps=1)
