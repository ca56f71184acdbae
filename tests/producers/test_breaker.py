"""Who is blamed when groups fail in the environment, and what goes on while one is stuck in it."""

import pytest

from russet.producers.dispatch.breaker import LONG_STREAK, Failure
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.producers.dispatch.ledger import Ledger, LedgerSnapshot
from russet.producers.dispatch.mixed_ledger import MixedLedger, MixedSnapshot
from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.producers.dispatch.stuck import MAX_STUCK
from russet.queues.tasks import ONLY_TASK, with_task
from russet.queues.verdicts import Verdict
from tests.support.dispatch import VirtualRun
from tests.support.messages import PAYLOAD

TYPO = "AttributeError: 'str' object has no attribute 'lowr' (mine.py, line 2)"
REFUSED = "ConnectionRefusedError: Connection refused (mine.py, line 9)"
NO_PACKAGE = "ModuleNotFoundError: No module named 'sympy' (mine.py, line 1)"


class GradedRun(VirtualRun):
    """A run whose workers' and trainer's graders fail as `faults` says: by name, a function from a row to an error."""

    def __init__(self, prompts=40, workers=("a",), **options):
        super().__init__(prompts, **{"max_attempts": 1} | options)
        self.breaker = self.dispatcher.breaker
        self.breaker.enabled = True
        self.faults = {}
        self.on_any_reply = True
        self.conclusive = True
        self.failed_groups = 0
        for name in workers:
            self.worker(name, groups=4)

    def fail_everywhere(self, fault):
        self.faults = dict.fromkeys([*self.workers, "trainer"], fault)

    def play(self, seconds):
        """Let each worker return a group every half second, until the time is up or the run is found broken."""
        end = self.now + seconds
        while self.now < end and not self.breaker.broken:
            self.turn(0.5, trainer_waiting=True)
            if asked := self.breaker.next_dry_run(self.now):
                self.breaker.on_dry_run(asked, self.dry_run(asked.controls), self.dry_run(asked.suspects), self.now)
            for name, worker in self.workers.items():
                for prompt in worker.prompts[:1]:
                    error = self.faults.get(name, lambda _: None)(prompt)
                    self.failed_groups += bool(error)
                    worker.finish(prompt, **({"failure": Verdict.ENV_ERROR, "detail": error} if error else {}))
            self.step(*self.workers.values())
        return self.ledger.counts()

    def dry_run(self, tasks):
        errors = [self.faults.get("trainer", lambda _: None)(task.prompt["id"]) for task in tasks]
        if errors and all(errors):
            return Failure(errors[0], errors[0] == REFUSED, self.on_any_reply, self.conclusive)
        return None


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
    [(3, TYPO, 3), (32, TYPO, 32), (33, TYPO, 0), (3, NO_PACKAGE, 0), (3, "KeyError: 'OPENAI_API_KEY'", 0)],
)
def test_a_resume_that_has_only_a_few_bad_prompts_left_sets_them_aside(left, error, failed):
    run = GradedRun(40 + left, snapshot=LedgerSnapshot(cursor=40, trained=40))
    run.fail_everywhere(lambda _: error)
    assert (run.play(120).failed, bool(run.breaker.broken)) == (failed, not failed)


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


def test_a_fast_worker_that_breaks_does_not_make_a_sound_one_too_slow():
    run = GradedRun(2000, workers=["fast", "slow"], staleness=2)
    fast, slow = run.workers.values()
    for second in range(1, 2400):
        wait(run, 1)
        for worker, period in ((fast, 10), (slow, 120)):
            worker.beat(progress=dict.fromkeys(worker.tasks, second))
            for prompt in worker.prompts if second % period == 0 else []:
                fail(worker, NO_PACKAGE, prompt) if worker is fast and second > 600 else worker.finish(prompt)
        if second == 600:
            before = len(run.history)
    assert run.fleet.workers["slow"].too_slow is None
    assert len(run.history) - before > 30


class GradedMix(GradedRun):
    """Two tasks of 200 prompts each: `code`, and then `sums`."""

    def make_ledger(self, snapshot, prompts):
        return MixedLedger(
            MixedSnapshot(), {"code": 1.0, "sums": 1.0}, [("code", range(200)), ("sums", range(200, 400))]
        )

    def row(self, number):
        return with_task({"id": number}, "code" if number < 200 else "sums")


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


def test_a_slow_worker_that_fails_one_task_of_a_mix_is_still_too_slow_for_the_other():
    run = GradedMix(workers=["fast", "slow"], staleness=2)
    fast, slow = run.workers.values()
    run.turn()
    run.fleet.workers["slow"].failing["code"] = NO_PACKAGE
    for second in range(1, 700):
        wait(run, 1)
        for worker, period in ((fast, 10), (slow, 600)):
            worker.beat(progress=dict.fromkeys(worker.tasks, second))
            for prompt in [each for each in worker.prompts if second % period == 0 and (worker is fast or each >= 200)]:
                worker.finish(prompt)
    assert run.fleet.workers["slow"].failing
    assert run.fleet.workers["slow"].too_slow


def fail(worker, error, prompt=None):
    worker.finish(prompt, failure=Verdict.ENV_ERROR, detail=error)


def wait(run, seconds):
    """Let time pass in which no group ends, as on a slow fleet, and serve the dry runs that fall due."""
    for _ in range(seconds):
        run.step(*run.workers.values())
        run.turn(1, trainer_waiting=True)
        if asked := run.breaker.next_dry_run(run.now):
            run.breaker.on_dry_run(asked, run.dry_run(asked.controls), run.dry_run(asked.suspects), run.now)


def test_an_outage_that_spoils_only_a_few_slow_groups_costs_no_attempt():
    run = GradedRun(staleness=8)
    run.play(1)
    worker = run.workers["a"]
    run.faults = {"trainer": lambda _: REFUSED}
    for _ in range(2):
        wait(run, 60)
        fail(worker, REFUSED)
    wait(run, 60)
    run.faults = {}
    counts = run.play(60)
    assert (counts.trained, counts.failed) == (40, 0)


def test_one_slow_group_that_a_strict_grader_refuses_costs_an_attempt_and_trips_nobody():
    run = GradedRun(staleness=8)
    run.play(1)
    run.faults = {"trainer": lambda _: TYPO}
    run.conclusive = False
    wait(run, 1)
    fail(run.workers["a"], TYPO)
    wait(run, 60)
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
        wait(run, 5)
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
    wait(run, 300)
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
