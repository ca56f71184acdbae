"""The bound that follows drift, alone and in the dispatcher."""

import math

import pytest

from russet.producers.dispatch.staleness import DRIFT_LIMIT, FIRST_BOUND, NARROWEST, WIDEST, StalenessBound
from tests.support.dispatch import VirtualRun


def settled_bound(drift, steps=100):
    """Return the bound after many steps, each of whose groups is as old as the bound allows."""
    bound = StalenessBound(None)
    for _ in range(steps):
        bound.observe([(bound.steps, drift(bound.steps))] * 4)
    return bound


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("age_at_limit", [3, 10, 40, 100])
def test_the_bound_settles_near_the_age_at_which_drift_reaches_the_limit(age_at_limit, power):
    bound = settled_bound(lambda age: DRIFT_LIMIT * (age / age_at_limit) ** power)
    assert age_at_limit - 2 <= bound.steps <= age_at_limit


@pytest.mark.parametrize(("drift", "steps", "word"), [(0.0, WIDEST, "within"), (4.0, NARROWEST, "past")])
def test_the_bound_stays_in_its_range_and_says_why(drift, steps, word):
    summary = settled_bound(lambda _: drift).summary()
    assert (summary.bound, summary.drift) == (steps, drift)
    assert f"{word} the limit" in summary.reason


def test_fresh_groups_and_drift_that_is_not_a_number_prove_nothing():
    bound = StalenessBound(None)
    bound.observe([(0, 1.0)] * 8 + [(5, math.nan)] * 8)
    assert (bound.steps, bound.summary().drift) == (FIRST_BOUND, None)


def test_a_difference_between_engines_that_fresh_groups_show_too_is_not_drift():
    bound = StalenessBound(None)
    bound.observe([(0, 0.2)] * 4 + [(10, 0.2 + DRIFT_LIMIT / 4.1)] * 4)
    assert bound.steps == 20


def test_one_outlier_does_not_narrow_the_bound():
    bound = StalenessBound(None)
    bound.observe([(10, 4.0)] + [(9, DRIFT_LIMIT / 2)] * 15)
    assert bound.steps == FIRST_BOUND


def test_a_narrowed_bound_widens_again_once_the_policy_slows_down():
    bound = settled_bound(lambda _: 4.0)
    for _ in range(10):
        bound.observe([(bound.steps, 0.0)] * 4)
    assert bound.steps == WIDEST


def test_a_number_is_a_hard_bound_and_an_adaptive_one_outlasts_a_resume():
    earlier = settled_bound(lambda _: 0.0).summary()
    fixed = StalenessBound(3, earlier)
    fixed.observe([(3, 4.0)] * 8)
    assert (fixed.steps, fixed.drop_beyond) == (3, 3)
    assert StalenessBound(None, earlier).steps == WIDEST
    assert StalenessBound(None, fixed.summary()).steps == FIRST_BOUND


def test_when_the_bound_narrows_old_work_is_withdrawn_and_its_worker_is_not_blamed():
    run = VirtualRun(prompts=1000, per_step=4, staleness=None)
    slow = run.worker("slow", groups=1)
    run.turn()
    fast = run.worker("fast", groups=12)
    for drift in [0.0] * 6 + [4.0] * 6:
        run.turn(1)
        slow.beat()
        for _ in range(4):
            fast.finish()
        assert run.step(fast, drift=drift)
    assert "the staleness bound has narrowed to" in slow.told[0]
    assert run.fleet.workers["slow"].allowance == math.inf


def test_a_wide_bound_does_not_age_the_groups_of_a_trainer_that_is_the_slow_side():
    run = VirtualRun(prompts=10_000, per_step=4, staleness=None)
    worker = run.worker()
    for _ in range(50):
        run.turn(1)
        while worker.tasks:
            worker.finish()
        batch = run.step(worker)
    assert max(batch.ages) <= 3 < run.window.bound.steps
