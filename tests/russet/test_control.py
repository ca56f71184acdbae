"""Whole runs on Gymnasium tasks, through real processes."""

import os
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import closing

import orjson
import psutil
import pytest
from rich.console import Console

from russet.errors import UserError
from russet.host.redis_server import RedisServer, choose_url, free_port
from russet.recipe.control import DEFAULTS
from russet.recipe.schema import build_recipe, read_overrides, read_recipe
from russet.run.preflight import Request
from russet.run.train import train
from tests.support.processes import BIN, ROOT
from tests.support.runs import Run, running, russet, until

RECIPE = """
[env]
name = "gym:simulators:Sides-v0"
[control]
envs = 4
segment_steps = 16
total_steps = 3840
[train]
learning_rate = 0.005
[eval]
prompts = 4
"""
TEXT_WORDS = re.compile(r"\b(tokens?|prompts?|groups?|flat|answers?|score)\b", re.IGNORECASE)


@pytest.fixture
def run(tmp_path):
    """Yield a `Run` of a user's own task, whose module stands beside the recipe."""
    shutil.copy(ROOT / "tests" / "support" / "simulators.py", tmp_path)
    driver = Run(tmp_path, None)
    driver.env = dict(os.environ)
    driver.recipe.write_text(RECIPE)
    yield driver
    driver.close()


