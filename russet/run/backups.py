"""A run's folder in its store, so that the run can resume on another machine from the store alone."""

import io
import logging
import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from russet.errors import UserError, brief
from russet.host.redis_server import choose_url
from russet.queues.messages import Unreadable
from russet.run.folder import RunFile, RunFolder
from russet.trainer.checkpoints import MANIFEST, Checkpoint
from russet.weights.chain import model_key
from russet.weights.downloads import download
from russet.weights.planes import Mismatch
from russet.weights.stores import Store, StoreError

log = logging.getLogger(__name__)

RUN, CHECKPOINTS = "run/", "checkpoints/"
JOURNALS = ("metrics.jsonl", "samples.jsonl", "failed.jsonl", "summary.json")
"""These may be later than their checkpoint, since a resume cuts them back to it."""
RETRY_AFTER = 30.0


def save_identity(store: Store, folder: RunFolder, run_file: RunFile) -> None:
    """With no password or webhook, and no command for another machine to run."""
    public = {
        name: {key: value for key, value in getattr(run_file, name).items() if not key.startswith("notify.")}
        for name in ("settings", "overrides")
    }
    stored = run_file.model_copy(update=public | {"redis_url": "", "own_redis": True, "listening": None})
    store.put(f"{RUN}held-out.jsonl", io.BytesIO((folder.path / "held-out.jsonl").read_bytes()))
    store.put(f"{RUN}run.json", io.BytesIO(stored.encode()))


class Uploader:
    """Copies the newest checkpoint to the store beside training. The one before goes only once it is whole."""

    def __init__(self, store: Store, folder: RunFolder, term: int, fail: Callable[[str], None]) -> None:
        self._store, self._folder, self._term, self._fail = store, folder, term, fail
        self._waiting: Checkpoint | None = None
        self._changed, self._closing = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def offer(self, checkpoint: Checkpoint) -> None:
        with self._changed:
            self._waiting = checkpoint
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                checkpoint, last_try, self._waiting = self._waiting, self._closing, None
            if not checkpoint:
                return
            try:
                self._upload(checkpoint)
            except (StoreError, OSError) as error:
                with self._changed:
                    if not self._waiting and checkpoint.folder.exists():  # Or else a newer one has taken its place.
                        cause = f"the checkpoint is on this machine, but not in the store: {brief(error)}"
                        # Whoever hears that the run has finished may destroy this machine.
                        self._fail(cause) if last_try else log.warning("For now, %s.", cause)
                        self._waiting = None if last_try else checkpoint
                        self._changed.wait(0 if self._closing else RETRY_AFTER)

    def _upload(self, checkpoint: Checkpoint) -> None:
        prefix, earlier = f"{CHECKPOINTS}{self._term:08d}-{checkpoint.folder.name}/", self._store.sizes(CHECKPOINTS)
        if (newest := _newest(earlier)) and self._store.get(newest + MANIFEST) == checkpoint.manifest.encode():
            return
        with ExitStack() as stack:
            # All are opened first, and so stay readable if the next checkpoint deletes them.
            files = {
                name: stack.enter_context((checkpoint.folder / name).open("rb")) for name in checkpoint.manifest.shards
            }
            for name, file in files.items():
                self._store.put(prefix + name, file)
        for name in JOURNALS:
            if (path := self._folder.path / name).exists():
                self._store.put(prefix + name, io.BytesIO(path.read_bytes()))
        self._store.put(prefix + MANIFEST, io.BytesIO(checkpoint.manifest.encode()))
        for key in sorted(earlier, key=lambda key: not key.endswith(MANIFEST)):
            if key < prefix:
                self._store.delete(key)
        log.debug("The checkpoint at step %d is in the store.", checkpoint.manifest.step)


def restore(store: Store, location: str, folder: RunFolder, earlier: RunFile | None, term: int) -> None:
    """Bring the folder, which may be empty, up to the store's last term."""
    if f"{RUN}run.json" not in store.sizes(RUN):
        raise UserError(f"{store} holds no run. Check --run, and --store.")
    try:
        stored = RunFile.decode(store.get(f"{RUN}run.json"))
    except Unreadable as error:
        raise UserError(f"The store's {RUN}run.json: {error}. Use the russet that wrote it.") from error
    sizes, since = store.sizes(CHECKPOINTS), earlier.term if earlier else 0
    newest = _newest(sizes)
    if not (newest or since or stored.uploads):
        raise UserError(f"Run {stored.run} kept its checkpoints on its own machine. Copy its folder here to resume it.")
    own = (
        earlier.model_dump(include={"redis_url", "own_redis", "listening"})
        if earlier
        else {"redis_url": choose_url(None)}
    )
    told = {key: value for key, value in earlier.overrides.items() if key.startswith("notify.")} if earlier else {}
    local = {"store": location, "term": since, "overrides": stored.overrides | told}
    run_file = RunFile.model_validate(stored.model_dump() | own | local)
    # The folder keeps its old term until all is there, so an interrupted restore starts again.
    folder.save_run_file(run_file)
    try:
        _fetch(store, f"{RUN}held-out.jsonl", folder.path)
        for key in store.sizes(model_key("")):
            _fetch(store, key, folder.description)
        if newest and newest > f"{CHECKPOINTS}{since + 1:08d}":
            _fetch_checkpoint(store, [key for key in sizes if key.startswith(newest)], sum(sizes.values()), folder)
    except (OSError, Mismatch) as error:
        raise UserError(f"The run cannot be restored: {brief(error)}. Check the disk, and try again.") from error
    folder.save_run_file(run_file.model_copy(update={"term": term}))


def _fetch_checkpoint(store: Store, keys: list[str], size: int, folder: RunFolder) -> None:
    log.info("Downloading the run's checkpoint (%.0f MB).", size / 1e6)
    shutil.rmtree(partial := folder.path / ".restoring", ignore_errors=True)
    for key in keys:
        _fetch(store, key, partial / "000001")
    for name in JOURNALS:
        if (path := partial / "000001" / name).exists():
            path.replace(folder.path / name)
    shutil.rmtree(folder.checkpoints, ignore_errors=True)
    partial.replace(folder.checkpoints)


def _fetch(store: Store, key: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    download(store.url(key), folder / Path(key).name)


def _newest(sizes: dict[str, int]) -> str:
    """The prefix of the last checkpoint that has its manifest."""
    return max((key.removesuffix(MANIFEST) for key in sizes if key.endswith(f"/{MANIFEST}")), default="")
