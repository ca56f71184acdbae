"""Reaching a run from another command: through its folder, or through its Redis."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from russet.environments.config import EnvSection
from russet.environments.registry import runs_user_code
from russet.errors import UserError
from russet.queues.client_channel import ClientChannel, Snapshot, snapshot
from russet.queues.connection import OUTAGE_ERRORS, connect, connect_checked
from russet.queues.rq_view import live_runs
from russet.queues.summary import Summary
from russet.recipe.schema import build_recipe
from russet.run.export import Versions
from russet.run.folder import RunFolder
from russet.weights import chain
from russet.weights.downloads import file_digests
from russet.weights.planes import WeightFormat
from russet.weights.stores import open_store

POLL = 0.2
STARTUP = 120.0
"""Seconds that a command waits for a trainer that holds its folder but does not answer yet."""


class FolderClient:
    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)

    def summary(self) -> Summary:
        return self.folder.summary()

    def port(self) -> ClientChannel:
        """The line to a live run."""
        deadline = time.monotonic() + STARTUP
        while True:
            run_file = self.folder.existing_run()
            if not self.folder.in_use():
                raise _not_live(self.summary())
            with suppress(UserError, *OUTAGE_ERRORS):
                port = ClientChannel(connect(run_file.redis_url), run_file.run)
                if (head := port.head()).term == run_file.term and head.state == "running":
                    return port
            if time.monotonic() > deadline:
                raise UserError(f"The trainer in {self.folder.path} does not answer. See its logs, and try again.")
            time.sleep(POLL)

    def versions(self) -> Versions:
        run_file = self.folder.existing_run()
        store, recipe = open_store(self.store_location(), run_file.run), build_recipe(run_file.settings)
        links, base = (
            chain.from_listing(store.sizes(chain.PREFIX)),
            chain.base_from_listing(store.sizes(chain.BASE_PREFIX)),
        )
        files = file_digests(self.folder.description)
        return Versions(links, base, files, store.url, recipe.form, recipe.model.name, run_file.revision)

    def store_location(self) -> str:
        return self.folder.store_location(self.folder.existing_run())

    def settings(self) -> dict[str, Any]:
        return dict(self.folder.existing_run().settings)

    def redis_url(self) -> str:
        return self.folder.existing_run().redis_url

    def report(self) -> str:
        return self.folder.report(self.summary())

    def wait_until_gone(self) -> None:
        while self.folder.in_use():
            time.sleep(POLL)


class RedisClient:
    def __init__(self, url: str, run: str | None) -> None:
        client = connect_checked(url)
        runs = [run] if run else live_runs(client)
        if len(runs) != 1:
            raise UserError(f"Say which run with --run. Live in this Redis: {', '.join(runs) or 'none'}.")
        self._port, self._url = ClientChannel(client, runs[0]), url

    def redis_url(self) -> str:
        return self._url

    def settings(self) -> dict[str, Any]:
        """As much of the recipe as the spec has. Code that Redis names is not loaded unless the user names it too."""
        spec = self._port.head().spec
        own_code = runs_user_code(EnvSection.model_validate(spec.env))
        env = {
            f"env.{key}": value for key, value in spec.env.items() if key != "path" and not (own_code and key == "name")
        }
        return env | {"rollout.max_new_tokens": spec.max_new_tokens, "rollout.temperature": spec.temperature}

    def summary(self) -> Summary:
        return self._port.summary()

    def port(self) -> ClientChannel:
        if (summary := self.summary()).state != "running":
            raise _not_live(summary)
        return self._port

    def versions(self) -> Versions:
        spec = (head := self._port.head()).spec
        links = [chain.StoredObject.model_validate(link) for link in head.links]
        base = chain.BaseWeights.model_validate(head.base) if head.base else None
        form = WeightFormat(spec.plane, spec.lora_rank, spec.lora_alpha)
        return Versions(links, base, spec.files, head.urls.__getitem__, form, spec.model, spec.revision)

    def report(self) -> str:
        from russet.monitoring.report import render_report

        return render_report(self.summary(), None, ())

    def wait_until_gone(self) -> None:
        """Nothing on this machine is waiting for the trainer to exit."""


RunClient = FolderClient | RedisClient


def named_redis(flag: str | None) -> str | None:
    return flag or os.environ.get("RUSSET_REDIS_URL")


def find_run(folder: Path | None, redis: str | None, run: str | None) -> RunClient:
    if folder and (redis or run):
        raise UserError("Give --dir, or --redis with --run, and not both.")
    if folder:
        return FolderClient(folder)
    if url := named_redis(redis):
        return RedisClient(url, run or os.environ.get("RUSSET_RUN"))
    raise UserError("Say which run: --dir DIR, or --redis URL --run ID from another machine.")


def watch_runs(folder: Path | None, redis: str | None, run: str | None) -> Callable[[], Snapshot]:
    """What an exporter scrapes. With a folder it reads the summary there, since a run's own Redis ends with it."""
    if folder:
        home = RunFolder(folder)
        home.existing_run()

        def from_folder() -> Snapshot:
            summary = home.summary()
            if summary.state != "running":
                return Snapshot([summary], reachable=None)
            with connect(home.existing_run().redis_url) as client:
                return snapshot(client, lambda: [summary])

        return from_folder
    if not (url := named_redis(redis)):
        raise UserError("Say which Redis: --redis URL, or set RUSSET_REDIS_URL.")
    return functools.partial(snapshot, connect_checked(url), run=run)


def stop(access: RunClient, drain: bool) -> Summary:
    """Ask the run to end, and return its summary once it has."""
    if (summary := access.summary()).state != "running":
        return summary
    port = access.port()
    while (summary := access.summary()).state == "running":
        # Again each time, since Redis may restart empty.
        with suppress(*OUTAGE_ERRORS):
            port.request_stop(drain)
        time.sleep(POLL)
    access.wait_until_gone()
    return summary


def _not_live(summary: Summary) -> UserError:
    return UserError(f"Run {summary.run} is {summary.state}, not live. Resume it with `russet train`, and try again.")
