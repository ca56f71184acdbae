"""Copying a run's settings and checkpoint to its store and back, so that it can resume on another machine."""

import io
import logging
import shutil
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from russet.errors import UserError, brief
from russet.host.redis_server import choose_url
from russet.queues.messages import Unreadable
from russet.run.folder import RunFile, RunFolder
from russet.trainer.checkpoints import MANIFEST, Checkpoint, Checkpoints
from russet.weights.chain import model_key
from russet.weights.downloads import download_whole, file_digest
from russet.weights.planes import Mismatch
from russet.weights.stores import Store, StoreError

log = logging.getLogger(__name__)

RUN_PREFIX = "run/"
RUN_FILE_KEY = f"{RUN_PREFIX}run.json"
HELD_OUT_KEY = f"{RUN_PREFIX}held-out.jsonl"
CHECKPOINTS_PREFIX = "checkpoints/"
"""Below it, each checkpoint has the folder TERM-NUMBER. Both are zero-padded, so that newer ones sort later."""
HISTORY_FILES = ("metrics.jsonl", "samples.jsonl", "failed.jsonl", "summary.json")
"""Uploaded with each checkpoint. They may run ahead of it, since a resume cuts them back to its step."""
RETRY_SECONDS = 30.0


def upload_run_file(store: Store, folder: RunFolder, run_file: RunFile) -> None:
    """Upload the run's run.json and held-out prompts to its store.

    The copy leaves out the Redis password, the proxy's secret and the `notify` keys, which may hold a secret webhook
    or a command that another machine would run.
    """
    shareable = run_file.model_copy(
        update={
            "settings": _without_notify(run_file.settings),
            "overrides": _without_notify(run_file.overrides),
            "redis_url": "",
            "own_redis": True,
            "listening": None,
        }
    )
    store.put(HELD_OUT_KEY, io.BytesIO((folder.path / "held-out.jsonl").read_bytes()))
    store.put(RUN_FILE_KEY, io.BytesIO(shareable.encode()))


