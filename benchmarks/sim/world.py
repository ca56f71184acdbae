"""One seed's run: a recipe and a fleet drawn at random, and an operator who restarts whatever dies."""

import contextlib
import math
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import orjson
from greenlet import getcurrent

from benchmarks.sim import redis
from benchmarks.sim.guarantees import Guarantees
from benchmarks.sim.hosts import Bucket, Host
from benchmarks.sim.scheduler import Process, Scheduler, now, sleep
from benchmarks.sim.threads import Event
from benchmarks.sim.workload import GROUP_SIZE, ROWS, UNSOUND_KINDS
from russet.consumers.connection import GaveUp
from russet.consumers.settings import Settings
from russet.consumers.worker import serve_run
from russet.errors import UserError
from russet.producers.prompts.enqueue import enqueue
from russet.queues.client_channel import ClientChannel
from russet.queues.connection import FIELD, OUTAGE_ERRORS
from russet.queues.tasks import ONLY_TASK
from russet.recipe.tasks import task_key
from russet.run.folder import RunFolder
from russet.run.preflight import Request
from russet.run.train import train

EXPECTED_ERRORS = (UserError, *OUTAGE_ERRORS)
"""What a fault may cause. Any other exception is a bug."""
SETTLING_SECONDS = 20.0
"""This long after the last fault, its effects are over, and no process may fail any more."""
SECONDS_TO_FINISH = 900.0
PATIENCE = 30.0
WORKER = Settings(None, None, PATIENCE, 1e9, True, frozenset(), "", "", 0.0)
CONSOLE: Any = SimpleNamespace(is_terminal=False, print=lambda *_: None)


