"""Whole runs on tasks with tools, and on a user's own environment."""

import os
import shutil

import orjson
import pytest

from russet.host.redis_server import free_port
from russet.queues.invites import read_invite
from tests.support.data import public
from tests.support.runs import BIN, ROOT, russet
from tests.support.tasks import searching_model, task_server

EXAMPLE = ROOT / "examples" / "second_try.py"
# At twice this rate the model can collapse to one answer, and the gain is then mostly noise.
LEARNING = {
    "train__learning_rate": 2e-3,
    "train__groups_per_step": 8,
    "train__steps": 24,
    "rollout__max_new_tokens": 24,
}


def gain(run):
    """Return the mean reward of the last four steps, less that of the first four."""
    rewards = [row["reward"] for row in run.rows("metrics.jsonl")]
    return (sum(rewards[-4:]) - sum(rewards[:4])) / 4


def test_search_trains_on_both_engines_with_a_local_and_a_shared_retriever(run):
    xquad = public("xquad/xquad.en.json")
    index = run.root / "index"
    built = russet("index", xquad, "--out", index, "--store", run.root / "store").stdout
    assert "Indexed 240 passages" in built
    run.env["RUSSET_API_KEY"] = "hunter2"
    with task_server("search", "--index", index, "--traces", run.root / "traces", env=run.env) as url:
        run.train(
            *("--workers", 0, "--store", run.root / "store", "--listen", f"127.0.0.1:{free_port()}"),
            f"--set={built.split()[-1]}",
            model__name=searching_model(run.root / "model", "lfm2"),
            env__name="search",
            env__retriever_url=url,
            env__shaping=0.5,
            env__passages=1,
            data__path=xquad,
            data__epochs=100,
            rollout__max_new_tokens=400,
        )
        run.worker_env()
        invite = read_invite(run.command("invite", "ada"))

        def worker(engine, retriever, **variables):
            cache = str(run.root / engine / retriever)
            return run.worker(f"{engine} {retriever}", engine, RUSSET_CACHE=cache, RUSSET_GROUPS="1", **variables)

        # The invited worker fetches the index through the TLS proxy, and the other local one from the store.
        # The rest have no room for it.
        workers = [
            worker("mlx", "local", RQ_REDIS_URL=invite.url(run.root)),
            worker("mlx", "shared", RUSSET_CACHE_GB="0.0001"),
            worker("torch", "local"),
            worker("torch", "shared", RUSSET_CACHE_GB="0.0001"),
        ]
        run.wait_for(lambda summary: [each.receipts.get("trained", 0) > 1 for each in summary.workers] == [True] * 4)
        run.command("stop")
        summary = run.finish()
    assert ["shared retriever" in run.output(each) for each in workers] == [False, True] * 2
    assert ["local copy" in run.output(each) for each in workers] == [True, False] * 2
    assert [(each.failed, each.conclusive > 0) for each in summary.standings] == [(0, True)] * 4
    assert {row["grad_norm"] > 0 for row in run.rows("metrics.jsonl")} == {True}
    assert max(run.fresh_mismatches()) < 1e-4
    assert any(row["answer"]["passages"] for row in run.rows("../traces"))
    holds_key = {b"hunter2" in path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}
    assert holds_key == {False}


def test_the_example_environment_is_learnt_and_only_by_workers_that_have_it_and_allow_it(run):
    assert len(EXAMPLE.read_text().splitlines()) < 25
    shutil.copy(EXAMPLE, run.root)
    other = run.root / "other"
    other.mkdir()
    (other / EXAMPLE.name).write_text(EXAMPLE.read_text().replace("1 /", "2 /"))
    run.env["RUSSET_ENGINE"] = "torch"  # On a CPU it samples these episodes twice as fast as MLX.
    run.train(env__name="second_try:SecondTry", data__epochs=0, **LEARNING)
    for variables, message in [
        ({"RUSSET_ALLOW": ""}, "--allow second_try:SecondTry"),
        ({"RUSSET_ENV_PATH": str(run.dir)}, "No module named 'second_try'"),
        ({"RUSSET_ENV_PATH": str(other)}, "and this worker has version"),
    ]:
        worker = run.worker("refusing", "mlx", **variables)
        assert (worker.wait(100), message in run.output(worker)) == (2, True)
    run.command("enqueue", run.prompts(3000))
    summary = run.finish()
    assert gain(run) > 0.08
    assert any("has version" in (each.problem or "") for each in summary.workers)

    held_out = run.prompts(60, "held-out.jsonl", seed=1)
    flags = ("--data", held_out, "-k", 4, "--temperature", 0.3, "--json", "--traces", run.root / "traces")
    scored = russet("eval", run.model, run.dir, *flags, env=run.env | {"RUSSET_ENGINE": "mlx"})
    result = orjson.loads(scored.stdout)
    before, after = (model["pass_at"] for model in result["models"])
    assert after["1"]["low"] < after["1"]["value"] <= after["4"]["value"]
    assert 0 < result["difference"]["value"] == pytest.approx(after["1"]["value"] - before["1"]["value"])
    traces = run.rows("../traces")
    assert (len(traces), {len(row["turns"]) for row in traces}) == (2 * 60 * 4, {1, 3})


def test_the_example_is_learnt_through_a_task_server_whose_outage_costs_no_prompt(run):
    listen = ("--listen", f"127.0.0.1:{free_port()}")
    serve = [BIN / "russet", "serve", "second_try:SecondTry", *listen, "--set", f"env.path={EXAMPLE.parent}"]
    (run.root / "secrets").write_bytes("RUSSET_API_KEY = 'hunter2'\r\n".encode("utf-16"))
    run.env["RUSSET_ENV_FILE"] = str(run.root / "secrets")
    server = run.start(serve, os.environ | {"RUSSET_API_KEY": "hunter2"})
    run.wait_for_line(server, "Serving")
    task = {"env__name": "second_try:SecondTry", "env__url": f"http://{listen[1]}", "data__path": run.prompts(5000)}
    run.train("--workers", 0, queue__max_attempts=1, queue__backoff=0.2, **task, **LEARNING)
    run.worker("keyless", "torch", RUSSET_GROUPS="8")
    run.wait_for(lambda summary: summary.steps)
    server.kill()
    run.wait_for(lambda summary: summary.dropped["env_error"] > 10)
    run.start(serve, run.env)
    summary = run.finish()
    assert (summary.state, summary.prompts.failed) == ("finished", 0)
    assert gain(run) > 0.08
    assert "RUSSET_ALLOW" not in (run.dir / "worker.env").read_text()
