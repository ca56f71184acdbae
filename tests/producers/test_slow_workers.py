"""Waiting for slow groups, turning away workers that are too slow, and accounting for their tokens."""

import pytest

from benchmarks.fleet import figures
from benchmarks.virtual_fleet import FleetRun, Machine
from tests.support.dispatch import VirtualRun
from tests.support.graded import NO_PACKAGE, GradedMix, GradedRun, fail
from tests.support.messages import SPEC, record, sample


def about_to_overtake(**queue):
    """`slow` holds the first prompt, from version 0. The next batch is the last that it could join, and is full."""
    run = VirtualRun(**queue)
    slow = run.worker("slow", groups=1)
    run.turn()
    slow.beat(progress={})
    fast = run.worker("fast")
    run.turn()
    fast.finish(), fast.finish()
    assert run.step(fast)
    run.turn()
    fast.finish(), fast.finish()
    return run, slow, fast


def wait(run, seconds, advancing):
    """Let time pass with every worker heard from. `advancing` gains a token a second."""
    for _ in range(seconds):
        run.turn(1)
        for worker in run.workers.values():
            worker.beat(progress=dict.fromkeys(worker.tasks, int(run.now)) if worker is advancing else {})


def test_the_trainer_holds_its_step_for_a_group_that_is_making_progress():
    run, slow, _ = about_to_overtake()
    wait(run, 600, advancing=slow)
    assert (run.step(), run.dispatcher.awaited) == (None, {"slow"})
    slow.finish()
    assert run.step().groups[0].worker == "slow"
    assert (run.fleet.work.withdrawn, run.fleet.dropped.total()) == (0, 0)


def test_a_hung_group_holds_nobody_up_though_its_worker_is_heard_from():
    run, slow, _ = about_to_overtake()
    assert run.step() is None
    wait(run, 11, advancing=None)
    assert run.step()
    run.turn()
    assert "had stood still" in slow.told[0]


def test_a_worker_that_reports_no_progress_is_waited_for_while_its_pulse_moves():
    run, slow, _ = about_to_overtake()
    for stalled in (False, True):
        for _ in range(20):
            run.turn(1)
            slow.beat(stalled)
        assert bool(run.step()) == stalled


@pytest.mark.parametrize("max_hold", [0, 60])
def test_no_group_is_waited_for_past_max_hold(max_hold):
    run, slow, _ = about_to_overtake(max_hold=max_hold)
    while not run.step():
        wait(run, 1, advancing=slow)
    assert run.now == max_hold


def test_a_prompt_that_takes_longer_than_max_hold_is_trained_in_the_end():
    run = VirtualRun(prompts=10_000, max_hold=10)
    workers = [run.worker(name, groups=2) for name in "ab"]
    began = {}
    while 0 not in run.history and run.now < 1000:
        run.turn(1)
        for worker in workers:
            for lease, task in list(worker.tasks.items()):
                if task.prompt["id"] or run.now - began.setdefault(lease, run.now) >= 35:
                    worker.finish(task.prompt["id"])
            worker.beat()
        run.step(*workers)
    assert 0 in run.history
    assert len(began) == 3


def test_tokens_are_counted_by_fate_for_each_worker_and_length():
    run, slow, fast = about_to_overtake()
    slow.beat(progress=dict.fromkeys(slow.tasks, 8))
    fast.finish(flat=True)
    run.turn(11)
    assert run.step()
    run.turn()
    by_worker = {name: worker.totals.tokens_by_fate for name, worker in run.fleet.workers.items()}
    assert by_worker == {"slow": {"withdrawn": 8}, "fast": {"trained": 16, "flat": 4}}
    assert run.fleet.work.tokens_by_length == {"2": {"trained": 16, "flat": 4}, "4": {"withdrawn": 8}}


def simulate(machines, seconds, **options):
    run = FleetRun(machines, 8, lambda age: 1e-5 * age, seed=0, **options)
    run.run(seconds)
    return run


def test_at_the_defaults_workers_ten_times_apart_lose_nothing():
    result = figures(simulate([Machine(30, 8), Machine(300, 2), Machine(300, 1)], 1200))
    assert (result["lost"], result["most_issues"], result["longest_tenth"]) == (0, 1, 1)
    assert result["least_worker"] > 0.95
    assert result["oldest"] > 16


def test_a_worker_too_slow_for_the_bound_is_told_a_setting_that_admits_it():
    machines = [Machine(20, 8), Machine(300, 1)]
    refused = simulate(machines, 1500, max_staleness=1)
    needed = refused.fleet.workers["w1"].totals.needs_staleness
    assert not refused.workers["w1"].tasks
    assert "would admit it" in refused.workers["w1"].told[-1]
    assert f"train.max_staleness={needed} would admit it" in refused.fleet.workers["w1"].summary(0).problem
    assert set(refused.fleet.workers["w1"].totals.tokens_by_fate) <= {"trained", "flat"}

    admitted = simulate(machines, 1500, max_staleness=needed)
    assert not admitted.workers["w1"].told
    assert figures(admitted)["least_worker"] > 0.5


