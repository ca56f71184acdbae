"""The worker's loop: honour the run's spec, decode what is leased, and send it back graded."""

import functools
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import orjson
import psutil

from russet.consumers.connection import RunConnection
from russet.consumers.fetcher import Fetcher
from russet.consumers.identity import Identity
from russet.consumers.prefetch import PrefetchDepth
from russet.consumers.settings import Settings
from russet.consumers.text.engines.choice import engine_name, load_engine, machine_for
from russet.consumers.text.engines.protocol import Engine
from russet.consumers.text.environment import UPGRADE, environment_for
from russet.consumers.text.episodes import Episodes, make_record
from russet.consumers.text.memory import GB, Machine, groups_that_fit, weight_bytes
from russet.consumers.text.rollouts import Rollouts
from russet.consumers.text.self_check import check_engine
from russet.consumers.weight_sync import RETRY_AFTER, WeightSync
from russet.environments.chat import Tokenizer
from russet.environments.protocol import Environment, Unavailable
from russet.environments.token_env import TokenEnv, TokenLimits
from russet.errors import UserError
from russet.queues.messages import Head
from russet.queues.text import TextSpec, TextTask
from russet.weights.downloads import Missing, download_model_files
from russet.weights.planes import PLANES, Mismatch, WeightFormat
from russet.weights.stores import StoreError

log = logging.getLogger(__name__)

REPORT_INTERVAL = 60.0
LOOK_INTERVAL = 3.0


