"""What goes on while a group is stuck in the environment."""

import pytest

from russet.producers.dispatch.mixed_ledger import MixedLedger, MixedSnapshot
from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.producers.dispatch.stuck import MAX_STUCK
from russet.queues.tasks import ONLY_TASK
from russet.queues.verdicts import Verdict
from tests.support.graded import GradedRun
from tests.support.messages import PAYLOAD


@pytest.mark.parametrize("staleness", [0, 2, None])
def test_stuck_leases_hold_up_nothing_and_stay_out_until_they_fail(staleness):
    run = GradedRun(21, workers=(), staleness=staleness)
    worker = run.worker(groups=2)
    run.turn()
    stuck = list(worker.tasks)
    for _ in range(60):
        worker.beat(stuck=stuck)
        run.turn(0.1, trainer_waiting=True)
        for prompt in [each for each in worker.prompts if each > 1]:
            worker.finish(prompt)
        run.step(worker)
    assert sorted(run.history) == list(range(2, 21))
    assert list(worker.tasks) == stuck
    for prompt in (0, 1):
        worker.finish(prompt, failure=Verdict.ENV_ERROR, detail="it took over 300 s")
    assert run.play(5).failed == 2


def test_a_prompt_that_is_only_slow_to_grade_is_waited_for_the_next_time():
    run = GradedRun(workers=(), staleness=0)
    worker = run.worker(groups=3)
    for expected in (True, False):
        run.turn(trainer_waiting=True)
        (lease,) = (lease for lease, task in worker.tasks.items() if task.prompt["id"] == 0)
        worker.beat(stuck=[lease])
        run.turn(trainer_waiting=True)
        for prompt in [each for each in worker.prompts if each][:2]:
            worker.finish(prompt)
        assert bool(run.step(worker)) == expected
        worker.finish(0)
    run.step(worker)
    assert 0 in run.history


def test_a_lender_that_calls_every_lease_stuck_gets_few_more_and_loses_them():
    run = GradedRun(workers=(), max_hold=700)
    lender = run.worker("ada.1", groups=2)
    for _ in range(69):
        lender.beat(stuck=list(lender.tasks))
        run.turn(10)
    first = set(lender.tasks)
    assert len(first) == MAX_STUCK + 2
    for _ in range(12):
        lender.beat()
        run.turn(10)
    assert len(first & set(lender.tasks)) <= 2


def test_a_prompt_that_hangs_on_every_lender_fails_though_no_timeout_is_reported():
    run = GradedRun(5, workers=(), max_hold=700, max_attempts=2)
    lender = run.worker("ada.1", groups=2)
    for _ in range(300):
        lender.beat(stuck=[lease for lease, task in lender.tasks.items() if task.prompt["id"] == 0])
        run.turn(10, trainer_waiting=True)
        for prompt in [each for each in lender.prompts if each]:
            lender.finish(prompt)
        run.step(lender)
    assert [(row["id"], row["attempts"]) for row in run.ledger.failures] == [(0, 2)]
    assert "queue.max_hold" in run.ledger.failures[0]["reason"]


def test_a_lenders_long_group_is_not_given_up_for_being_stuck_briefly():
    run = GradedRun(workers=(), max_hold=700)
    lender = run.worker("ada.1", groups=1)
    run.turn()
    (lease,) = lender.tasks
    for steps in range(100):
        lender.beat(progress={lease: steps}, stuck=[lease] * (steps > 90))
        run.turn(10)
    assert (lease in lender.tasks, run.attempts()) == (True, 0)


def test_a_lenders_long_group_that_went_stale_while_stuck_loses_no_attempt():
    run = GradedRun(workers=(), max_hold=700, max_attempts=3)
    lender = run.worker("ada.1", groups=1)
    run.turn()
    (lease,) = lender.tasks
    lender.beat(progress={lease: 1}, stuck=[lease])
    run.window.taken += 3
    run.window.move_head(3)
    for steps in range(2, 100):
        lender.beat(progress={lease: steps})
        run.turn(10)
        if lease not in lender.tasks:
            break
    assert (lease in lender.tasks, run.attempts()) == (False, 0)
    lender.beat(version=3)
    run.turn(10)
    (again,) = (lease for lease, task in lender.tasks.items() if task.prompt["id"] == 0)
    lender.beat(stuck=[again])
    assert not run.ledger.excused


def test_a_stuck_group_that_samples_again_is_waited_for_again():
    run = GradedRun(workers=(), staleness=0)
    worker = run.worker(groups=3)
    run.turn(trainer_waiting=True)
    lease = min(worker.tasks)
    worker.beat(stuck=[lease], progress={lease: 10})
    run.turn(trainer_waiting=True)
    worker.beat(progress={lease: 20})
    assert run.ledger.outstanding == len(worker.tasks)
    for prompt in worker.prompts[1:3]:
        worker.finish(prompt)
    assert not run.step()
    worker.finish(0)
    run.step()
    assert 0 in run.history


def test_a_mixed_task_counts_again_on_a_prompt_that_it_had_excused():
    ledger = MixedLedger(MixedSnapshot(), {ONLY_TASK: 1.0}, [(ONLY_TASK, range(1))])
    ledger.lease(prompt := PendingPrompt(0, {}, PAYLOAD))
    ledger.excuse(prompt)
    assert ledger.places(ONLY_TASK, 2) == 0
    ledger.expect(prompt)
    assert (ledger.places(ONLY_TASK, 2), ledger.task_summaries()[ONLY_TASK].prompts.in_flight) == (1, 1)
