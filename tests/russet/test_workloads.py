"""The queue, ledger, weight chain and checkpoints serve a workload that has no tokens."""

import sys

import numpy as np
import pytest

from russet.trainer.checkpoints import Checkpoints
from russet.weights.planes import bf16_to_float32
from tests.support.processes import ROOT
from tests.support.runs import until
from tests.support.toy import TARGET

TOY_WORKER = {"RQ_WORKER_CLASS": "tests.support.toy.Worker", "PYTHONPATH": str(ROOT)}


def start_toy_trainer(run, steps):
    (run.dir / "worker.env").unlink(missing_ok=True)
    command = [sys.executable, "-m", "tests.support.toy", run.dir, steps]
    run.trainer = run.start(command, run.env | {"PYTHONPATH": str(ROOT)})


def test_a_toy_workload_learns_through_the_real_queue_and_resumes_from_its_checkpoint(run):
    for steps in (5, 40):
        start_toy_trainer(run, steps)
        worker = run.worker("toy", **TOY_WORKER)
        summary = run.finish()
        assert worker.wait(60) == 0, run.output(worker)

    assert (summary.state, summary.term, summary.steps) == ("finished", 2, 40)
    assert [score.step for score in summary.eval] == [0, 5, 40]
    # The worker computes these scores, so they show that the anchors and deltas reached it.
    before, _, after = (score.score for score in summary.eval)
    assert before == pytest.approx(-np.square(TARGET).sum())
    assert after > -0.1
    assert {version.kind for version in summary.versions} == {"anchor", "delta"}
    assert after == pytest.approx(-np.square(bf16_to_float32(np.load(run.dir / "aim.npy")) - TARGET).sum())

    seen = dict(Checkpoints(run.dir / "checkpoints").latest().tensors())["seen"]
    assert seen.max() == 1
    assert seen.nonzero().flatten().tolist() == sorted(run.trained_ids())
    assert summary.prompts.trained == 40 * 4
    assert summary.prompts.flat > 0
    assert run.rows("samples.jsonl")[-1]["outcome"] == "thrown"


def test_workers_that_lack_the_workload_are_refused_by_name(run, first_release):
    start_toy_trainer(run, 5)
    old, new = run.worker("old", "mlx", **first_release), run.worker("new", "mlx")
    assert (old.wait(60), new.wait(60)) == (2, 2)
    assert "workload=toy" in run.output(new)

    summary = run.wait_for(lambda summary: len(summary.workers) == 2)
    for worker in summary.workers:
        assert "the run uses target, workload=toy, which russet" in worker.problem
        until(lambda worker=worker: f"Worker {worker.id} is refused: the run uses" in run.output(run.trainer))