def _without_notify(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe settings, less the `notify.*` keys."""
    return {key: value for key, value in settings.items() if not key.startswith("notify.")}


class Uploader:
    """Copies the newest checkpoint to the store in the background, while training goes on.

    It owns one thread, which does all the uploading and makes any call to `fail`. The trainer's thread calls `offer`
    and `close`. A failed upload is retried until `close`; if the last attempt fails too, `fail` is given the reason.
    """

    def __init__(self, store: Store, folder: RunFolder, term: int, fail: Callable[[str], None]) -> None:
        self._store = store
        self._folder = folder
        self._term = term
        self._fail = fail
        self._changed = threading.Condition()
        """Guards `_pending` and `_closing`."""
        self._pending: Checkpoint | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._upload_until_closed, daemon=True)
        self._thread.start()

    def offer(self, checkpoint: Checkpoint) -> None:
        """Queue a checkpoint for upload, in place of any that is still waiting. Returns at once."""
        with self._changed:
            self._pending = checkpoint
            self._changed.notify()

    def close(self) -> None:
        """Wait for the last checkpoint's upload to succeed or fail, and end the thread."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _upload_until_closed(self) -> None:
        """Upload each offered checkpoint, until `close` has been called and none is waiting."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._closing)
                checkpoint, self._pending = self._pending, None
                last_attempt = self._closing
            if not checkpoint:
                return
            try:
                self._upload(checkpoint)
            except (StoreError, OSError) as error:
                self._retry_or_fail(checkpoint, error, last_attempt)

    def _retry_or_fail(self, checkpoint: Checkpoint, error: Exception, last_attempt: bool) -> None:
        """After a failed upload, queue the checkpoint again and pause, or fail the run if that was the last attempt.

        Does neither if a newer checkpoint has replaced this one.
        """
        with self._changed:
            if self._pending or not checkpoint.folder.exists():
                return
            cause = f"the checkpoint is on this machine, but not in the store: {brief(error)}"
            if last_attempt:
                self._fail(cause)  # Somebody who is told that the run finished may destroy this machine.
                return
            log.warning("For now, %s.", cause)
            self._pending = checkpoint
            if not self._closing:
                self._changed.wait(RETRY_SECONDS)

    def _upload(self, checkpoint: Checkpoint) -> None:
        """Upload a checkpoint and the history files, then delete older checkpoints. Skips one that is already there.

        The manifest is uploaded last and deleted first, so a checkpoint that has its manifest is complete.
        """
        stored_keys = self._store.sizes(CHECKPOINTS_PREFIX)
        manifest = checkpoint.manifest.encode()
        newest = _newest_checkpoint_prefix(stored_keys)
        if newest and self._store.get(newest + MANIFEST) == manifest:
            return
        prefix = f"{CHECKPOINTS_PREFIX}{self._term:08d}-{checkpoint.folder.name}/"
        with ExitStack() as stack:
            # All are opened first, so that they stay readable if the next checkpoint deletes them.
            shards = {
                name: stack.enter_context((checkpoint.folder / name).open("rb")) for name in checkpoint.manifest.shards
            }
            for name, file in shards.items():
                if prefix + name not in stored_keys:  # A failed try may have got this far.
                    self._store.put(prefix + name, file)
        for name in HISTORY_FILES:
            path = self._folder.path / name
            if path.exists():
                self._store.put(prefix + name, io.BytesIO(path.read_bytes()))
        self._store.put(prefix + MANIFEST, io.BytesIO(manifest))
        for key in sorted(stored_keys, key=lambda key: not key.endswith(MANIFEST)):
            if key < prefix:
                self._store.delete(key)
        log.debug("The checkpoint at step %d is in the store.", checkpoint.manifest.step)


def restore(store: Store, location: str, folder: RunFolder, earlier: RunFile | None, term: int) -> None:
    """Download a run's settings, model files and newest checkpoint from its store into an empty or outdated folder.

    `earlier` is the folder's own run.json, if it has one. `term` is the last term that claimed the store.
    """
    stored = _read_stored_run_file(store)
    local_term = earlier.term if earlier else 0
    sizes = store.sizes(CHECKPOINTS_PREFIX)
    newest = _newest_checkpoint_prefix(sizes)
    if not (newest or local_term or stored.uploads):
        raise UserError(f"Run {stored.run} kept its checkpoints on its own machine. Copy its folder here to resume it.")
    if (last := max(sizes, default="")) and not (newest and last.startswith(newest)):
        log.warning(
            "The store's %s/ is an unfinished upload, so the run goes on from %s.",
            last.rpartition("/")[0],
            "the checkpoint before it" if newest else "this folder's checkpoint, or else its start",
        )
    # The folder keeps its old term until everything has arrived, so that an interrupted restore is taken up again.
    run_file = _with_local_fields(stored, earlier).model_copy(update={"store": location, "term": local_term})
    folder.save_run_file(run_file)
    try:
        _download_into(store, HELD_OUT_KEY, folder.path)
        for key in store.sizes(model_key("")):
            _download_into(store, key, folder.description)
        from_a_later_term = newest and newest > f"{CHECKPOINTS_PREFIX}{local_term + 1:08d}"
        if from_a_later_term:
            log.info("Downloading the run's checkpoint (%.0f MB).", sum(sizes.values()) / 1e6)
            _download_checkpoint(store, newest, sizes, folder)
    except (OSError, Mismatch) as error:
        raise UserError(f"The run cannot be restored: {brief(error)}. Check the disk, and try again.") from error
    folder.save_run_file(run_file.model_copy(update={"term": term}))


def _read_stored_run_file(store: Store) -> RunFile:
    """Read the run.json that `upload_run_file` uploaded. Raises if the store has none, or it cannot be decoded."""
    if RUN_FILE_KEY not in store.sizes(RUN_PREFIX):
        raise UserError(f"{store} holds no run. Check --run, and --store.")
    try:
        return RunFile.decode(store.get(RUN_FILE_KEY))
    except Unreadable as error:
        raise UserError(f"The store's {RUN_FILE_KEY}: {error}. Use the russet that wrote it.") from error


def _with_local_fields(stored: RunFile, local: RunFile | None) -> RunFile:
    """Fill in what the store's run.json leaves out (Redis, the proxy and `notify`) from this machine's own copy.

    With no local copy, the run gets a new Redis URL.
    """
    if not local:
        return stored.model_copy(update={"redis_url": choose_url(None)})
    notify = {key: value for key, value in local.overrides.items() if key.startswith("notify.")}
    return stored.model_copy(
        update={
            "redis_url": local.redis_url,
            "own_redis": local.own_redis,
            "listening": local.listening,
            "overrides": stored.overrides | notify,
        }
    )


def _download_checkpoint(store: Store, prefix: str, sizes: dict[str, int], folder: RunFolder) -> None:
    """Download the checkpoint under `prefix`, and only then replace the folder's checkpoints and history files.

    What an interrupted restore has already downloaded of the same checkpoint is kept.
    """
    staging = folder.path / ".restoring" / Path(prefix).name
    checkpoint = staging / "000001"
    if not staging.exists():
        shutil.rmtree(staging.parent, ignore_errors=True)
    checkpoint.mkdir(parents=True, exist_ok=True)
    for key in (key for key in sizes if key.startswith(prefix)):
        path = checkpoint / Path(key).name
        downloaded = path.stat().st_size if path.exists() else -1
        # Only shards have digests, which would show whether the earlier bytes survived a crash.
        is_shard = path.suffix == ".safetensors"
        if not is_shard or downloaded != sizes[key]:
            download_whole(store.url(key), path, resume=is_shard and downloaded < sizes[key])
    _check_shards(staging)
    for name in HISTORY_FILES:
        if (checkpoint / name).exists():
            (checkpoint / name).replace(folder.path / name)
    Checkpoints(folder.checkpoints).clear()
    staging.replace(folder.checkpoints)
    staging.parent.rmdir()


def _check_shards(staging: Path) -> None:
    """Raise Mismatch if a downloaded checkpoint has damaged shards, after deleting them for the next try."""
    checkpoint = Checkpoints(staging).latest()
    assert checkpoint
    digests = checkpoint.manifest.shards
    shards = [path for path in checkpoint.folder.iterdir() if path.name in digests]
    damaged = [path for path in shards if file_digest(path) != digests[path.name]]
    for path in damaged:
        path.unlink()
    if damaged:
        raise Mismatch(f"{damaged[0].name} arrived damaged")


def _download_into(store: Store, key: str, folder: Path) -> None:
    """Download an object into `folder`, as a file named by the last part of its key."""
    folder.mkdir(parents=True, exist_ok=True)
    download_whole(store.url(key), folder / Path(key).name)


def _newest_checkpoint_prefix(keys: Iterable[str]) -> str:
    """Return the key prefix of the newest completely uploaded checkpoint among `keys`, or "" if there is none."""
    return max((key.removesuffix(MANIFEST) for key in keys if key.endswith(f"/{MANIFEST}")), default="")
