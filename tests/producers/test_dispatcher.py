import random
from collections import Counter

import pytest

from russet.producers.dispatch.evaluation import Evaluation
from russet.producers.dispatch.ledger import LedgerSnapshot
from russet.queues.verdicts import Rejected, Verdict
from tests.support.dispatch import Bench


def started(groups=100, **options):
    bench = Bench(**options)
    worker = bench.worker(groups=groups)
    bench.turn()
    return bench, worker


@pytest.mark.parametrize(("step", "version"), [(0, 0), (50, 50), (50, 57)])
def test_no_more_is_out_than_the_window_holds_on_a_fresh_start_or_a_resume(step, version):
    assert started(per_step=4, staleness=2, step=step, version=version)[1].prompts == list(range(12))


def test_a_worker_gets_no_more_than_its_slots_and_a_short_line_is_shared():
    bench = Bench(prompts=5, per_step=8)
    small, large, other = bench.worker("small", 1), bench.worker("large"), bench.worker("other")
    bench.turn()
    assert [len(worker.tasks) for worker in (small, large, other)] == [1, 2, 2]


@pytest.mark.parametrize("state", [{"spec": "other"}, {"version": None}, {"version": 3}, {"leaving": True}])
def test_a_worker_without_the_runs_spec_and_weights_gets_nothing(state):
    bench = Bench(version=5)
    bench.worker().beat(**state)
    bench.turn()
    assert not bench.ledger.leased


def test_a_flat_group_frees_its_place_at_once_and_a_useful_one_does_not():
    bench, worker = started()
    worker.finish()
    bench.turn()
    assert worker.prompts == [1, 2, 3]
    worker.finish(flat=True)
    bench.turn()
    assert worker.prompts[:3] == [2, 3, 4]
    assert (bench.verdicts, bench.ledger.counts().flat) == (["flat"], 1)


def test_mostly_flat_groups_widen_the_window_up_to_a_floor():
    bench, worker = started(prompts=1000)
    for _ in range(200):
        worker.finish(flat=True)
        bench.turn(starved=True)
    assert len(worker.tasks) == 4 * 10


def test_with_no_staleness_nothing_goes_out_until_the_next_version_is_loaded():
    bench, worker = started(staleness=0)
    worker.finish(), worker.finish()
    assert bench.step().staleness == 0
    bench.turn()
    assert not worker.tasks
    bench.step(worker)
    bench.turn()
    assert worker.prompts == [2, 3]


def test_a_partial_batch_trains_only_when_nothing_more_can_come():
    bench, worker = started(prompts=3, per_step=4)
    worker.finish(), worker.finish()
    assert bench.step() is None
    worker.finish(flat=True)
    batch = bench.step()
    assert (len(batch.groups), batch.tally.groups) == (2, 3)


def overtaken():
    """A slow worker still holds prompt 0, begun at version 0, after two steps."""
    bench, slow = started(groups=1)
    fast = bench.worker("fast")
    for _ in range(2):
        bench.turn()
        fast.finish(), fast.finish()
        assert bench.step(fast)
    return bench, slow, fast


def test_a_lease_that_can_only_go_stale_is_withdrawn_and_its_worker_told():
    bench, slow, fast = overtaken()
    slow.beat()
    bench.turn()
    assert "too slow for train.max_staleness=1" in slow.told[0]
    assert 0 in fast.prompts
    assert (bench.attempts(), bench.fleet.work.withdrawn) == (0, 1)


def overbooked():
    """With no staleness, `helper` has filled a batch. It holds more leases, and so does `slow`, which sent nothing."""
    bench, helper = started(staleness=0)
    slow = bench.worker("slow")
    for _ in range(8):
        helper.finish(flat=True)
        bench.turn(starved=True)
    helper.finish(), helper.finish()
    assert len(helper.tasks) > 1
    assert slow.tasks
    assert bench.dispatcher.take()
    return bench, helper, slow


def test_a_full_batch_withdraws_the_surplus_at_once_and_blames_only_a_worker_that_added_nothing():
    bench, helper, slow = overbooked()
    bench.turn()
    assert not bench.ledger.leased
    assert all("its batch filled without it" in reason for reason in helper.told)
    assert helper.told
    assert "too slow" in slow.told[0]
    assert [member.allowance > 100 for member in bench.fleet.present()] == [True, False]


def test_a_surplus_group_that_arrives_all_the_same_does_not_slow_its_worker():
    bench, helper, _ = overbooked()
    helper.finish()
    assert bench.verdicts[-1] == "stale"
    assert bench.fleet.present()[0].allowance > 100


def test_a_stale_group_gets_its_receipt_and_its_prompt_goes_out_again():
    bench, slow, fast = overtaken()
    slow.finish()
    bench.turn()
    assert bench.verdicts[-1] == "stale"
    assert 0 in fast.prompts
    assert bench.attempts() == 0


