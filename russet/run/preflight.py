"""Everything that can be wrong with a run, found before any long download. Nothing here starts it."""

import logging
import os
import re
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from russet.consumers.text.engines.choice import engine_name
from russet.environments.protocol import Environment, Prompt
from russet.errors import UserError
from russet.host.redis_server import choose_url, find_program
from russet.models.source import ModelSource, locate_model
from russet.monitoring.exporter import serve_metrics
from russet.monitoring.trackers import check_trackers
from russet.producers.prompts.backlog import RECIPE_BATCH, Backlog
from russet.producers.prompts.sources import check_location, has_own_prompts, held_out_prompts, training_prompts
from russet.queues.client_channel import Snapshot
from russet.queues.connection import connect_checked
from russet.recipe.schema import FIXED_KEYS, PATH_KEYS, Recipe, Settings, build_recipe
from russet.remote.listening import resolve_listening
from russet.run.backups import restore
from russet.run.folder import RunFile, RunFolder, new_run_id
from russet.run.indexes import open_environment
from russet.weights.ownership import ClaimedStore
from russet.weights.stores import check_writable, default_location, open_store

log = logging.getLogger(__name__)

HELD_OUT_KEYS = ("data.eval_path", "eval.prompts")


@dataclass(frozen=True)
class Request:
    """What the command line asked for."""

    name: str
    settings: Settings
    overrides: Settings
    workers: int | None = None
    redis: str | None = None
    store: str | None = None
    metrics: str | None = None
    listen: str | None = None
    advertise: str | None = None
    run: str | None = None


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    run_file: RunFile
    """With the last term's number, and not yet saved."""
    workers: int
    environment: Environment
    source: ModelSource
    location: str
    """Of the store, which other runs may share."""
    store: ClaimedStore
    backlog: Backlog
    prompts: list[bytes]
    """The recipe's own, unless the backlog already has them."""
    held_out: list[Prompt]
    metrics: str | None


def recover(request: Request, folder: RunFolder) -> None:
    """Refuse a run that is being driven elsewhere, and fetch from its store whatever the folder lacks."""
    earlier = folder.run_file()
    if earlier and request.run not in (None, earlier.run):
        raise UserError(f"{folder.path} holds run {earlier.run}, not {request.run}. Use another --dir.")
    if request.run and not re.fullmatch(r"[a-z0-9-]{1,64}", request.run):
        raise UserError("--run takes a run's id, such as math-1a2b3c4d. It names the run's folder in its store.")
    run, location = earlier.run if earlier else request.run, _location(request, earlier)
    if request.run and not (earlier or location):
        raise UserError("--run resumes a run from its store. Give --store too.")
    if run and location:
        store = ClaimedStore(open_store(location, run), folder.holder)
        if (term := store.wait_until_free()) > (earlier.term if earlier else -1):
            restore(store, location, folder, earlier, term)


def resolve_recipe(request: Request, earlier: RunFile | None) -> tuple[Recipe, Settings]:
    """The recipe and the overrides in force. A resumed run keeps its earlier overrides."""
    overrides = (earlier.overrides if earlier else {}) | request.overrides
    recipe = build_recipe(request.settings | overrides)
    if earlier and (fixed := [key for key in _changed(recipe, earlier) if key in FIXED_KEYS]):
        causes = (f"{key}={earlier.settings[key]}, and cannot resume with {recipe.settings()[key]}" for key in fixed)
        raise UserError(f"This run has {'; it has '.join(causes)}. Put that back, or start a new run in another --dir.")
    return recipe, overrides


def _changed(recipe: Recipe, earlier: RunFile) -> list[str]:
    """A path that has gone, as on another machine, stands for any other of the same name."""
    now, before = recipe.settings(), earlier.settings

    def moved(key: str) -> bool:
        gone = os.path.isabs(before[key]) and not os.path.exists(before[key])
        return gone and Path(before[key]).name == Path(now[key]).name

    return [key for key in now if now[key] != before.get(key, now[key]) and not (key in PATH_KEYS and moved(key))]


