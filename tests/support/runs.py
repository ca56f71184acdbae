"""Real `russet` and `rq` processes."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import orjson
import psutil

from russet.files.journal import Journal
from russet.run.folder import RunFolder
from tests.support.tiny import prompts, write_rows

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
FAULTY = {"RQ_WORKER_CLASS": "tests.support.faulty.Worker", "PYTHONPATH": str(ROOT)}
RECIPE = """
[model]
name = "{model}"
[env]
name = "quickstart"
[rollout]
max_new_tokens = 3
[train]
steps = 100000
groups_per_step = 4
learning_rate = 1e-4
max_learning_rate = 1
[eval]
prompts = 0
"""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.03)
    return result


def russet(*arguments, **options):
    command = [BIN / "russet", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False, **options)


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Run:
    def __init__(self, root, model):
        self.root, self.dir, self.recipe = root, root / "run", root / "tiny.toml"
        self.recipe.write_text(RECIPE.format(model=model))
        # An MLX worker starts several times sooner than a torch one.
        self.model, self.env = model, os.environ | {"RUSSET_ENGINE": "mlx", "RUSSET_GROUPS": "8"}
        self._started = []

    def prompts(self, count, name="prompts.jsonl", seed=0):
        return write_rows(self.root / name, prompts(count, seed))

    def train(self, *flags, piped=False, **settings):
        """Start `russet train`. A setting's key has __ for its dot."""
        sets = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
        self.trainer = self.start(
            [BIN / "russet", "train", self.recipe, "--dir", self.dir, *flags, *sets], self.env, piped
        )
        return self.trainer

    def worker_env(self):
        until(lambda: (self.dir / "worker.env").exists() or self.trainer.poll() is not None)
        assert self.trainer.poll() is None, self.output(self.trainer)
        return dict(line.split("=", 1) for line in (self.dir / "worker.env").read_text().splitlines())

    def worker(self, name, engine="torch", **variables):
        """A plain `rq worker`, which holds none of the trainer's variables."""
        env = os.environ | self.worker_env() | {"RUSSET_NAME": name, "RUSSET_ENGINE": engine} | variables
        return self.start([BIN / "rq", "worker"], env)

    def start(self, command, env, piped=False):
        log = self.root / f"process-{len(self._started)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                list(map(str, command)), stdout=subprocess.PIPE if piped else file, stderr=file, env=env, cwd=self.root
            )
        self._started.append((process, log))
        return process

    def output(self, process):
        return next(log for each, log in self._started if each is process).read_text()

    def command(self, name, *arguments, **options):
        result = russet(name, "--dir", self.dir, *arguments, env=self.env, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def summary(self):
        summary = RunFolder(self.dir).summary()
        counts = summary.prompts
        assert counts.enqueued == counts.waiting + counts.in_flight + counts.trained + counts.flat + counts.failed
        return summary

    def wait_for(self, condition):
        self.worker_env()

        def reached():
            if condition(summary := self.summary()):
                return summary
            assert self.trainer.poll() is None, self.output(self.trainer)
            return None

        return until(reached)

    def wait_for_line(self, process, text):
        until(lambda: text in self.output(process) or process.poll() is not None)
        assert process.poll() is None, self.output(process)

    def finish(self, status=0):
        assert self.trainer.wait(200) == status, self.output(self.trainer)
        assert orjson.loads((self.dir / "summary.json").read_bytes())["state"] != "running"
        return self.summary()

    def rows(self, name):
        return list(Journal(self.dir / name).rows())

    def trained_ids(self):
        """What the optimiser saw, in the final model's history."""
        return [number for row in self.rows("metrics.jsonl") for number in row["prompt_ids"]]

    def close(self, show=True):
        for process, log in self._started:
            process.kill()
            process.wait()
            if show:
                print(f"--- {process.args[:2]}\n{log.read_text()[-4000:]}")
