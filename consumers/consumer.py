"""The worker's loop: honour the run's spec, decode what is leased, and send it back graded."""

import logging
import shutil
import time
from collections.abc import Callable
from contextlib import closing

import psutil
from pydantic import ValidationError

from russet.consumers.engines.choice import engine_name, load_engine
from russet.consumers.follower import RETRY_AFTER, Follower
from russet.consumers.grading import make_record
from russet.consumers.identity import Identity
from russet.consumers.link import Link
from russet.consumers.rollouts import Rollouts
from russet.environments.chat import Tokenizer
from russet.environments.config import EnvSection
from russet.environments.protocol import Environment
from russet.environments.registry import load_environment
from russet.errors import UserError, brief
from russet.queues.messages import Head, Spec
from russet.weights.downloads import Missing, download_model_files
from russet.weights.planes import PLANE, Mismatch
from russet.weights.stores import StoreError

log = logging.getLogger(__name__)

REPORT_INTERVAL = 60.0
MEMORY_INTERVAL = 5.0
_UPGRADE = "Install the version of russet that the trainer uses."


class Consumer:
    def __init__(self, link: Link, identity: Identity, groups: int | None, stopping: Callable[[], bool]) -> None:
        self._link, self._identity, self._groups, self._stopping = link, identity, groups, stopping
        self._folder = identity.scratch / "model"
        self._reported, self._measured = time.monotonic(), -MEMORY_INTERVAL

    def run(self) -> None:
        """Returns when the run ends or the worker is told to stop. Raises UserError if it cannot serve the run."""
        try:
            while self._going():
                if (head := self._link.head) and self._fetch_model_files(head):
                    self._serve(head.spec)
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

    def _fetch_model_files(self, head: Head) -> bool:
        shutil.rmtree(self._folder, ignore_errors=True)
        try:
            download_model_files(head.spec.files, head.urls, self._folder)
        except (Mismatch, StoreError) as error:
            if isinstance(error, Missing) and str(error).startswith("file:"):
                raise UserError(
                    f"The run's store is a folder that this machine cannot see: {error}. "
                    "Mount it at the same path, or train with a bucket as --store."
                ) from error
            log.warning("Cannot fetch the model's files: %s. Trying again.", str(error).rstrip("."))
            self._link.report(problem=str(error)[:1000])
            time.sleep(RETRY_AFTER)
            return False
        return True

    def _serve(self, spec: Spec) -> None:
        link, digest, name = self._link, spec.digest, engine_name()
        environment = _environment(spec)
        log.info("Loading %s on the %s engine, for run %s.", spec.model, name, spec.run)
        link.report(engine=name, spec=digest, version=None, slots=0, problem=None)
        tokenizer, engine = Tokenizer(self._folder), load_engine(name, self._folder, spec.vocabulary)
        rows = (self._groups or engine.groups_at_once) * spec.group_size
        rollouts = Rollouts(engine, spec.stop_ids, spec.temperature, rows)
        with closing(Follower(engine, link, digest, self._identity.scratch)) as follower:
            while self._going() and link.head and link.head.spec == spec:
                tasks, withdrawn = link.exchange(rollouts.started())
                rollouts.add(tasks)
                rollouts.cancel(withdrawn)
                follower.apply()
                # Half as much again waits in line, so that rows are refilled without a round trip.
                slots = max(rollouts.capacity, spec.group_size) + max(rollouts.capacity // 2, spec.group_size)
                link.report(version=follower.version, slots=slots)
                if rollouts.busy and follower.version is not None:
                    finished = rollouts.advance(follower.version)
                    link.send([make_record(each, digest, environment, tokenizer) for each in finished])
                else:
                    link.wait()
                if time.monotonic() - self._measured > MEMORY_INTERVAL:
                    self._measured = time.monotonic()
                    link.report(memory=max(psutil.Process().memory_info().rss, engine.device_memory()))
                if time.monotonic() - self._reported > REPORT_INTERVAL:
                    self._log_receipts()
        link.report(slots=0)

    def _log_receipts(self) -> None:
        self._reported = time.monotonic()
        if receipts := dict(self._link.receipts):
            log.info("Groups so far: %s.", ", ".join(f"{count} {verdict}" for verdict, count in receipts.items()))


def _environment(spec: Spec) -> Environment:
    if spec.plane != PLANE:
        raise UserError(f"The run publishes {spec.plane} weights, which this worker cannot read. {_UPGRADE}")
    try:
        environment = load_environment(EnvSection.model_validate(spec.env))
    except (UserError, ValidationError) as error:
        raise UserError(f"This worker cannot build the run's environment: {brief(error)}. {_UPGRADE}") from error
    if environment.version != spec.env_version:
        raise UserError(
            f"The run grades with version {spec.env_version} of {spec.env['name']}, "
            f"and this worker has version {environment.version}. {_UPGRADE}"
        )
    return environment
