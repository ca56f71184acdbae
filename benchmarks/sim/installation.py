"""Points russet's own modules at the simulation: its clock, threads, randomness, Redis, store and disks.

This changes the whole process for good, so the simulation runs in a process of its own.
"""

import builtins
import concurrent.futures
import contextlib
import datetime
import functools
import io
import logging
import os
import queue
import random
import secrets
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import filelock
import orjson
import psutil
from greenlet import getcurrent

from benchmarks.sim import redis, threads
from benchmarks.sim.hosts import BucketStore, Host
from benchmarks.sim.scheduler import now, sleep
from benchmarks.sim.workload import SimulatedActor, SimulatedWorkload
from benchmarks.sim.world import EXPECTED_ERRORS, World
from russet.consumers import actor, connection, weight_sync, worker
from russet.files.atomic import fsync_path
from russet.files.cache import cache_folder
from russet.host.redis_server import choose_url
from russet.models.source import ModelSource, locate_model
from russet.monitoring.exporter import serve_metrics
from russet.producers import redis_io
from russet.producers.coordinator import Coordinator
from russet.producers.dispatch.dispatcher import Dispatcher
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.producers.dispatch.fleet import Fleet
from russet.producers.dispatch.leases import Leases
from russet.queues import rq_view
from russet.queues.connection import connect, connect_checked
from russet.queues.text import TextSpec
from russet.queues.trainer_channel import TrainerChannel
from russet.recipe.schema import Recipe, build_recipe
from russet.run import watcher
from russet.run.best import export_best
from russet.run.export import save_report
from russet.run.folder import RunFolder
from russet.run.text_workload import TextWorkload
from russet.runtime import stay_awake_on_mains
from russet.trainer.checkpoints import Checkpoints
from russet.weights.downloads import download
from russet.weights.stores import open_store
from russet.weights.threads import split_across_threads

EPOCH = 1_800_000_000.0
"""The Unix time at which every simulation begins."""
_USUAL = SimpleNamespace(summaries=redis_io.SUMMARY_INTERVAL, large_record=connection.LARGE_RECORD_BYTES)


def _host() -> Host:
    return getcurrent().process.host


def _world() -> World:
    return _host().world


def _like(module: Any, **changes: Any) -> SimpleNamespace:
    """Return a copy of a module with some of its names replaced."""
    return SimpleNamespace(**vars(module) | changes)


class _Datetime(datetime.datetime):
    @classmethod
    def now(cls, tz: datetime.tzinfo | None = None) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(EPOCH + now(), tz)


class _Log:
    """Stands in for a module's logger. It feeds the trace. A logged exception that no fault causes is a bug."""

    def _write(self, message: str, *arguments: object, exc_info: bool = False) -> None:
        if exc_info and not isinstance(sys.exception(), EXPECTED_ERRORS):
            _world().scheduler.fail(f"{message}:\n{traceback.format_exc()}")
        _world().log(message % arguments)

    debug = info = warning = error = _write

    def log(self, level: int, *arguments: Any) -> None:
        self._write(*arguments)


def _set_signal_handler(number: int, handler: Any) -> Any:
    handlers = getcurrent().process.signal_handlers
    before, handlers[number] = handlers.get(number), handler
    return before


def _remove_tree(path: Path, ignore_errors: bool = False) -> None:
    """Do as `shutil.rmtree`, in an order that the seed decides and the file system does not."""
    with contextlib.suppress(*[OSError] * ignore_errors):
        names = sorted(os.listdir(path))
        _world().rng.shuffle(names)
        for child in (Path(path, name) for name in names):
            with contextlib.suppress(*[OSError] * ignore_errors):
                _remove_tree(child, ignore_errors) if child.is_dir() else child.unlink()
        os.rmdir(path)


@functools.lru_cache(8)
def _recipe(settings: bytes) -> Recipe:
    """Validate a recipe once, and not several times at every start of the trainer."""
    return build_recipe(orjson.loads(settings))


