"""Where a worker gets the run's objects, and the cache that keeps its anchors."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from russet.queues.messages import Head
from russet.weights.chain import StoredObject
from russet.weights.downloads import download
from russet.weights.planes import Mismatch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TLSProxy:
    """The run's own listener, as this worker reaches it."""

    address: str
    certificate: str


class Fetcher:
    """Anchors are named by digest and checked at each use, so runs and workers can share the cache."""

    def __init__(self, cache: Path, limit: float, gate: TLSProxy | None = None) -> None:
        self._cache, self._limit, self._gate = cache, limit, gate

    def fetch(self, head: Head, key: str, path: Path, resume: bool = False) -> None:
        if self._gate and key in head.paths:
            download(f"https://{self._gate.address}{head.paths[key]}", path, resume, self._gate.certificate)
        else:
            download(head.urls[key], path, resume)

    def has(self, link: StoredObject) -> bool:
        return link.kind == "anchor" and self._path(link).exists()

    @contextmanager
    def anchor(self, head: Head, link: StoredObject) -> Iterator[Path]:
        """The anchor's file. A Mismatch in the block evicts it; an interrupted download carries on next time."""
        path = self._path(link)
        partial = path.with_suffix(".part")
        self._cache.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                had = partial.stat().st_size if partial.exists() else 0
                self._evict(self._limit - link.bytes, spare=path.stem)
                if had < link.bytes:
                    log.info("Downloading version %d (%.0f MB).", link.version, (link.bytes - had) / 1e6)
                    self.fetch(head, link.key, partial, resume=True)
                partial.replace(path)
            os.utime(path)
            try:
                yield path
            except Mismatch:
                path.unlink()
                raise
            # What is mapped stays readable. A folder store on this machine needs no second copy.
            local = not self._gate and head.urls[link.key].startswith("file:")
            if local or link.bytes > self._limit:
                path.unlink()

    def _path(self, link: StoredObject) -> Path:
        return self._cache / f"{link.digest}.anchor"

    def _evict(self, room: float, spare: str) -> None:
        """Delete the least recently used, except any in use, until the rest take at most `room` bytes."""
        files = []
        for path in self._cache.iterdir():
            try:
                status = path.stat()
            except FileNotFoundError:
                continue
            if path.suffix in (".anchor", ".part") and path.stem != spare:
                files.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total <= room:
                return
            try:
                with FileLock(path.with_suffix(".lock"), blocking=False):
                    path.unlink(missing_ok=True)
                    total -= size
            except Timeout:
                continue
