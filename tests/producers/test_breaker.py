"""Who is blamed when groups fail in the environment."""

import pytest

from russet.producers.dispatch.breaker import LONG_STREAK, Failure
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.producers.dispatch.ledger import Ledger, LedgerSnapshot
from russet.producers.dispatch.mixed_ledger import MixedLedger, MixedSnapshot, TaskSnapshot
from russet.queues.tasks import task_of, with_task
from tests.support.graded import NO_PACKAGE, REFUSED, TYPO, GradedMix, GradedRun, fail
from tests.support.messages import PAYLOAD


@pytest.mark.parametrize("prompts", [3, 400])
def test_an_environment_that_always_fails_ends_the_run_and_spends_nothing(prompts):
    run = GradedRun(prompts, workers="ab")
    run.fail_everywhere(lambda _: TYPO)
    run.play(600)
    assert run.now < 5
    assert TYPO in run.breaker.broken
    run.dispatcher.end_training()
    assert (run.ledger.counts().waiting, run.attempts()) == (prompts, 0)


@pytest.mark.parametrize(
    ("worked_for", "error"), [(0, REFUSED), (3, REFUSED), (3, "KeyError: 'choices' (mine.py, line 9)")]
)
def test_an_outage_is_waited_out_with_few_calls_and_then_every_prompt_is_trained(worked_for, error):
    run = GradedRun()
    run.play(worked_for)
    run.fail_everywhere(lambda _: error)
    run.play(900)
    worker = run.fleet.workers["a"]
    assert not run.breaker.broken
    assert error in worker.summary(0).problem
    assert run.failed_groups < 60
    run.faults = {}
    counts = run.play(60)
    assert (counts.trained, counts.failed, worker.summary(0).problem) == (40, 0, None)
    assert worker.allowance > 100


def test_a_bug_that_an_outage_had_hidden_ends_the_run():
    run = GradedRun()
    run.fail_everywhere(lambda _: REFUSED)
    run.play(900)
    run.fail_everywhere(lambda _: TYPO)
    run.play(35)
    assert TYPO in run.breaker.broken


@pytest.mark.parametrize("trainer", [None, TYPO], ids=["a sound trainer", "a trainer with another fault"])
@pytest.mark.parametrize("prompts", [2, 40])
def test_a_broken_lender_cannot_end_a_run_even_as_its_only_worker(prompts, trainer):
    run = GradedRun(prompts, workers=["ada.1"])
    run.faults = {"ada.1": lambda _: NO_PACKAGE, "trainer": lambda _: trainer}
    counts = run.play(300)
    assert (run.breaker.broken, counts.failed) == (None, 0)
    assert "not in that way on the trainer" in run.fleet.workers["ada.1"].summary(0).problem
    run.worker("b", groups=4)
    assert run.play(60).trained == prompts


@pytest.mark.parametrize(("worker", "ends"), [("a", True), ("ada.1", False)])
def test_a_grader_that_fails_only_on_some_replies_is_not_called_broken_on_a_lenders_word(worker, ends):
    run = GradedRun(workers=[worker])
    run.fail_everywhere(lambda _: TYPO)
    run.on_any_reply = False
    assert run.play(60).failed == 0
    assert bool(run.breaker.broken) == ends
    assert run.failed_groups >= LONG_STREAK


@pytest.mark.parametrize(("failures", "ends"), [(LONG_STREAK - 1, False), (40, True)])
def test_a_parsers_error_on_made_up_replies_ends_the_run_only_after_many_real_groups(failures, ends):
    run = GradedRun()
    run.faults = {"trainer": lambda _: TYPO, "a": lambda prompt: TYPO if prompt < failures else None}
    run.conclusive = False
    run.play(60)
    assert bool(run.breaker.broken) == ends


@pytest.mark.parametrize("bad", [{7}, {0, 1, 2}, range(20), range(10, 30), range(20, 40)], ids=str)
def test_prompts_that_fail_everywhere_use_up_their_attempts_and_the_others_are_trained(bad):
    run = GradedRun(max_attempts=3)
    run.fail_everywhere(lambda prompt: TYPO if prompt in bad else None)
    counts = run.play(300)
    assert (run.breaker.broken, counts.trained) == (None, 40 - len(bad))
    assert sorted((row["id"], row["attempts"]) for row in run.ledger.failures) == [(each, 3) for each in bad]


