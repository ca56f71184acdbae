"""How runs end, and the cause that they give."""

import threading
import time

import pytest

from russet.files.journal import Journal
from russet.monitoring.diagnosis import explain_stall
from russet.producers.coordinator import Coordinator
from russet.producers.stopping import StopRules
from russet.queues.summary import Summary
from tests.support.dispatch import VirtualRun
from tests.support.messages import PAYLOAD, group, sample


def coordinator_for(run, folder, max_idle=0.05, timeout=100.0, open_ended=False):
    held_out = [({"id": number}, PAYLOAD) for number in range(2)]
    failures = Journal(folder / "failed.jsonl")
    return Coordinator(
        run.dispatcher,
        Summary(run="test", activity="waiting for groups"),
        held_out,
        StopRules(max_idle, timeout, open_ended),
        failures,
        explain_stall,
    )


def test_a_run_without_workers_says_so(tmp_path):
    coordinator = coordinator_for(VirtualRun(), tmp_path)
    assert coordinator.take(bool, print) is None
    assert coordinator.ending.state == "stopped"
    assert "there are no workers" in coordinator.ending.reason


@pytest.mark.parametrize(
    ("each", "cause"),
    [(sample(reward=1.0), "solved"), (sample(), "too hard"), (sample(stop="length"), "raise rollout.max_new_tokens")],
)
def test_a_run_of_flat_groups_names_the_cause_until_its_workers_go(tmp_path, each, cause):
    run = VirtualRun()
    worker = run.worker()
    for _ in range(20):
        run.dispatcher.recent.note_accepted(group([each, each]).experience)
    coordinator = coordinator_for(run, tmp_path)
    assert coordinator.take(bool, print) is None
    assert cause in coordinator.ending.reason

    worker.beat(leaving=True)
    coordinator = coordinator_for(run, tmp_path)
    run.window.last_step = 100
    assert coordinator.take(bool, print) is None
    assert "there are no workers" in coordinator.ending.reason


def test_a_run_with_nothing_to_do_is_not_idle(tmp_path):
    coordinator = coordinator_for(VirtualRun(prompts=0), tmp_path, open_ended=True)
    threading.Timer(0.6, coordinator.drain).start()
    assert coordinator.take(bool, print) is None
    assert coordinator.ending.reason == "all that was enqueued is settled"


def test_groups_that_the_run_ends_without_get_receipts_and_their_prompts_wait(tmp_path):
    run = VirtualRun()
    worker = run.worker()
    run.turn()
    worker.finish()
    assert coordinator_for(run, tmp_path).take(bool, print) is None
    assert (run.verdicts, run.ledger.counts().waiting) == (["superseded"], 100)


def test_an_evaluation_past_its_deadline_is_handed_over_with_what_it_has(tmp_path):
    run = VirtualRun(prompts=0)
    worker = run.worker()
    coordinator = coordinator_for(run, tmp_path, max_idle=100, timeout=0.3, open_ended=True)
    coordinator.begin_evaluation(0)
    run.now = time.monotonic()
    worker.beat()
    run.turn()
    worker.finish()
    handed_over = []

    def on_evaluated(version, answers):
        handed_over.append((version, len(answers), coordinator.ending))
        coordinator.drain()

    assert coordinator.take(bool, on_evaluated) is None
    assert handed_over == [(0, 1, None)]
    assert not run.fleet.workers["a"].leases
