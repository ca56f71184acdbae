"""How runs stop, die and resume, and what they say meanwhile. Most use a control task, whose trainer starts soonest."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import closing

import orjson
import pytest

from russet.host.redis_server import RedisServer, choose_url
from russet.queues.connection import OUTAGE_ERRORS, connect
from russet.queues.invites import read_invite
from russet.queues.keys import Keys
from russet.run.folder import RunFolder
from russet.trainer.checkpoints import Checkpoints
from tests.support.processes import BIN
from tests.support.runs import Run, russet, until

RECIPE = """
[env]
name = "gym:CartPole-v1"
[control]
envs = 2
segment_steps = 16
total_steps = 100_000_000
[train]
groups_per_step = 2
[eval]
prompts = 0
"""
TWO_STEPS = 128


@pytest.fixture
def run(tmp_path):
    driver = Run(tmp_path, None)
    driver.dir = tmp_path / "my run's folder"
    driver.env = dict(os.environ)
    driver.recipe.write_text(RECIPE)
    yield driver
    driver.close()


@pytest.fixture
def own_redis(tmp_path):
    """Yield the URL of a Redis that no other test shares."""
    with closing(RedisServer(url := choose_url(None), tmp_path / "redis.log")):
        yield url


def test_a_run_with_no_workers_says_so_and_stop_fails_if_the_trainer_is_killed_meanwhile(run):
    run.train("--workers", 0)
    run.wait_for_line(run.trainer, "Waiting for a worker to join")
    line = re.search(r"Start a worker with: (.*); rq worker", run.output(run.trainer))[1]
    assert subprocess.check_output(["sh", "-c", f"{line}; echo $RUSSET_RUN"], text=True).strip() == run.summary().run
    refusal = russet("train", run.recipe, "--dir", run.dir).stderr
    assert shlex.split(refusal.split("`")[3]) == ["russet", "stop", "--dir", str(run.dir)]

    stop = run.start([BIN / "russet", "stop", "--drain", "--dir", run.dir], run.env)
    run.wait_for_line(stop, "Waiting for a worker to join")
    run.wait_for_line(run.trainer, "Draining")
    run.trainer.kill()
    assert stop.wait(60) == 1
    assert "the trainer died" in run.output(stop)
    assert russet("stop", "--dir", run.dir).returncode == 1

    # The request to drain was for the trainer that died.
    run.train("--workers", 0)
    run.wait_for(lambda summary: summary.term == 2)
    worker = run.worker("w")
    run.wait_for(lambda summary: summary.term == 2 and summary.steps)
    worker.terminate()
    assert (worker.wait(60), "Leaving: " in run.output(worker)) == (0, True)
    run.trainer.terminate()
    run.finish(status=128 + signal.SIGTERM)
    assert "Stopping: SIGTERM ended it" in (run.dir / "logs" / "trainer.log").read_text()
    assert "Draining" not in run.output(run.trainer)


KILLED_AFTER = """
import os, sys
from russet.cli.program import main
from russet.run.folder import RunFolder
from russet.weights.ownership import ClaimedStore

