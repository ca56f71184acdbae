"""Which losses of a worker cost its prompts an attempt."""

import pytest

from russet.queues.connection import TIMEOUT
from tests.support.dispatch import VirtualRun


def fall_silent(run, worker):
    """Lease the one prompt to the worker, and let the worker time out."""
    worker.tasks = {}
    worker.beat()
    run.turn()
    assert worker.prompts == [0]
    run.turn(31)


def test_a_worker_that_was_only_out_of_touch_costs_no_attempt():
    run = VirtualRun(prompts=1)
    worker = run.worker()
    fall_silent(run, worker)
    assert run.ledger.snapshot().unsettled == {0: (1, 1)}
    worker.beat()
    worker.beat()
    assert run.ledger.snapshot().unsettled == {0: (0, 0)}


def test_a_silent_worker_that_comes_back_as_a_new_process_costs_an_attempt():
    run = VirtualRun(prompts=1)
    worker = run.worker()
    fall_silent(run, worker)
    worker.restart()
    run.turn(31)
    worker.tasks = {}
    worker.beat()
    assert run.ledger.snapshot().unsettled == {0: (1, 1)}


def test_a_prompt_that_freezes_its_worker_every_time_fails_in_the_end():
    run = VirtualRun(prompts=1, max_attempts=3)
    worker = run.worker()
    for _ in range(6):
        assert not run.ledger.failures
        fall_silent(run, worker)
    assert [row["reason"] for row in run.ledger.failures] == ["the worker was silent for 30 s"]


def test_a_short_timeout_does_not_fail_a_prompt_for_what_may_be_an_outage():
    run = VirtualRun(prompts=1, max_attempts=1, worker_timeout=2)
    run.worker()
    run.turn()
    run.turn(TIMEOUT + 1)
    assert (len(run.ledger.leased), run.ledger.failures) == (1, [])
    run.turn(5)
    assert [row["reason"] for row in run.ledger.failures] == ["the worker was silent for 15 s"]


@pytest.mark.parametrize("leaving", [False, True])
def test_a_late_heartbeat_from_a_workers_last_process_costs_the_next_ones_prompts_nothing(leaving):
    run = VirtualRun()
    worker = run.worker(groups=2)
    late = run.fleet.workers["a"].heartbeat.model_copy(update={"leaving": leaving})
    worker.restart()
    run.turn()
    run.dispatcher.on_heartbeat(late, run.now)
    worker.beat()
    worker.finish()
    assert (run.attempts(), len(run.ledger.buffered), run.ledger.outstanding) == (0, 1, 1)


def test_a_live_process_that_was_taken_for_the_last_one_is_heard_again():
    run = VirtualRun()
    worker = run.worker(groups=2)
    run.dispatcher.on_heartbeat(run.fleet.workers["a"].heartbeat.model_copy(update={"boot": "dead"}), run.now)
    for _ in range(12):
        worker.beat()
        run.turn(1)
    assert worker.prompts == [0, 1]
