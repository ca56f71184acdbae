"""How runs end, and the cause that they give."""

import threading

import pytest

from russet.files.journal import Journal
from russet.monitoring.diagnosis import explain_stall
from russet.producers.coordinator import Coordinator, Patience
from russet.queues.summary import Summary
from tests.support.dispatch import Bench
from tests.support.messages import group, sample
from tests.support.runs import until


def desk(bench, folder, max_idle=0.05, timeout=100.0, open_ended=False):
    held_out = [({"id": number}, [1, 3]) for number in range(2)]
    failures = Journal(folder / "failed.jsonl")
    return Coordinator(
        bench.dispatcher,
        Summary(run="test", activity="waiting for groups"),
        held_out,
        Patience(max_idle, timeout),
        failures,
        open_ended,
        explain_stall,
    )


def test_a_run_without_workers_says_so(tmp_path):
    made = desk(Bench(), tmp_path)
    assert made.take(bool) is None
    assert made.ending.state == "stopped"
    assert "there are no workers" in made.ending.reason


@pytest.mark.parametrize(
    ("each", "cause"),
    [(sample(reward=1.0), "solved"), (sample(), "too hard"), (sample(stop="length"), "raise rollout.max_new_tokens")],
)
def test_a_run_of_flat_groups_names_the_cause_until_its_workers_go(tmp_path, each, cause):
    bench = Bench()
    worker = bench.worker()
    for _ in range(20):
        bench.dispatcher.lately.accepted(group([each, each]))
    made = desk(bench, tmp_path)
    assert made.take(bool) is None
    assert cause in made.ending.reason

    worker.beat(leaving=True)
    made = desk(bench, tmp_path)
    bench.window.last_step = 100
    assert made.take(bool) is None
    assert "there are no workers" in made.ending.reason


def test_a_run_with_nothing_to_do_is_not_idle(tmp_path):
    made = desk(Bench(prompts=0), tmp_path, open_ended=True)
    threading.Timer(0.6, setattr, [made, "draining", True]).start()
    assert made.take(bool) is None
    assert made.ending.reason == "all that was enqueued is settled"


def test_groups_that_the_run_ends_without_get_receipts_and_their_prompts_wait(tmp_path):
    bench = Bench()
    worker = bench.worker()
    bench.turn()
    worker.finish()
    assert desk(bench, tmp_path).take(bool) is None
    assert (bench.verdicts, bench.ledger.counts().waiting) == (["superseded"], 100)


def test_an_evaluation_past_its_deadline_returns_what_it_has(tmp_path):
    bench = Bench(prompts=0)
    worker, made = bench.worker(), desk(bench, tmp_path, max_idle=100, timeout=0.3)

    def answer_one():
        until(lambda: bench.dispatcher.evaluation)
        with made.changed:
            bench.turn()
            worker.finish()

    threading.Thread(target=answer_one).start()
    assert len(made.evaluate(0)) == 1
    assert made.ending is None
    assert not bench.fleet.members["a"].leases
