"""Evaluations, which are answered at one version while training goes on."""

import pytest

from benchmarks.virtual_fleet import FleetRun, Machine
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.producers.dispatch.planner import ARRIVAL_SECONDS
from russet.queues.compatibility import PINNING
from tests.support.dispatch import VirtualRun
from tests.support.messages import PAYLOAD


def begin_evaluation(run, names):
    version = run.window.head
    prompts = [({"id": name}, PAYLOAD) for name in names]
    evaluation = run.dispatcher.leases.evaluations[version] = EvaluationLedger(version, prompts, 100)
    return evaluation


def pinned(run):
    return run.dispatcher.leases.pinned_version(run.window.head)


def test_evaluation_goes_first_to_workers_at_its_version_and_is_outside_the_counts():
    run = VirtualRun(staleness=5)
    behind = run.worker("behind", 1)
    run.window.move_head(1)
    current = run.worker("current", 1)
    evaluation = begin_evaluation(run, "xy")
    run.turn()
    assert (current.prompts, behind.prompts) == (["x", "y"], [0])
    current.finish(), current.finish(first_version=0)
    assert (len(evaluation.groups), run.verdicts, run.ledger.counts().in_flight) == (1, ["wrong_spec"], 1)


def test_the_fleet_is_let_go_once_every_prompt_has_reached_a_worker_that_keeps_its_weights():
    run = VirtualRun()
    worker = run.worker(groups=1, features=[PINNING])
    begin_evaluation(run, "vwxyz")
    run.turn()
    assert (worker.prompts, pinned(run)) == (list("vw"), 0)
    run.window.move_head(1)
    run.turn()
    assert (worker.prompts, pinned(run)) == (list("vwxyz"), 0)
    worker.beat()
    assert pinned(run) is None


def stranded_run():
    """Return a run with evaluations at versions 1 and 2, and its two workers, which hold 0. The first has no route."""
    run = VirtualRun()
    first, second = (run.worker(name, features=[PINNING]) for name in "ab")
    for version in (1, 2):
        run.window.move_head(version)
        begin_evaluation(run, "xy")
    run.window.move_head(3)
    assert pinned(run) == 1
    run.now += 11
    first.beat(needs_anchor=True)
    assert pinned(run) == 1
    first.beat()  # It is trying the damaged delta again.
    return run, second


PAUSED = {"slots": 0, "problem": "it is on battery power"}


@pytest.mark.parametrize("second", [{"needs_anchor": True}, PAUSED, PAUSED | {"version": 1}])
def test_an_evaluation_whose_version_no_worker_can_load_is_given_up_and_the_next_is_not(second):
    run, worker = stranded_run()
    worker.beat(**second)
    assert (pinned(run), pinned(run), run.dispatcher.leases.evaluations[1].is_over(run.now)) == (2, 2, True)


@pytest.mark.parametrize("second", [{"slots": 0, "version": None}, {"version": 1}])
def test_it_is_not_given_up_while_a_worker_is_loading_or_holds_the_version(second):
    run, worker = stranded_run()
    worker.beat(**second)
    assert pinned(run) == 1


def test_a_first_release_worker_is_asked_only_if_no_other_can_be_and_keeps_the_fleet_back():
    run = VirtualRun()
    old = run.worker("old")
    begin_evaluation(run, "x")
    run.turn()
    run.window.move_head(1)
    old.beat()
    assert pinned(run) == 0
    old.finish("x")
    assert pinned(run) is None

    old.version = 1
    old.beat()
    new = run.worker("new", features=[PINNING])
    begin_evaluation(run, "yz")
    run.turn()
    assert new.prompts[:2] == ["y", "z"]


def test_an_evaluation_whose_worker_is_lost_after_the_fleet_moved_on_ends_with_what_it_has():
    run = VirtualRun()
    worker = run.worker(features=[PINNING])
    evaluation = begin_evaluation(run, "xy")
    run.turn()
    run.window.move_head(1)
    worker.finish("x")
    worker.beat()
    assert (pinned(run), evaluation.is_over(run.now)) == (None, False)
    worker.beat(leaving=True)
    assert (evaluation.is_over(run.now), len(evaluation.groups)) == (True, 1)


def test_on_a_slow_fleet_every_held_out_prompt_is_answered_and_training_goes_on_meanwhile():
    machines = [Machine(40, 8), Machine(60, 8), Machine(200, 4)]
    run = FleetRun(machines, 8, lambda age: 1e-5 * age, seed=0, evaluate=True)
    run.run(1500)
    assert set(run.held_out_answers) == {200}
    assert len(run.held_out_answers) >= 2
    assert (run.fleet.work.withdrawn, run.fleet.dropped.total()) == (0, 0)
    assert max(run.steps_during_evaluations) > 0


def publish(run):
    run.window.taken += 1
    run.window.move_head(run.window.head + 1)


@pytest.mark.parametrize("problem", [None, "it cannot download the weights"])
def test_a_worker_that_never_loads_the_version_does_not_keep_first_release_workers_from_answering(problem):
    run = VirtualRun(staleness=2)
    run.worker("stuck", features=[PINNING]).beat(problem=problem)
    publish(run)
    old = run.worker("old")
    begin_evaluation(run, "x")
    if not problem:
        publish(run)
    run.turn()
    assert "x" in old.prompts


@pytest.mark.parametrize(("arriving", "shares"), [(4, [10, 10, 10, 10]), (2, [20, 20, 0, 0])])
def test_the_first_worker_to_load_an_overtaken_version_is_not_given_the_whole_evaluation(arriving, shares):
    run = VirtualRun(prompts=0, staleness=2, worker_timeout=1000)
    workers = [run.worker(name, groups=1, features=[PINNING]) for name in "abcd"]
    publish(run)
    begin_evaluation(run, range(40))
    publish(run)
    for worker in workers[:arriving]:
        worker.version = 1
        worker.beat()
        run.turn(5)
    run.turn(ARRIVAL_SECONDS)
    assert [len(worker.tasks) for worker in workers] == shares


@pytest.mark.parametrize("claim", [{"last_job": 0}, {"holding": {}}])
def test_a_worker_that_denies_getting_held_out_prompts_does_not_keep_the_fleet_back(claim):
    run = VirtualRun(prompts=0)
    liar = run.worker("eve.mac", features=[PINNING])
    honest = run.worker("honest", features=[PINNING])
    begin_evaluation(run, "xy")
    publish(run)
    for _ in range(3):
        run.turn(1)
        liar.beat(**claim)
        honest.beat()
    assert pinned(run) is None