def test_a_record_that_comes_twice_counts_once():
    bench, worker = started()
    worker.send(worker.finish())
    assert (bench.verdicts, len(bench.ledger.buffered)) == (["duplicate"], 1)


def test_a_record_from_an_earlier_term_or_another_worker_is_superseded():
    bench, worker = started(term=2)
    bench.worker("thief").send(started(term=2)[1].finish())
    worker.send(started(term=1)[1].finish())
    assert (bench.verdicts, len(bench.ledger.leased)) == (["superseded"] * 2, 4)
    assert bench.fleet.receipts[1][1].detail == "the trainer restarted"


def test_a_record_that_cannot_be_read_gets_a_receipt():
    bench, _ = started()
    bench.dispatcher.on_record("a", b"{", b"", 0)
    assert bench.verdicts == ["malformed"]


def test_a_version_that_was_never_published_is_refused():
    bench, worker = started()
    worker.finish(last_version=9)
    assert bench.verdicts == ["wrong_spec"]


def test_a_record_cannot_claim_older_weights_than_its_worker_held():
    bench = Bench()
    bench.window.move_head(1)
    worker = bench.worker()
    bench.turn()
    worker.finish(first_version=0)
    assert bench.verdicts == ["wrong_spec"]


@pytest.mark.parametrize("fault", ["silent", "hung", "restarted"])
def test_a_lost_workers_prompts_go_out_first_at_the_cost_of_an_attempt(fault):
    bench, lost = started(groups=2, worker_timeout=30, stall_timeout=30)
    bench.now = 29
    bench.turn()
    assert len(bench.ledger.leased) == 2
    bench.now = 31
    if fault == "hung":
        lost.beat(stalled=True)
    elif fault == "restarted":
        lost.slots = 0
        lost.restart()
    other = bench.worker("other")
    bench.turn()
    assert (other.prompts, bench.attempts()) == ([0, 1, 2, 3], 2)


@pytest.mark.parametrize("event", ["left", "record lost", "job lost", "outage"])
def test_leaving_and_lost_messages_cost_no_attempt(event):
    bench = Bench()
    worker = bench.worker(groups=1)
    bench.turn(delivered=event in ("left", "record lost"))
    worker.tasks = {}
    bench.now = 31
    if event == "outage":
        bench.dispatcher.on_outage(bench.now)
    else:
        worker.beat(leaving=event == "left")
    assert (bench.ledger.counts().in_flight, bench.attempts()) == (0, 0)


def test_a_failing_environment_backs_off_and_ends_in_failure_with_the_reason():
    bench, worker = started(prompts=1, backoff=5, max_attempts=3)
    for pause in (5, 10):
        worker.finish(failure="env_error", detail="the judge is down")
        bench.turn(pause - 1)
        assert not worker.tasks
        bench.turn(1)
    worker.finish(failure="env_error", detail="the judge is down")
    assert (bench.verdicts, bench.ledger.counts().failed) == (["env_error"] * 3, 1)
    assert bench.ledger.failures[0]["reason"] == "env_error: the judge is down"


def test_one_broken_worker_fails_no_prompt():
    bench = Bench(prompts=30, backoff=0, max_attempts=2)
    broken, sound = bench.worker("broken"), bench.worker("sound")
    for turn in range(300):
        bench.turn()
        if broken.tasks:
            broken.finish(spec="other")
        if sound.tasks and turn % 4 == 0:
            sound.finish()
        bench.step(broken, sound)
    assert sorted(bench.history) == list(range(30))
    assert bench.fleet.dropped["wrong_spec"] > 0


@pytest.mark.parametrize("attempts", [1, 2, 3])
def test_a_prompt_that_kills_its_worker_takes_no_other_down(attempts):
    bench, worker = started(prompts=12, max_attempts=attempts)
    for _ in range(50):
        if 2 in worker.prompts:
            worker.restart()
        elif worker.tasks:
            worker.finish()
        bench.step(worker)
        bench.turn()
    assert [failure["id"] for failure in bench.ledger.failures] == [2]
    assert sorted(bench.history) == [0, 1, *range(3, 12)]


def test_the_trainer_does_not_wait_for_a_slow_worker_while_a_fast_one_is_idle():
    bench, slow = started(groups=1, prompts=2)
    fast = bench.worker("fast")
    bench.turn()
    bench.turn(1)
    fast.finish()
    bench.turn(15, starved=True)
    bench.turn()
    assert (slow.prompts, fast.prompts) == ([], [0])


def test_a_batch_that_made_no_step_is_not_counted_as_trained():
    bench, worker = started()
    worker.finish(), worker.finish()
    bench.dispatcher.discard(bench.dispatcher.take(), Rejected(Verdict.BAD_LOGPROBS, "NaN"), 0)
    assert (bench.verdicts, bench.window.taken, bench.ledger.counts().trained) == (["bad_logprobs"] * 2, 0, 0)


