"""A run's folder: what is in it, and who is using it."""

import os
import re
import secrets
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import orjson
import xxhash
from filelock import FileLock, Timeout

from russet.environments.config import EnvSection
from russet.environments.registry import runs_user_code
from russet.errors import UserError, brief
from russet.files.atomic import atomic_write
from russet.files.journal import Journal
from russet.queues.messages import Message, Unreadable
from russet.queues.summary import Summary
from russet.remote.listening import Listening

Stored = TypeVar("Stored", bound=Message)
_WRITTEN = (
    "adapter",
    "base.safetensors",
    "checkpoints",
    "failed.jsonl",
    "metrics.jsonl",
    "model",
    "report.html",
    "samples.jsonl",
    "summary.json",
    "worker.env",
)


class RunFile(Message):
    """run.json: what a run must remember between its terms. It holds the Redis password."""

    run: str
    term: int
    settings: dict[str, Any]
    overrides: dict[str, Any]
    revision: str
    store: str | None
    """None for the folder `store` beside this file."""
    redis_url: str
    own_redis: bool
    listening: Listening | None = None
    index: str | None = None
    """The digest of the index that it published."""
    uploads: bool = False
    """Its checkpoints go to its store."""


def new_run_id(name: str) -> str:
    label = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:24] or "run"
    return f"{label}-{secrets.token_hex(4)}"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.base = self.path / "base.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.held_out = Journal(self.path / "held-out.jsonl")
        self.invites = self.path / "invites.json"
        self.logs = self.path / "logs"
        self.worker_env = self.path / "worker.env"
        self.description = self.path / "description"
        """The model's config and tokenizer, as workers get them."""
        self._lock = self.path / "lock"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other trainers out. The system lets go of the lock if this process dies."""
        if not (self.path / "run.json").exists() and (taken := [n for n in _WRITTEN if (self.path / n).exists()]):
            raise UserError(
                f"{self.path} is not a run's folder, and a run would replace its {taken[0]}. Use another --dir."
            )
        lock = FileLock(self._lock)
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)  # `russet status` holds it for a moment.
            (self.path / "starting").touch()
        except Timeout:
            raise UserError(
                f"Another `russet train` is using {self.path}. End it with `russet stop --dir {self.path}`, "
                "or use another --dir."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {brief(error)}. Use another --dir.") from error
        try:
            yield
        finally:
            self.started()
            lock.release()

    @property
    def holder(self) -> str:
        """Stands for this folder on this machine. A copy of it elsewhere has another."""
        return xxhash.xxh3_64_hexdigest(os.fsencode(f"{socket.gethostname()} {self.path.resolve()}"))

    def started(self) -> None:
        """From here on, summary.json is this trainer's and not the last one's."""
        (self.path / "starting").unlink(missing_ok=True)

    def in_use(self) -> bool:
        if not self._lock.exists():
            return False
        try:
            with FileLock(self._lock, timeout=0.1):  # Long enough to outlast another command's look.
                return False
        except Timeout:
            return True
        except OSError:
            return False  # A folder that cannot be written holds no trainer of this user's.

    def run_file(self) -> RunFile | None:
        return self._read("run.json", RunFile)

    def existing_run(self) -> RunFile:
        if not (found := self.run_file()):
            if self.in_use():
                raise UserError(f"The run in {self.path} is still starting. Try again once it has written worker.env.")
            raise UserError(f"There is no run in {self.path}. Give the --dir that `russet train` used.")
        return found

    def saved_summary(self) -> Summary | None:
        return self._read("summary.json", Summary)

    def summary(self) -> Summary:
        """The summary as it holds now, whether or not the trainer is alive."""
        # In this order: a trainer that ends between the two has written its last summary by then.
        alive = self.in_use()
        summary = self.saved_summary() or Summary(run=self.existing_run().run)
        if not alive:
            return summary.without_trainer()
        if summary.state != "running" and (self.path / "starting").exists():
            return summary.model_copy(update={"state": "running", "reason": None, "activity": "starting"})
        return summary

    def report(self, summary: Summary) -> str:
        from russet.monitoring.report import render_report

        return render_report(
            summary, *(Journal(self.path / name).rows() for name in ("metrics.jsonl", "samples.jsonl"))
        )

    def store_location(self, run_file: RunFile | None) -> str:
        return (run_file and run_file.store) or str((self.path / "store").absolute())

    def save_run_file(self, run_file: RunFile) -> None:
        with atomic_write(self.path / "run.json", mode=0o600) as file:
            file.write(run_file.encode())

    def save_summary(self, summary: Summary) -> None:
        with atomic_write(self.path / "summary.json", durable=summary.state != "running") as file:
            file.write(orjson.dumps(summary.model_dump(), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))

    def save_worker_env(self, variables: dict[str, str]) -> None:
        with atomic_write(self.worker_env, mode=0o600) as file:
            file.write("".join(f"{key}={shlex.quote(value)}\n" for key, value in variables.items()).encode())

    def _read(self, name: str, kind: type[Stored]) -> Stored | None:
        try:
            return kind.decode((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, Unreadable) as error:
            raise UserError(f"{self.path / name}: {brief(error)}. Check that this russet may read it.") from error


def worker_variables(run_file: RunFile, env: EnvSection) -> dict[str, str]:
    """Whoever uses them trusts the run, so they allow its environment."""
    own_code = {"RUSSET_ALLOW": env.name} | ({"RUSSET_ENV_PATH": env.path} if env.path else {})
    return (own_code if runs_user_code(env) else {}) | {
        "RQ_WORKER_CLASS": "russet.Worker",
        "RQ_QUEUE_CLASS": "russet.Queue",
        "RQ_REDIS_URL": run_file.redis_url,
        "RUSSET_RUN": run_file.run,
    }