def _stand_ins() -> list[tuple[Any, Any]]:
    """List each object that russet's modules may have imported, with what replaces it."""
    primitives = ("Thread", "Timer", "Lock", "RLock", "Condition", "Event", "Semaphore")
    battery = lambda: SimpleNamespace(power_plugged=now() >= _host().on_battery_until)  # noqa: E731
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=0))
    return [
        (time, _like(time, monotonic=now, perf_counter=now, time=lambda: EPOCH + now(), sleep=sleep)),
        (datetime.datetime, _Datetime),
        (threading, SimpleNamespace(**{name: getattr(threads, name) for name in primitives})),
        (queue.SimpleQueue, threads.SimpleQueue),
        (concurrent.futures.ThreadPoolExecutor, threads.Executor),
        (split_across_threads, lambda items, work: [work(iter(items))]),
        (filelock.FileLock, threads.FileLock),
        (secrets, SimpleNamespace(token_hex=lambda size: _world().rng.randbytes(size).hex())),
        (random, _like(random, SystemRandom=lambda: _world().rng)),
        (signal, _like(signal, signal=_set_signal_handler)),
        (os, _like(os, getpid=lambda: 1, write=lambda *_: 0, **_file_functions())),
        (socket, SimpleNamespace(gethostname=lambda: _host().name)),
        (psutil, SimpleNamespace(sensors_battery=battery, Process=lambda: process)),
        (shutil, _like(shutil, rmtree=_remove_tree)),
        (fsync_path, lambda path: _host().change_file("sync", str(path))),
        (cache_folder, lambda: _host().folder),
        (connect, lambda url: redis.Client(_world().redis)),
        (connect_checked, lambda url, **_: redis.Client(_world().redis)),
        (open_store, lambda location, run: BucketStore(_world().bucket, run)),
        (download, lambda *arguments, **options: _world().bucket.download(*arguments, **options)),
        (choose_url, lambda earlier: "redis://unused"),
        (locate_model, lambda name, revision: ModelSource(name, "local")),
        (build_recipe, lambda settings: _recipe(orjson.dumps(settings))),
        (stay_awake_on_mains, lambda: None),
        (TextWorkload, SimulatedWorkload),
        # What only shows the run to people is left out.
        (serve_metrics, lambda *_, **__: contextlib.nullcontext("")),
        (worker._logging_stop, lambda _: contextlib.nullcontext()),
        (export_best, lambda *_: None),
        (save_report, lambda *_: None),
        (rq_view.Registry, lambda _: SimpleNamespace(update=lambda *_: None, forget=lambda: None)),
        (logging, _like(logging, FileHandler=lambda *_, **__: logging.NullHandler())),
    ]


def _as_step(function: Callable[..., Any], action: str) -> Callable[..., Any]:
    """Wrap a function that changes the file which it is given, so that a simulated thread's call is a step."""

    def changing(path: Any, *arguments: Any, **options: Any) -> Any:
        process = getattr(getcurrent(), "process", None)
        mode = arguments[0] if arguments and action == "write" else options.get("mode", "r")
        reads = action == "write" and mode in ("r", "rb")
        if process and process.alive and not reads and str(path).startswith(str(process.host.folder)):
            process.host.change_file(action, str(path))
        return function(path, *arguments, **options)

    return changing


@functools.cache
def _file_functions() -> dict[str, Callable[..., Any]]:
    actions = {"replace": "rename", "rename": "rename", "unlink": "remove", "rmdir": "remove", "mkdir": "make"}
    return {name: _as_step(getattr(os, name), action) for name, action in actions.items()}


def _observe(cls: type, name: str, before: Any = None, after: Any = None) -> None:
    """Call `before` with a method's arguments whenever it is called, and `after` with its object and its result."""
    method = getattr(cls, name)

    def observed(self: Any, *arguments: Any, **options: Any) -> Any:
        if before:
            before(*arguments)
        result = method(self, *arguments, **options)
        if after:
            after(self, result)
        return result

    setattr(cls, name, observed)


def _count(field: str) -> Callable[..., None]:
    """Return a function that adds one to a field of the calling thread's `Term`."""

    def add_one(*_: object) -> None:
        term = _world().guarantees.term
        setattr(term, field, getattr(term, field) + 1)

    return add_one


def install() -> None:
    """Replace what russet's modules have imported, and have the `Guarantees` told of what they check."""
    replacements = {id(original): stand_in for original, stand_in in _stand_ins()}
    for name, module in list(sys.modules.items()):
        if name.startswith("russet."):
            for key, value in vars(module).items():
                setattr(
                    module, key, _Log() if isinstance(value, logging.Logger) else replacements.get(id(value), value)
                )
    vars(os).update(_file_functions())  # For pathlib.
    io.open = builtins.open = _as_step(io.open, "write")
    actor.WORKLOADS["text"] = actor.ActorKind(TextSpec, SimulatedActor)
    RunFolder.holder = property(lambda self: self.path.parent.name)
    RunFolder.report = lambda self, summary: ""
    # At their own rates, these two polls would be most of the work.
    weight_sync.POLL_INTERVAL = 0.4
    watcher.POLL_SECONDS = 10.0

    _observe(Coordinator, "__init__", after=lambda self, _: _world().guarantees.on_coordinator(self))
    _observe(connection.RunConnection, "__init__", after=lambda self, _: _world().guarantees.on_worker_boot(self._boot))
    _observe(Checkpoints, "save", after=lambda _, checkpoint: _world().guarantees.on_checkpoint(checkpoint))
    _observe(Dispatcher, "on_record", _count("records"))
    _observe(EvaluationLedger, "accept", _count("held_out_answers"))
    _observe(Fleet, "add_receipt", lambda _, receipt: _world().guarantees.term.receipts.append(receipt))
    _observe(Leases, "close", lambda worker, lease, *_: _world().guarantees.on_lease_closed(worker, lease))
    _observe(Leases, "charge_attempt", lambda prompt, why, *_: _world().guarantees.on_attempt_charged(prompt, why))
    _observe(TrainerChannel, "send", lambda outgoing: outgoing.head and _host().step("send", "head"))


def vary_constants(rng: random.Random) -> None:
    """Set, for one seed, some constants that no guarantee may depend on."""
    redis_io.SUMMARY_INTERVAL = rng.choices([_USUAL.summaries, 4.0], [1, 9])[0]
    connection.LARGE_RECORD_BYTES = rng.choice([_USUAL.large_record, _USUAL.large_record, 230])
    threads.FileLock.holders.clear()