def test_evaluation_goes_first_to_workers_at_its_version_and_is_outside_the_counts():
    bench = Bench(staleness=5)
    behind = bench.worker("behind", 1)
    bench.window.move_head(1)
    current = bench.worker("current", 1)
    evaluation = bench.dispatcher.evaluation = Evaluation(1, [({"id": "x"}, [1, 3]), ({"id": "y"}, [1, 3])])
    bench.turn()
    assert (current.prompts, behind.prompts) == (["x", "y"], [0])
    current.finish(), current.finish(first_version=0)
    assert (len(evaluation.groups), bench.verdicts, bench.ledger.counts().in_flight) == (1, ["wrong_spec"], 1)


def test_a_resume_issues_what_was_unsettled_and_nothing_else():
    bench, worker = started(prompts=10, per_step=5)
    for prompt in (0, 1, 2, 3, 5, 7):
        worker.finish(prompt)
    bench.step()
    cut = LedgerSnapshot.model_validate_json(bench.ledger.cut().model_dump_json())
    assert started(prompts=10, per_step=5, cut=cut, step=1, term=2)[1].prompts == [4, 6, 7, 8, 9]


@pytest.mark.parametrize("seed", range(25))
def test_whatever_happens_every_prompt_settles_once_and_every_record_gets_one_receipt(seed):
    rng, options = random.Random(seed), {"prompts": 60, "per_step": 3, "staleness": seed % 3, "backoff": 0.1}
    bench, sent, saved = Bench(**options), 0, (LedgerSnapshot(), [], 0)
    workers = [bench.worker(name, rng.randint(1, 4)) for name in "abc"]
    for turn in range(3000):
        worker, roll = rng.choice(workers), rng.random() if turn < 400 else 0
        if roll < 0.8 and worker.tasks:
            faults = {"failure": "env_error"} if roll > 0.75 else {}
            made = worker.finish(rng.choice(worker.prompts), flat=rng.random() < 0.3, **faults)
            sent += 1
            if 0.7 < roll < 0.75:
                rng.choice(workers).send(made)
                sent += 1
        elif 0.8 < roll < 0.84:
            worker.restart()
        elif 0.84 < roll < 0.88:
            worker.tasks = {}
        elif 0.88 < roll < 0.9:
            bench.turn(40)
        elif 0.9 < roll < 0.95:
            saved = (bench.ledger.cut(), list(bench.history), bench.window.taken)
        elif 0.95 < roll < 0.96:
            bench = Bench(**options, cut=saved[0], step=saved[2], version=bench.window.head + 1, term=bench.term + 1)
            bench.history, bench.workers, sent = list(saved[1]), {each.name: each for each in workers}, 0
            for each in workers:
                each.bench = bench
                each.beat()
        if batch := bench.step(rng.choice(workers)):
            assert batch.staleness <= options["staleness"]
        bench.turn(0.5, starved=not batch, delivered=roll < 0.97)
        counts = bench.ledger.counts()
        assert counts.waiting + counts.in_flight + counts.trained + counts.flat + counts.failed == 60
        if not counts.waiting + counts.in_flight:
            break
    assert counts.trained + counts.flat + counts.failed == 60
    assert (len(bench.history), max(Counter(bench.history).values())) == (counts.trained, 1)
    assert len(bench.verdicts) == sent


def test_a_worker_that_keeps_crashing_fails_no_prompt_while_a_sound_one_is_there():
    bench = Bench(prompts=60, per_step=4)
    crashing, sound = bench.worker("crashing", 4), bench.worker("sound", 4)
    for turn in range(600):
        bench.turn(1)
        crashing.restart()
        if sound.tasks and turn % 5 == 0:
            sound.finish()
        bench.step(crashing, sound)
    assert sorted(bench.history) == list(range(60))


def test_a_prompt_does_not_wait_for_a_worker_that_is_stuck_on_old_weights():
    bench, stuck, fast = overtaken()
    stuck.beat()
    bench.turn()
    fast.finish(0, failure="env_error")
    while fast.tasks:
        fast.finish(flat=True)
    bench.turn(6)
    assert 0 in fast.prompts


def test_groups_in_a_step_that_failed_get_receipts():
    bench, worker = started()
    worker.finish(), worker.finish()
    bench.dispatcher.take()
    bench.dispatcher.end_training()
    assert (bench.verdicts, bench.ledger.counts().waiting) == (["superseded"] * 2, 100)


def test_a_group_that_does_not_fit_the_trainer_costs_only_its_own_prompt_an_attempt():
    bench = Bench()
    worker = bench.worker()
    bench.turn()
    worker.finish(), worker.finish()
    batch = bench.dispatcher.take()
    bench.dispatcher.discard(batch, Rejected(Verdict.TOO_LONG, "no room"), bench.now, batch.groups[1])
    assert (bench.verdicts, bench.attempts(), bench.fleet.work.skipped_steps) == (["too_long"], 1, 1)
    worker.finish()
    assert bench.step().groups[0] is batch.groups[0]