@pytest.mark.parametrize(
    ("left", "error", "failed"),
    [
        (3, TYPO, 3),
        (32, TYPO, 32),
        (33, TYPO, 0),
        (3, NO_PACKAGE, 0),
        (3, "KeyError: 'OPENAI_API_KEY'", 0),
        (3, "KeyError: 'HF_TOKEN'", 0),
        (3, "KeyError: 'E'", 3),
        (3, "KeyError: '1200'", 3),
    ],
)
def test_a_resume_that_has_only_a_few_bad_prompts_left_sets_them_aside(left, error, failed):
    run = GradedRun(40 + left, snapshot=LedgerSnapshot(cursor=40, trained=40))
    run.fail_everywhere(lambda _: error)
    assert (run.play(120).failed, bool(run.breaker.broken)) == (failed, not failed)


@pytest.mark.parametrize(("enqueued_to", "failed"), [("sums", 3), ("code", 0)])
def test_a_mixed_tasks_last_prompts_are_leftovers_unless_that_task_gets_more(enqueued_to, failed):
    batches = [("code", range(200)), ("sums", range(200, 400))]
    saved = {"cursor": 197, "trained": 197}

    class Resumed(GradedMix):
        def make_ledger(self, snapshot, prompts):
            snapshot = MixedSnapshot(**saved, tasks={"code": TaskSnapshot(**saved)})
            return MixedLedger(snapshot, {"code": 1.0, "sums": 1.0}, batches)

        def row(self, number):
            return with_task({"id": number}, enqueued_to) if number == 400 else super().row(number)

    run = Resumed()
    run.fail_everywhere(lambda prompt: TYPO if task_of(run.row(prompt)) == "code" else None)
    batches.append((enqueued_to, range(400, 401)))
    run.ledger.enqueued += 1
    assert (run.play(200).failed, bool(run.breaker.broken)) == (failed, not failed)


def test_good_prompts_that_are_enqueued_during_a_dry_run_of_leftovers_do_not_end_the_run():
    class Enqueuing(GradedRun):
        def dry_run(self, tasks):
            self.ledger.enqueued = 100
            return super().dry_run(tasks)

    run = Enqueuing(43, snapshot=LedgerSnapshot(cursor=40, trained=40))
    run.fail_everywhere(lambda prompt: TYPO if prompt < 43 else None)
    counts = run.play(120)
    assert (counts.trained, counts.failed, run.breaker.broken) == (97, 3, None)


def test_prompts_that_are_enqueued_a_few_at_a_time_are_not_spent_on_a_broken_environment():
    run = GradedRun(40, snapshot=LedgerSnapshot(cursor=40, trained=40))
    run.fail_everywhere(lambda _: TYPO)
    run.ledger.enqueued += 16
    assert (run.play(60).failed, run.attempts(), bool(run.breaker.broken)) == (0, 0, True)


def test_the_end_of_an_epoch_is_not_taken_for_the_end_of_the_run():
    class Epochs(GradedRun):
        def make_ledger(self, snapshot, prompts):
            return Ledger(snapshot, prompts, spare=(100, 10))

    run = Epochs(1000, snapshot=LedgerSnapshot(cursor=70, trained=70))
    run.fail_everywhere(lambda _: TYPO)
    assert (run.play(60).failed, run.attempts(), bool(run.breaker.broken)) == (0, 0, True)


def test_a_worker_that_fails_one_task_of_a_mix_keeps_all_its_slots_for_the_other():
    run = GradedMix(workers=["a", "b"], per_step=8, staleness=8)
    run.faults = {"a": lambda prompt: NO_PACKAGE if prompt < 200 else None}
    run.play(30)
    assert list(run.fleet.workers["a"].failing) == ["code"]
    failed_before, held = run.failed_groups, []
    for _ in range(40):
        run.play(0.5)
        held.append(sum(prompt >= 200 for prompt in run.workers["a"].prompts))
    assert max(held) >= 3
    assert run.failed_groups - failed_before <= 3
    assert run.play(600).trained == 400