def _location(request: Request, earlier: RunFile | None) -> str | None:
    """None for the store in the run's own folder."""
    location = request.store or (earlier.store if earlier else default_location())
    return str(Path(location).expanduser().absolute()) if location and "://" not in location else location


def preflight(request: Request, folder: RunFolder, stack: ExitStack) -> Plan:
    """The environment lives until `stack` closes."""
    earlier = folder.run_file()
    recipe, overrides = resolve_recipe(request, earlier)
    check_trackers(recipe.log)
    settings = recipe.settings()
    if changed := _changed(recipe, earlier) if earlier else []:
        log.info("Changed from here on: %s.", ", ".join(changed))
    run = earlier.run if earlier else new_run_id(request.name)

    external = request.redis or (earlier.redis_url if earlier and not earlier.own_redis else None)
    if earlier and earlier.own_redis and external == earlier.redis_url:
        external = None
    if external and (request.listen or request.advertise):
        raise UserError("--listen opens the run's own Redis. Leave it out, or leave out --redis.")
    before = earlier.listening if earlier and not external else None
    listening = resolve_listening(request.listen, request.advertise, before)
    if external:
        connect_checked(external).close()
    workers = request.workers if request.workers is not None else 0 if external else 1
    if workers:
        engine_name()
    if request.metrics:
        with serve_metrics(lambda: Snapshot([]), request.metrics):
            pass

    location = _location(request, earlier)
    resolved = location or folder.store_location(None)
    env = recipe.env
    if earlier and earlier.index and env.index and "env.index" not in changed and not os.path.exists(env.index):
        env = env.model_copy(update={"index": earlier.index})  # Its folder stayed on another machine.
        recipe = recipe.model_copy(update={"env": env})
    environment = stack.enter_context(closing(open_environment(env, resolved)))
    store = ClaimedStore(open_store(resolved, run), folder.holder)
    check_writable(store)
    backlog = Backlog(store)
    if earlier and location != earlier.store and not store.sizes("model/"):
        raise UserError(f"{store} does not hold this run. Copy the run's objects there, or leave out --store.")

    # Cheapest first: a path's existence, the model's config, and only then data that may need downloading.
    unstored = has_own_prompts(recipe.data, environment) and RECIPE_BATCH not in backlog
    # A resume scores the prompts that the run began with, wherever their source has gone since.
    same = earlier and not set(changed) & set(HELD_OUT_KEYS)
    for location_given, needed in (
        (recipe.data.path, unstored),
        (recipe.data.eval_path, not same and recipe.eval.prompts),
    ):
        if location_given and needed:
            check_location(location_given)
    model = recipe.model
    source = ModelSource(model.name, earlier.revision) if earlier else locate_model(model.name, model.revision)
    prompts = training_prompts(recipe.data, environment, recipe.seed) if unstored else []
    held_out = list(folder.held_out.rows()) if same else held_out_prompts(recipe.data, environment, recipe.eval.prompts)
    if not external:
        find_program()
    if recipe.eval.prompts and not held_out:
        log.info("There are no held-out prompts, so the run has no score. Set data.eval_path to give it one.")

    uploads = recipe.train.upload_checkpoints
    run_file = RunFile(
        run=run,
        term=earlier.term if earlier else 0,
        settings=settings,
        overrides=overrides,
        revision=source.revision,
        store=location,
        redis_url=external or choose_url(earlier.redis_url if earlier and earlier.own_redis else None),
        own_redis=not external,
        listening=listening,
        index=environment.info.index,
        uploads=resolved.startswith(("s3://", "r2://")) if uploads is None else uploads,
    )
    return Plan(
        recipe, run_file, workers, environment, source, resolved, store, backlog, prompts, held_out, request.metrics
    )