def without(folder, *modules):
    """Return the variables under which these modules seem not to be installed."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({modules!r}))\n")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}


def test_a_run_without_torch_learns_resumes_and_is_shown_scored_and_played(run):
    run.env |= without(run.root / "hidden", "torch", "mlx", "mlx_lm")
    run.train(weights__keep_anchors=4)
    summary = run.finish()
    assert (summary.steps, summary.reason) == (30, "it reached control.total_steps=3840")
    assert summary.eval[0].score < 8 < summary.eval[-1].score
    assert max(run.fresh_mismatches()) < 1e-5

    run.train(control__total_steps=4200, train__groups_per_step=3)
    summary = run.finish()
    assert sum(row["tokens"] for row in run.rows("metrics.jsonl")) == 3840 + 2 * 192
    assert sorted(run.trained_ids()) == list(range(66))

    page = re.sub(r"<style>.*</style>|<[^>]*>", " ", (run.dir / "report.html").read_text(), flags=re.DOTALL)
    status = run.command("status")
    assert "Held-out return" in page
    assert "Segments: 66 trained" in status
    for text in (
        page,
        status,
        run.command("why"),
        run.output(run.trainer),
        (run.dir / "logs/worker-1.log").read_text(),
    ):
        assert TEXT_WORDS.findall(text) == []

    assert summary.versions[0].version > 0
    scored = russet("eval", f"{run.dir}@0", run.dir, "--episodes", 4, "--json")
    result = orjson.loads(scored.stdout or "null")
    assert [each["reward"] for each in result["models"]] == [summary.eval[0].score, summary.eval[-1].score]
    assert result["difference"]["low"] > 0

    run.command("export", run.root / "out")
    for name in ("policy.json", "policy.npz"):
        assert (run.root / "out" / name).read_bytes() == (run.dir / "model" / name).read_bytes()
    assert "pass --env gym:simulators:Sides-v0" in russet("eval", run.root / "out").stderr
    code = (
        "import sys, numpy.random; before = set(sys.modules); import russet; act = russet.load_policy(sys.argv[1]); "
        "print(act([0, 0.3]), act([1, 0.3]), *{name.partition('.')[0] for name in set(sys.modules) - before}"
        " - sys.stdlib_module_names - {'numpy'})"
    )
    for folder in (run.root / "out", run.dir / "model"):
        assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "5 6 russet\n"


def test_killing_a_worker_redis_and_the_trainer_leaves_a_run_that_finishes_and_learns(run):
    url = choose_url(None)
    with closing(RedisServer(url, run.root / "redis.log")) as redis:
        run.train("--redis", url, control__total_steps=10**9, queue__worker_timeout=2, train__checkpoint_every=5)
        victim = run.worker("victim")
        run.wait_for(lambda summary: summary.steps >= 6)
        simulators = psutil.Process(victim.pid).children()
        victim.kill()
        survivor = run.worker("survivor")
        run.wait_for(lambda summary: sum(worker.groups > 0 for worker in summary.workers) == 2)
        redis.process.kill()
        run.wait_for_line(run.trainer, "Redis is back")
        run.trainer.kill()
        run.trainer.wait()
        steps = len(run.rows("metrics.jsonl")) + 30
        run.train("--redis", url, control__total_steps=steps * 128)
        summary = run.finish()
        assert survivor.wait(60) == 0
    assert (summary.state, summary.term, summary.steps) == ("finished", 2, steps)
    assert len(set(run.trained_ids())) == len(run.trained_ids()) == summary.prompts.trained == 2 * steps
    assert summary.eval[0].score < 8 < summary.eval[-1].score
    assert simulators
    assert not any(map(running, simulators))


def test_a_lender_must_allow_the_task_and_its_faults_get_receipts(run):
    faults = run.root / "faults"
    faults.mkdir()
    for fault in ("raise", "nan-reward", "hang"):
        (faults / fault).touch()
    name = "simulators:Faulty-v0"
    settings = {"env__timeout": 2, "queue__max_attempts": 1, "eval__prompts": 0, "control__total_steps": 10**6}
    run.train(
        "--workers", 0, "--listen", f"127.0.0.1:{free_port()}", env__name=name, env__args__faults=faults, **settings
    )
    run.worker_env()
    token = run.command("invite", "lender").split()[-1]
    env = run.env | {"RUSSET_HOME": str(run.root / "home"), "RUSSET_CACHE": str(run.root / "cache"), "RUSSET_NICE": "0"}
    refused = run.start([BIN / "russet", "join", token], env)
    assert refused.wait(60) == 2
    assert f"--allow {name}" in run.output(refused)

    lender = run.start([BIN / "russet", "join", token, "--allow", name, "--on-battery"], env)
    summary = run.wait_for(lambda summary: summary.steps >= 2)
    assert (summary.dropped["env_error"], summary.dropped["bad_reward"]) == (2, 1)
    # Each failed segment is replaced, so the run still reaches its total.
    assert (summary.prompts.failed, summary.prompts.enqueued) == (3, 2 * summary.target_steps + 3)
    assert summary.standings[0].conclusive >= 4
    assert summary.standings[0].failed == 0
    with urllib.request.urlopen(summary.metrics_url) as response:
        assert f'russet_run_info{{run="{summary.run}",workload="control"}} 1' in response.read().decode()
    why = until(lambda: russet("why", env=env).stdout)
    assert "Not counted: 1 bad_reward. Last time, the reward is nan. The simulator gave" in why
    assert "takes no prompts" in russet("enqueue", run.prompts(2), "--dir", run.dir).stderr

    run.command("stop")
    assert run.finish().state == "stopped"
    assert lender.wait(60) == 0
    assert not (run.root / "cache" / "weights").exists()
    assert (run.dir / "model" / "policy.npz").exists()


@pytest.mark.parametrize(
    ("fault", "error"), [("always", "RuntimeError: a joint came off"), ("always-hang", "stood still for 2 s")]
)
def test_a_simulator_that_always_fails_ends_the_run_with_its_error(run, fault, error):
    (run.root / "faults").mkdir()
    (run.root / "faults" / fault).touch()
    run.train(env__name="gym:simulators:Faulty-v0", env__args__faults=run.root / "faults", env__timeout=2)
    summary = run.finish(status=1)
    assert f"{error} (simulators.py, line" in summary.reason
    assert (summary.steps, summary.prompts.failed) == (0, 0)
    assert ("Traceback" in (run.dir / "logs" / "worker-1.log").read_text()) == (fault == "always")


@pytest.mark.parametrize(
    ("recipe", "assignment", "message"),
    [
        ("cartpole", "train.lora_rank=4", "train.lora_rank is for language models"),
        ("cartpole", "rollout.group_size=4", "rollout.group_size is for language models"),
        ("halfcheetah", "env.args.healthy_z_range=[0.7, inf]", "write a large number such as 1e30"),
        ("cartpole", "env.name=CartPole-v1", "Write env.name as gym:ID"),
        ("quickstart", "control.gamma=0.9", "control.gamma is for Gymnasium tasks"),
        ("cartpole", "env.name=gym:CartPol-v1", "CartPol. doesn't exist. Did you mean: .CartPole"),
    ],
)
def test_a_mistake_is_named_before_the_run_starts(tmp_path, recipe, assignment, message):
    with pytest.raises(UserError, match=message):
        train(Request(recipe, read_recipe(recipe), read_overrides([assignment])), tmp_path, Console())
    assert not (tmp_path / "run.json").exists()


def test_a_reward_function_in_a_module_called_gym_is_still_one(tmp_path):
    (tmp_path / "gym.py").touch()
    (tmp_path / "r.toml").write_text("model.name = 'a/b'\nenv.name = 'gym:reward'\n")
    assert not build_recipe(read_recipe(str(tmp_path / "r.toml"))).is_control


def test_the_manual_lists_the_defaults_of_a_control_run():
    rows = re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)` \|", (ROOT / "docs" / "control.md").read_text(), re.MULTILINE)
    assert {key: orjson.loads(value) for key, value in rows} | {"model.name": "mlp"} == DEFAULTS