def test_an_outage_that_spoils_only_a_few_slow_groups_costs_no_attempt():
    run = GradedRun(staleness=8)
    run.play(1)
    worker = run.workers["a"]
    run.faults = {"trainer": lambda _: REFUSED}
    for _ in range(2):
        run.wait(60)
        fail(worker, REFUSED)
    run.wait(60)
    run.faults = {}
    counts = run.play(60)
    assert (counts.trained, counts.failed) == (40, 0)


def test_one_slow_group_that_a_strict_grader_refuses_costs_an_attempt_and_trips_nobody():
    run = GradedRun(staleness=8)
    run.play(1)
    run.faults = {"trainer": lambda _: TYPO}
    run.conclusive = False
    run.wait(1)
    fail(run.workers["a"], TYPO)
    run.wait(60)
    assert run.fleet.workers["a"].failing == {}
    assert run.play(60).failed == 1


def test_failures_that_are_scattered_among_the_first_held_out_answers_are_no_streak():
    run = GradedRun()
    held_out = [({"id": 100 + number}, PAYLOAD) for number in range(100)]
    evaluation = run.dispatcher.leases.evaluations[0] = EvaluationLedger(0, held_out, 1000)
    run.faults = {"trainer": lambda _: TYPO, "a": lambda prompt: TYPO if prompt >= 100 and prompt % 10 == 5 else None}
    run.on_any_reply = False
    assert run.play(100).trained == 40
    assert (run.breaker.broken, len(evaluation.groups)) == (None, 90)


def test_held_out_answers_do_not_vouch_for_training_rows():
    run = GradedRun()
    run.dispatcher.leases.evaluations[0] = EvaluationLedger(0, [({"id": 100 + n}, PAYLOAD) for n in range(20)], 1000)
    run.fail_everywhere(lambda prompt: TYPO if prompt < 100 else None)
    assert run.play(100).failed == 0
    assert TYPO in run.breaker.broken


@pytest.mark.parametrize("error", [NO_PACKAGE, "KeyError: 'JUDGE_KEY' (mine.py, line 4)"])
@pytest.mark.parametrize("worked_for", [0, 1])
def test_what_a_lender_and_the_trainer_both_lack_ends_no_run_that_has_a_sound_slow_worker(worked_for, error):
    run = GradedRun(staleness=8)
    run.play(worked_for)
    lender = run.worker("ada.1", groups=4)
    run.faults = dict.fromkeys(["ada.1", "trainer"], lambda _: error)
    for _ in range(60):
        run.wait(5)
        for prompt in lender.prompts:
            fail(lender, error, prompt)
    assert run.breaker.broken is None
    assert run.play(60).trained == 40


@pytest.mark.parametrize("worked_for", [0, 1])
def test_a_package_that_every_machine_lacks_ends_the_run(worked_for):
    run = GradedRun(workers="ab", staleness=8)
    run.play(worked_for)
    run.fail_everywhere(lambda _: NO_PACKAGE)
    assert run.play(15).failed == 0
    assert NO_PACKAGE in run.breaker.broken


def test_one_parsers_error_from_a_worker_that_then_leaves_ends_no_run_that_has_groups_on_their_way():
    run = GradedRun(workers="ab", staleness=8)
    run.faults = {"trainer": lambda _: TYPO}
    run.conclusive = False
    run.turn()
    leaver = run.workers.pop("b")
    fail(leaver, TYPO)
    leaver.beat(leaving=True)
    run.wait(300)
    assert run.breaker.broken is None
    assert run.play(60).trained == 40


def test_a_group_that_is_graded_during_a_dry_run_overrules_it():
    run = GradedRun(workers="ab", staleness=8)
    run.turn()
    fail(run.workers["b"], TYPO)
    run.turn(5)
    asked = run.breaker.next_dry_run(run.now)
    run.workers["a"].finish()
    run.breaker.on_dry_run(asked, Failure(TYPO), Failure(TYPO), run.now)
    assert run.breaker.broken is None


def test_a_retry_does_not_wait_for_a_worker_that_is_resting_from_its_task():
    run = GradedMix(workers=["a", "b"], max_attempts=3, staleness=8)
    run.turn()
    a, b = run.workers.values()
    for prompt in [each for each in b.prompts if each < 200]:
        b.finish(prompt)
    run.fleet.workers["b"].resting_until["code"] = run.now + 1000
    assert 0 in a.prompts
    fail(a, TYPO, 0)
    run.play(30)
    assert 0 in run.history