def steps_beside_a_lender(staleness, delivers_after):
    """Return how many of 600 turns made a step, and the run. The lender claims progress on all that it holds."""
    run = VirtualRun(prompts=10_000, per_step=4, staleness=staleness, max_hold=30)
    lender = run.worker("eve.mac", groups=1)
    honest = run.worker("honest", groups=4)
    issued_at = {}
    for turn in range(1, 601):
        run.turn(1, trainer_waiting=True)
        while honest.tasks:
            honest.finish()
        for lease in list(lender.tasks):
            age = turn - issued_at.setdefault(lease, turn)
            if age == delivers_after:
                lender.finish()
            elif age == 25:  # Just short of `max_hold`, it swaps the lease for a new one.
                del lender.tasks[lease]
        run.step(honest)
        lender.version = run.window.head
        lender.beat(progress=dict.fromkeys(lender.tasks, turn))
    return run.window.taken, run


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_lender_who_only_claims_progress_cannot_hold_the_run_lease_after_lease(staleness):
    steps, _ = steps_beside_a_lender(staleness, delivers_after=None)
    # With no staleness, each batch still waits for the lender's lease to be overdue.
    assert steps > (400 if staleness else 30)


def test_a_lender_whose_slow_groups_arrive_is_waited_for_every_time():
    _, run = steps_beside_a_lender(2, delivers_after=9)
    assert run.fleet.workers["eve.mac"].totals.receipts["trained"] > 50
    assert run.fleet.work.withdrawn == 0


def test_the_last_prompt_is_waited_for_as_a_hold_and_then_goes_to_an_idle_worker():
    run = VirtualRun(prompts=2, per_step=4, max_hold=100)
    slow = run.worker("slow", groups=1)
    fast = run.worker("fast")
    run.turn()
    fast.finish()
    while not fast.tasks and run.now < 1000:
        held = run.dispatcher.holds.active
        slow.beat(progress=dict.fromkeys(slow.tasks, int(run.now)))
        fast.beat()
        run.turn(1, trainer_waiting=True)
    assert (held, run.now, fast.prompts) == (True, 111, [0])


def test_slots_that_a_lender_only_claims_do_not_get_others_turned_away():
    run = VirtualRun(per_step=16, staleness=1, worker_timeout=1000)
    lender = run.worker("eve.mac", groups=10_000)
    other = run.worker("other", groups=1)
    run.turn()
    for worker, seconds in ((lender, 50), (other, 100)):
        run.turn(seconds)
        worker.finish()
    run.turn()
    assert other.told == []


def test_a_worker_misjudged_by_one_short_group_is_timed_again_soon():
    run = VirtualRun(prompts=10_000, staleness=0, spec=SPEC.model_copy(update={"max_new_tokens": 50}))
    unlucky = run.worker("unlucky", groups=1)
    fast = run.worker("fast", groups=1)

    def deliver(worker, length):
        lease, _ = worker.tasks.popitem()
        worker.send(record([sample([5] * length)] * 2, lease, spec=run.dispatcher.spec_digest))

    run.turn()
    run.turn(10)
    deliver(unlucky, 1)
    deliver(fast, 50)
    for _ in range(32):
        run.turn()
        run.turn(10)
        deliver(fast, 50)
        unlucky.beat()
        fast.beat()
    assert "would admit it" in unlucky.told[0]
    assert unlucky.tasks


def test_a_fast_worker_that_breaks_does_not_make_a_sound_one_too_slow():
    run = GradedRun(2000, workers=["fast", "slow"], staleness=2)
    fast, slow = run.workers.values()
    for second in range(1, 2400):
        run.wait(1)
        for worker, period in ((fast, 10), (slow, 120)):
            worker.beat(progress=dict.fromkeys(worker.tasks, second))
            for prompt in worker.prompts if second % period == 0 else []:
                fail(worker, NO_PACKAGE, prompt) if worker is fast and second > 600 else worker.finish(prompt)
        if second == 600:
            before = len(run.history)
    assert run.fleet.workers["slow"].too_slow is None
    assert len(run.history) - before > 30


def test_a_slow_worker_that_fails_one_task_of_a_mix_is_still_too_slow_for_the_other():
    run = GradedMix(workers=["fast", "slow"], staleness=2)
    fast, slow = run.workers.values()
    run.turn()
    run.fleet.workers["slow"].failing["code"] = NO_PACKAGE
    for second in range(1, 700):
        run.wait(1)
        for worker, period in ((fast, 10), (slow, 600)):
            worker.beat(progress=dict.fromkeys(worker.tasks, second))
            for prompt in [each for each in worker.prompts if second % period == 0 and (worker is fast or each >= 200)]:
                worker.finish(prompt)
    assert run.fleet.workers["slow"].failing
    assert run.fleet.workers["slow"].too_slow