class WorkerLoop:
    def __init__(
        self,
        link: RunConnection,
        identity: Identity,
        settings: Settings,
        fetcher: Fetcher,
        stopping: Callable[[], bool],
    ) -> None:
        self._link, self._identity, self._settings = link, identity, settings
        self._fetcher, self._stopping = fetcher, stopping
        self._folder = identity.scratch / "model"
        self._reported, self._looked, self._paused = time.monotonic(), -LOOK_INTERVAL, False

    def run(self) -> None:
        """Returns when the run ends or the worker is told to stop. Raises UserError if it cannot serve the run."""
        try:
            while self._going():
                if (head := self._link.head) and (environment := self._prepare(head)):
                    with closing(environment):
                        self._serve(TextSpec.of(head.spec), environment)
                else:
                    self._link.exchange({})
                    self._link.wait()
        except UserError as error:
            self._link.report(problem=str(error)[:1000])
            raise
        if (head := self._link.head) and head.state != "running":
            log.info("The run has %s: %s.", head.state, head.reason)
        self._log_receipts()

    def _going(self) -> bool:
        self._link.check()
        head = self._link.head
        return not self._stopping() and (head is None or head.state == "running")

    def _prepare(self, head: Head) -> Environment | None:
        """Fetch the model's files, and load the environment. None if that may work on another try."""
        if head.spec.plane not in PLANES:
            raise UserError(f"The run publishes {head.spec.plane} weights, which this worker cannot read. {UPGRADE}")
        shutil.rmtree(self._folder, ignore_errors=True)
        try:
            download_model_files(head.spec.files, functools.partial(self._fetcher.fetch, head), self._folder)
            return environment_for(head, self._settings, self._fetcher)
        except (Mismatch, StoreError, Unavailable) as error:
            if isinstance(error, Missing) and str(error).startswith("file:"):
                raise UserError(
                    f"The run's store is a folder that this machine cannot see: {error}. "
                    "Mount it at the same path, or train with a bucket as --store."
                ) from error
            log.warning("Not ready: %s. Trying again.", str(error).rstrip("."))
            self._link.report(problem=str(error)[:1000])
            time.sleep(RETRY_AFTER)
            return None

    def _serve(self, spec: TextSpec, environment: Environment) -> None:
        link, name = self._link, engine_name()
        log.info("Loading %s on the %s engine, for run %s.", spec.model, name, spec.run)
        link.report(engine=name, spec=spec.digest, version=None, slots=0, problem=None)
        tokenizer, machine = Tokenizer(self._folder), machine_for(name)
        while (head := self._head_of(spec)) and (head.version is None or self._look_around(None)):
            link.exchange({})
            link.wait()
        if not head:
            return
        if self._settings.memory:
            machine = replace(machine, memory=min(machine.memory, int(self._settings.memory * GB)))
        groups, form = self._groups(machine, head), WeightFormat(spec.plane, spec.lora_rank, spec.lora_alpha)
        engine = load_engine(name, self._folder, spec.vocabulary, form, memory=machine.memory)
        bounds = TokenLimits(spec.vocabulary, spec.context, frozenset(spec.stop_ids))
        token_env = TokenEnv(environment, tokenizer, bounds, tags=spec.env.get("tool_format") == "tags")
        rollouts = Rollouts(
            engine, token_env.ends_turn, spec.temperature, groups * spec.group_size, token_env.multi_turn
        )
        digest, checked, line = spec.digest, False, PrefetchDepth()
        with (
            closing(WeightSync(engine, link, digest, self._identity.scratch, self._fetcher)) as follower,
            closing(Episodes(rollouts, token_env, link.wake)) as episodes,
        ):
            while self._head_of(spec):
                tasks, withdrawn = link.exchange(rollouts.started())
                follower.paused = self._look_around(engine)
                rollouts.add(map(TextTask.of, tasks))
                rollouts.cancel(withdrawn | (link.hand_back() if follower.paused else set()))
                follower.apply()
                if not checked and follower.reference:
                    check_engine(engine, spec.probe, follower.reference)
                    log.info("The engine agrees with the trainer. Decoding up to %d groups at once.", groups)
                    checked = True
                slots = line.slots(rollouts.capacity, spec.group_size, time.monotonic())
                link.report(version=follower.version if checked else None, slots=0 if follower.paused else slots)
                # With nothing to do, this only frees the rows that have ended.
                finished = episodes.advance(follower.version or 0)
                link.send([make_record(each, digest) for each in finished])
                line.finished(sum(each.task.samples for each in finished), time.monotonic())
                if not finished and rollouts.blocked:
                    link.wait()
        link.report(slots=0)

    def _head_of(self, spec: TextSpec) -> Head | None:
        """The head, for as long as this worker should serve this spec."""
        head = self._link.head
        return head if self._going() and head and head.spec.digest == spec.digest else None

    def _groups(self, machine: Machine, head: Head) -> int:
        if self._settings.groups:
            return self._settings.groups
        anchor = max(link["bytes"] for link in head.links if not link["base"])
        config, spec = orjson.loads((self._folder / "config.json").read_bytes()), TextSpec.of(head.spec)
        weights = weight_bytes(machine, anchor + (head.base["bytes"] if head.base else 0), spec.plane)
        return groups_that_fit(machine, weights, config, spec.group_size, spec.max_new_tokens)

    def _look_around(self, engine: Engine | None) -> bool:
        """Now and then: note the power, the memory and the receipts. Returns whether to pause."""
        if time.monotonic() - self._looked > LOOK_INTERVAL:
            self._looked = time.monotonic()
            battery = psutil.sensors_battery() if self._settings.pause_on_battery else None
            if (paused := bool(battery and battery.power_plugged is False)) != self._paused:
                log.info("On battery: pausing. --on-battery keeps working." if paused else "Plugged in: working again.")
                self._paused = paused
                self._link.report(problem="it is paused on battery power" if paused else None)
            self._link.report(memory=max(psutil.Process().memory_info().rss, engine.device_memory() if engine else 0))
            if time.monotonic() - self._reported > REPORT_INTERVAL:
                self._log_receipts()
        return self._paused

    def _log_receipts(self) -> None:
        self._reported = time.monotonic()
        if receipts := dict(self._link.receipts):
            log.info("Groups so far: %s.", ", ".join(f"{count} {verdict}" for verdict, count in receipts.items()))
