"""Whole runs, through the real commands."""

import os
import signal
import stat
import subprocess

import mlx.core as mx
import mlx_lm
import numpy as np
import orjson
import psutil

from russet.queues.verdicts import DROPS
from russet.trainer.checkpoints import Checkpoints
from russet.weights.anchors import open_anchor
from russet.weights.planes import digest_of
from tests.support.runs import BIN, running, russet
from tests.support.s3 import BUCKET
from tests.support.tiny import prompts, reference_logprobs, write_rows


def digest(folder):
    """Return the digest of an exported model's weights."""
    return digest_of(open_anchor(folder / "model.safetensors"))


def test_reward_rises_through_the_whole_path_and_both_libraries_load_the_export(run, s3_server):
    run.fresh = True  # This run goes through the installed executables, as a user's does.
    run.env |= s3_server | {"RUSSET_ENGINE": "torch"}
    data = {"data__path": run.prompts(3000), "data__eval_path": run.prompts(40, "held-out.jsonl", seed=1)}
    learning = {"train__learning_rate": 3e-3, "train__groups_per_step": 8, "train__target_reward": 0.95}
    run.train("--store", f"s3://{BUCKET}/runs", eval__prompts=40, eval__every=5, **data, **learning)
    summary = run.finish()
    metrics = run.rows("metrics.jsonl")
    output = run.output(run.trainer)
    assert summary.state == "finished"
    assert summary.eval[0].score < 0.5
    assert summary.eval[-1].score > 0.8
    assert metrics[0]["reward"] < 0.4 < 0.95 <= metrics[-1]["reward"]
    assert [score.step for score in summary.eval] == [*range(0, summary.steps, 5), summary.steps]
    assert all(score.version == score.step and score.prompts == 40 for score in summary.eval)
    assert {row["mismatch"] < 1e-4 for row in metrics if row["staleness"] == 0} == {True}
    assert "delta" in {version.kind for version in summary.versions}
    assert output.count("\nstep ") == summary.steps
    assert f"Held-out score: {summary.eval[0].score:.3f} at step 0 -> " in output
    assert output.endswith(f"Model: {run.dir / 'model'}\nBest model: {run.dir / 'best'}\n")

    last = run.root / "last"
    earlier = run.root / "earlier"
    run.command("export", last)
    run.command("export", "--version", summary.version - 1, earlier)
    assert digest(run.dir / "model") == digest(last) != digest(earlier)
    tokens = np.random.default_rng(0).integers(3, 13, 512).tolist()
    model, tokenizer = mlx_lm.load(str(last))
    model.set_dtype(mx.float32)
    logits = model(mx.array([tokens]))[0, :-1]
    by_mlx = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))[range(511), tokens[1:]]
    np.testing.assert_allclose(by_mlx, reference_logprobs(last, tokens[:1], tokens[1:]), atol=1e-3)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "cat"}]) == [1, 3]


def test_an_mlx_and_a_torch_worker_started_by_hand_train_on_prompts_enqueued_later_until_drained(run):
    run.train("--workers", 0, data__epochs=0)
    workers = [run.worker(f"on {engine}", engine) for engine in ("mlx", "torch")]
    assert stat.S_IMODE((run.dir / "worker.env").stat().st_mode) == 0o600
    joined = run.wait_for(lambda summary: [worker.version for worker in summary.workers] == [0, 0])
    info = subprocess.check_output([BIN / "rq", "info"], env=os.environ | run.worker_env(), text=True)
    assert [worker.id in info for worker in joined.workers] == [True, True]

    bad = write_rows(run.root / "bad.jsonl", [*prompts(5), {"prompt": "?", "answer": ""}])
    assert "line 6: the answer is empty" in russet("enqueue", bad, "--dir", run.dir).stderr
    run.command("enqueue", run.prompts(60))
    remote = os.environ | {"RUSSET_REDIS_URL": run.worker_env()["RQ_REDIS_URL"]}
    assert russet("enqueue", "-", "--run", joined.run, input=run.prompts(40).read_text(), env=remote).returncode == 0
    assert orjson.loads(russet("status", "--json", env=remote).stdout)["prompts"]["enqueued"] == 100
    run.command("stop", "--drain")

    summary = run.finish()
    assert [worker.wait(30) for worker in workers] == [0, 0]
    assert (summary.state, summary.prompts.trained + summary.prompts.flat) == ("stopped", 100)
    assert {worker.engine for worker in summary.workers if worker.receipts.get("trained")} == {"mlx", "torch"}
    printed = orjson.loads(run.command("status", "--json"))
    assert printed == orjson.loads((run.dir / "summary.json").read_bytes())
    assert set(printed["dropped"]) == set(DROPS)


def test_ctrl_c_checkpoints_and_leaves_no_process_and_the_run_resumes(run):
    run.train(piped=True, data__path=run.prompts(50), data__epochs=1000, train__checkpoint_every=0)
    run.trainer.stdout.close()  # In `russet train | tee`, the same Ctrl-C ends the reader.
    run.wait_for(lambda summary: summary.steps >= 3)
    children = psutil.Process(run.trainer.pid).children(recursive=True)
    assert any("redis" in child.name() for child in children)
    run.trainer.send_signal(signal.SIGINT)
    first = run.finish(status=130)
    assert not any(map(running, children))
    assert (first.state, first.prompts.in_flight) == ("stopped", 0)
    assert Checkpoints(run.dir / "checkpoints").latest().manifest.step == first.steps

    assert "cannot resume with 5" in russet("train", run.recipe, "--dir", run.dir, "--set", "seed=5").stderr
    assert "is stopped, not live" in russet("enqueue", run.prompts(1, "one.jsonl"), "--dir", run.dir).stderr
    run.train(train__steps=first.steps + 2)
    second = run.finish()
    assert (second.state, second.term, second.version) == ("finished", 2, first.version + 3)
    assert [row["step"] for row in run.rows("metrics.jsonl")] == list(range(1, first.steps + 3))
    assert len(set(run.trained_ids())) == second.prompts.trained == first.prompts.trained + 8
    assert second.prompts.enqueued == 50_000
    assert "already finished" in russet("train", run.recipe, "--dir", run.dir).stderr


def test_a_run_in_which_every_group_is_flat_ends_and_says_why(run):
    impossible = write_rows(run.root / "impossible.jsonl", [{"prompt": "animal: cup?", "answer": "unicorn"}])
    run.train("--workers", 0, data__epochs=0, train__max_idle=2)
    worker = run.worker("w")
    run.wait_for(lambda summary: summary.workers and summary.workers[0].version == 0)
    run.command("enqueue", "-", input=impossible.read_text() * 50_000)
    summary = run.finish()
    assert (summary.state, summary.steps, worker.wait(30)) == ("stopped", 0, 0)
    assert "the task is too hard" in summary.reason
    assert (run.dir / "model" / "model.safetensors").exists()