class World:
    """Owns everything that is simulated for one seed. Its files go in `root`."""

    def __init__(self, seed: int, root: Path, trace: bool = False) -> None:
        self.scheduler = Scheduler(seed)
        self.rng = self.scheduler.rng
        self.root = root
        self.guarantees = Guarantees(self)
        self.redis = redis.Server(self._on_entry)
        self.bucket = Bucket()
        self.operator = Process(self.scheduler, "operator", Host(self, "operator"))
        self.workers = [Host(self, f"worker{number}") for number in range(self.rng.choice([1, 2, 2, 3]))]
        self.trainer_host = Host(self, "trainer0")
        self.run: str | None = None
        """The run's id, once its first trainer has announced it."""
        self.settings = self._draw_settings()
        self.overrides: dict[str, Any] = {}
        self.spoil_batch = False
        self.judge_down_until = 0.0
        self.faults: Counter[str] = Counter()
        self.faulty_until = 0.0
        self.steps_reached: set[str] = set()
        self.steps_crashed_at: set[str] = set()
        self.done = Event()
        """Set once the run has finished for good."""
        self._trace = trace
        self._rows: dict[int, dict[str, Any]] = {}
        self._in_doubt: set[int] = set()
        self._all_enqueued = True
        self._ended_undisturbed = False

    @property
    def trainer(self) -> Process | None:
        """The process of the trainer that the operator means to have the run."""
        return self.trainer_host.process

    @property
    def undisturbed(self) -> bool:
        return now() > self.faulty_until + SETTLING_SECONDS

    def log(self, text: str) -> None:
        """Print a line of the trace, if there is one."""
        if self._trace:
            print(f"{now():8.3f}  {getcurrent().process.name:9} {text}")

    def note_fault(self, kind: str, detail: str = "", seconds: float = 0.0) -> float:
        """Count a fault at the moment that it takes effect, and return the time at which it is over."""
        self.faults[kind] += 1
        self.faulty_until = max(self.faulty_until, now() + seconds)
        self.log(f"FAULT {kind} {detail}" + (f" for {seconds:.1f} s" if seconds else ""))
        return now() + seconds

    def simulate(self) -> None:
        """Run to the end. Raises Violation."""
        self.operator.spawn(self._operate)
        self.scheduler.run(self.guarantees.after_event)

    def _draw_settings(self) -> dict[str, Any]:
        choice = self.rng.choice
        return {
            "model.name": "none",
            "rollout.group_size": GROUP_SIZE,
            "train.steps": choice([6, 1000, 1000]),
            "train.groups_per_step": choice([2, 3, 5]),
            "train.max_staleness": choice([None, None, 0, 1, 3]),
            "train.checkpoint_every": choice([1, 2, 3]),
            "train.upload_checkpoints": choice([False, True]),
            "eval.every": choice([0, 4]),
            "queue.max_attempts": choice([2, 4, 4]),
            "queue.backoff": 0.5,
            "queue.worker_timeout": choice([2, 4, 8, 30]),
            "queue.stall_timeout": choice([16, 300]),
            "queue.max_hold": choice([0, 3, 1800]),
            "verify.always": choice([False, False, True]),
            "verify.first": 3,
            "weights.anchor_every": choice([2, 5, 50]),
            "weights.keep_anchors": choice([1, 2]),
        }

    def _draw_rows(self, count: int) -> list[dict[str, Any]]:
        """Return new rows, a few of which are flat or faulty."""
        kinds = self.rng.choices(["sound", "flat", *UNSOUND_KINDS], [150, 40, 4, 4, 2, 1], k=count)
        numbers = range(len(self._rows), len(self._rows) + count)
        self._rows |= {number: _row(number, kind) for number, kind in zip(numbers, kinds, strict=True)}
        return [self._rows[number] for number in numbers]

    def _write_rows(self, name: str, rows: list[dict[str, Any]]) -> str:
        (self.root / name).write_bytes(b"\n".join(map(orjson.dumps, rows)))
        return str(self.root / name)

    def _add_prompts(self) -> None:
        """Give the recipe one task or a mix of two, each with a file of prompts or else with rows that are enqueued."""
        rng = self.rng
        tasks = rng.choice([[ONLY_TASK], [ONLY_TASK], ["one", "two"]])
        self._all_enqueued = rng.random() < 0.7
        held_out = [_row(ROWS + number, "sound") for number in range(rng.choice([0, 1, 2]))]
        self.settings["eval.prompts"] = len(held_out)
        for task in tasks:
            own: dict[str, Any] = {"env.name": "quickstart"} | ({"weight": rng.choice([1, 3])} if task else {})
            if self._all_enqueued:
                own["data.path"] = self._write_rows(f"rows{task}.jsonl", self._draw_rows(30 // len(tasks)))
            else:
                own["data.epochs"] = 0
            if held_out:
                own["data.eval_path"] = self._write_rows("held-out.jsonl", held_out)
            self.settings |= {task_key(task, key): value for key, value in own.items()}
        if not self._all_enqueued:
            self.settings["train.steps"] = 1000
            self.operator.spawn(lambda: self._enqueue_and_drain(tasks))

    def _operate(self) -> None:
        """Start everything, wait for the run to finish and its workers to exit, and check what it left."""
        self._add_prompts()
        self.log(f"{self.settings}")
        self.start_trainer(self.trainer_host)
        for host in self.workers:
            self._start_worker(host)
        while not self.done.wait(10):
            if now() > self.faulty_until + SECONDS_TO_FINISH:
                self.scheduler.fail(f"8: the run has not ended {SECONDS_TO_FINISH:.0f} s after the last fault")
        deadline = now() + SETTLING_SECONDS + (0 if self._ended_undisturbed else 2 * PATIENCE)
        while alive := sorted(
            {each.process.name for each in self.scheduler.fibers if each.process.alive} - {"operator"}
        ):
            if now() > deadline:
                self.scheduler.fail(f"8: the run has ended, and these have not exited: {alive}")
            sleep(1)
        self.guarantees.on_run_done(RunFolder(self.trainer_host.folder / "run"), self._rows, self._in_doubt)
        self.scheduler.stop()

    def _channel(self) -> ClientChannel:
        """Wait until there is a run, and return a command's access to it."""
        while not self.run:
            sleep(0.5)
        return ClientChannel(redis.Client(self.redis), self.run)

    def _enqueue_and_drain(self, tasks: list[str]) -> None:
        """Do as `russet enqueue` does a few times, and then as `russet stop --drain` does until that has worked."""
        channel = self._channel()
        for _ in range(3):
            rows = self._draw_rows(self.rng.randrange(6, 14))
            try:
                enqueue(channel, map(orjson.dumps, rows), self.rng.choice(tasks))
            except UserError as error:
                self.log(f"{error}")
                numbers = [row["number"] for row in rows]
                self._in_doubt.update(numbers)
                if "Nothing was enqueued" in str(error):
                    self.guarantees.refused_rows.update(numbers)
            sleep(self.rng.uniform(0, 10))
        self._all_enqueued = True
        while not self.done.wait(3):
            with contextlib.suppress(*OUTAGE_ERRORS):
                channel.request_stop(drain=True)

    def start_trainer(self, host: Host, delay: float = 0.0) -> None:
        """Run `russet train` on a host, and again whenever it exits before the run is over."""
        process = host.process = Process(self.scheduler, host.name, host)

        def restart() -> None:
            if host is self.trainer_host and not self.done.is_set():
                served = process in self.guarantees.terms
                self.start_trainer(host, self.rng.uniform(0.1, 2 if served else 5))

        process.on_exit = restart
        process.spawn(lambda: self._train(process), delay)

    def _train(self, process: Process) -> None:
        elsewhere = {"workers": 0, "redis": "redis://simulated", "store": "s3://simulated", "run": self.run}
        request = Request("sim", self.settings, dict(self.overrides), ignore_plan=True, **elsewhere)
        try:
            result = train(request, process.host.folder / "run", CONSOLE)
            state, reason = result.summary.state, result.summary.reason
        except EXPECTED_ERRORS as error:
            state, reason = "failed", repr(error)
        self.log(f"exits, {state}: {reason}")
        if process is self.trainer:
            drained = self._all_enqueued and reason.startswith("all that was enqueued")
            if (state == "finished" or drained) and result.exported:
                self._ended_undisturbed = self.undisturbed
                self.guarantees.on_trainer_done(process, self.undisturbed)
                self.done.set()
            elif self.undisturbed:
                self.scheduler.fail(f"8: with no fault to cause it, the run has {state}: {reason}")
        process.kill()

    def _start_worker(self, host: Host, delay: float = 0.0) -> None:
        """Run `rq worker` on a host, and again whenever it exits before the run is over."""
        process = host.process = Process(self.scheduler, host.name, host)
        stopping = Event()
        process.signal_handlers[signal.SIGTERM] = lambda *_: stopping.set()

        def serve() -> None:
            run = self._channel().run
            if not self.done.is_set():
                try:
                    serve_run(redis.Client(self.redis), run, WORKER, stopping.is_set, host.name)
                except GaveUp as error:
                    self.log(f"{error}")
                except UserError as error:
                    if "quarantined" not in str(error) or self.guarantees.spoiled_by[host.name] < 3:
                        raise
                    self.log(f"{error}")
            self.log("exits")
            process.kill()

        def restart() -> None:
            if not self.done.is_set():
                self._start_worker(host, self.rng.choice([0.2, 1, 1, 3, 6]))

        host.hung_until = -math.inf
        process.on_exit = restart
        process.spawn(serve, delay)

    def _on_entry(self, key: str, fields: dict[bytes, bytes]) -> None:
        self.guarantees.on_entry(key, fields)
        if key.endswith(":head"):
            self.run = orjson.loads(fields[FIELD])["spec"]["run"]
        if self._trace and ":heartbeats" not in key:
            self.log(f"{key.rpartition('}')[2]} {fields.get(FIELD, b'')[:400].decode()}")


def _row(number: int, kind: str) -> dict[str, Any]:
    return {"prompt": f"row {number}", "answer": "cat", "number": number, "kind": kind}