owner, name = (RunFolder, "save_run_file") if sys.argv.pop(1) == "record" else (ClaimedStore, "claim")
real = getattr(owner, name)
setattr(owner, name, lambda *arguments: (real(*arguments), os._exit(9)))
main()
"""


def test_a_finished_run_that_is_killed_as_it_resumes_trains_on_and_is_cleaned_up(run):
    run.train(control__total_steps=TWO_STEPS)
    store = run.dir / "store" / run.finish().run
    assert "Raise control.total_steps to go on" in russet("train", run.recipe, "--dir", run.dir).stderr
    for point in ("claim", "record"):
        flags = ("--dir", run.dir, f"--set=control.total_steps={2 * TWO_STEPS}")
        killed = run.start([BIN / "python", "-c", KILLED_AFTER, point, "train", run.recipe, *flags], run.env)
        assert killed.wait(100) == 9, run.output(killed)
    assert run.summary().state == "interrupted"

    unfinished = [run.dir / "checkpoints" / "000009" / "shard", run.dir / ".model.partial" / "policy.npz"]
    unfinished += [store / "checkpoints" / "1-1" / ".shard.0123abcd.partial", run.dir / ".run.json.0123abcd.partial"]
    for path in [*unfinished, run.dir / "notes.partial"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    run.train(train__upload_checkpoints=True, train__checkpoint_every=1)
    assert (run.finish().state, run.summary().steps) == ("finished", 4)
    assert "000009 is unfinished" in run.output(run.trainer)
    assert [path.name for path in run.dir.rglob("*.partial")] == ["notes.partial"]
    assert [path for path in store.rglob("*") if path.is_dir() and not any(path.iterdir())] == []
    assert len(list((store / "checkpoints").iterdir())) == 1


def test_stop_through_the_runs_own_redis_reads_the_outcome_before_that_redis_goes(run):
    run.train("--workers", 0)
    name = run.wait_for(lambda summary: summary.activity == "waiting for groups" and summary.versions).run
    stopped = russet("stop", "--redis", run.worker_env()["RQ_REDIS_URL"], "--run", name)
    assert (stopped.returncode, run.finish().state) == (0, "stopped"), stopped.stderr


def test_a_copy_of_a_live_run_is_refused_and_the_run_itself_resumes_at_once_after_a_crash(run, redis_url):
    run.train("--redis", redis_url, train__checkpoint_every=0)
    name = run.wait_for(lambda summary: summary.activity == "waiting for groups").run
    until(lambda: run.summary().versions)
    run.command("invite", "ada")
    copy = run.root / "copy"
    shutil.copytree(run.dir, copy, ignore=shutil.ignore_patterns("*.partial"))
    refused = russet("train", run.recipe, "--dir", copy, env=run.env)
    assert (refused.returncode, "If this folder is a copy" in refused.stderr) == (2, True), refused.stderr
    assert RunFolder(copy).existing_run().term == 1
    assert "in the original too" in " ".join(russet("revoke", "ada", "--dir", copy).stderr.split())

    worker = run.worker("w")
    run.wait_for(lambda summary: summary.steps)
    run.trainer.kill()
    run.trainer.wait()
    run.train()
    run.wait_for(lambda summary: summary.term == 2 and summary.steps)
    assert "another trainer" not in run.output(run.trainer)
    assert "no step after 0 was checkpointed" in run.output(run.trainer)

    # A copy that starts while the original is asleep cannot be refused. The original still saves its work.
    connect(redis_url).set(Keys(name).term, 3)
    summary = run.finish(status=1)
    worker.kill()
    assert "taken over" in summary.reason
    assert Checkpoints(run.dir / "checkpoints").latest().manifest.step == summary.steps > 0


def test_revoke_frees_a_redis_that_its_invite_keeps_full_and_stop_needs_no_redis(run, own_redis):
    run.train("--redis", own_redis)
    name = run.wait_for(lambda summary: summary.term).run
    invite = read_invite(run.command("invite", "ada"))
    operator = connect(own_redis)
    lender = connect(invite.url(run.root))

    def send():
        """Add a record under a worker id that the trainer does not read. Returns whether Redis took it."""
        try:
            return lender.xadd(Keys(name).records("ada.mac"), {"arrays": bytes(1 << 20)})
        except OUTAGE_ERRORS:
            return False

    for _ in range(4):
        assert send()
    operator.config_set("maxmemory", operator.info()["used_memory"] - (2 << 20))
    run.wait_for_line(run.trainer, "Redis is full")
    operator.delete(Keys(name).alive)  # As it expires once Redis has been full for a while.
    revoke = run.start([BIN / "russet", "revoke", "ada", "--redis", own_redis, "--run", name], run.env)
    until(lambda: not any([send(), send(), send()]) and revoke.poll() is not None, 60)
    assert revoke.returncode == 0, run.output(revoke)
    assert (run.summary().invites, operator.acl_users(), operator.keys("*:c:ada:*")) == ([], ["default"], [])

    operator.config_set("maxmemory", 1)
    run.command("stop")
    assert run.finish().state == "stopped"
    assert (run.dir / "model" / "policy.npz").exists()


def test_rq_suspends_and_counts_a_pool_of_workers_which_ends_with_the_run(run):
    run.train("--workers", 0)
    env = run.env | run.worker_env()
    pool = run.start([BIN / "rq", "worker-pool", "-n", 2], env)
    run.wait_for(lambda summary: len(summary.workers) == 2 and summary.steps)

    def rq(*arguments):
        return subprocess.check_output([BIN / "rq", *arguments], env=env, text=True)

    rq("suspend")
    run.wait_for(
        lambda summary: all("rq suspend" in (each.problem or "") and not each.leases for each in summary.workers)
    )
    run.wait_for_line(run.trainer, "Waiting for a worker that can work")
    paused = run.summary()
    prompts = paused.prompts
    info = rq("info", "--raw")
    assert f"{prompts.waiting}, {prompts.in_flight} executing, {prompts.trained} finished, 0 failed" in info
    assert (prompts.trained > 0, info.count(" suspended ")) == (True, 2)
    assert run.summary().work.tokens == paused.work.tokens
    assert "rq suspend" in run.output(pool)
    rq("resume")
    run.wait_for(lambda summary: summary.steps > paused.steps + 2)

    run.command("stop")
    assert pool.wait(60) == 0
    assert run.output(pool).count("is joining run") == 2
    assert orjson.loads(run.command("status", "--json"))["state"] == "stopped"

    del env["RUSSET_RUN"]
    late = run.start([BIN / "rq", "worker-pool"], env)
    assert late.wait(60) == 0
    assert run.output(late).count("Redis is out of reach") == 1
