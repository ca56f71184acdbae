"""Packing an index into one object for a store, and this machine's cache of downloaded indexes."""

import logging
import os
import re
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from filelock import FileLock

from russet.environments.protocol import Unavailable
from russet.environments.retrieval.index import MANIFEST, Index, index_digest, read_manifest
from russet.errors import UserError, brief
from russet.files.cache import cache_folder

log = logging.getLogger(__name__)


def is_digest(text: str) -> bool:
    """Return whether text has the form of an index's digest: 32 hex digits."""
    return bool(re.fullmatch(r"[0-9a-f]{32}", text))


def index_home() -> Path:
    """Return the folder in which this machine caches indexes, and create it if need be."""
    home = cache_folder() / "indexes"
    home.mkdir(parents=True, exist_ok=True)
    return home


def pack_index(folder: Path, file: IO[bytes]) -> None:
    """Write the index in a folder to a file, as an uncompressed tar archive."""
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name in (MANIFEST, *read_manifest(folder).files):
            entry = tarfile.TarInfo(name)  # It has no owner or time, so a download can resume from any copy.
            entry.size = (folder / name).stat().st_size
            with (folder / name).open("rb") as content:
                archive.addfile(entry, content)


def cached_index(digest: str, size: int, limit: float, download: Callable[[Path], None]) -> Index:
    """Open the index with this digest from the cache, first downloading and checking it if it is not there.

    `download(path)` saves the archive, of `size` bytes, and resumes from what the path has. Before that, other indexes
    are evicted so that all will take at most `limit` bytes.
    """
    if not is_digest(digest):
        raise UserError(f"{digest[:40]!r} is not an index's digest. Publish the index again.")
    folder = index_home() / digest
    with FileLock(index_home() / "lock"):
        if not folder.exists():
            _evict(limit - size)
            archive = folder.with_suffix(".tar")
            if not archive.exists() or archive.stat().st_size < size:
                log.info("Downloading the index (%.0f MB).", size / 1e6)
                download(archive)
            _unpack(archive, folder)
        os.utime(folder)
        return Index(folder)


def _unpack(path: Path, folder: Path) -> None:
    """Extract the archive at `path` into `folder`, whose name is its digest, and delete the archive.

    A bad archive raises Unavailable, and leaves no folder.
    """
    partial = folder.with_suffix(".partial")
    try:
        partial.mkdir(exist_ok=True)
        with tarfile.open(path, "r:") as archive:
            # tarfile's extraction filters need Python 3.11.4, and the strictest of them admits links and folders.
            for entry in archive:
                if not entry.isfile() or entry.issparse() or not re.fullmatch(r"\w[\w.-]*", entry.name):
                    raise ValueError(f"{entry.name!r} is not a plain file")
                content = archive.extractfile(entry)
                assert content
                with (partial / entry.name).open("wb") as file:
                    shutil.copyfileobj(content, file, 1 << 22)
        files = sorted(file.name for file in partial.iterdir() if file.name != MANIFEST)
        if not index_digest(partial, files) == read_manifest(partial).digest == folder.name:
            raise ValueError("it does not match its digest")
        partial.replace(folder)
    except (OSError, ValueError, tarfile.TarError, UserError) as error:
        raise Unavailable(f"The index cannot be unpacked: {brief(error)}. Check the disk, and the store.") from error
    finally:
        path.unlink()
        shutil.rmtree(partial, ignore_errors=True)


def _evict(room: float) -> None:
    """Delete the least recently opened indexes until the rest take at most `room` bytes.

    One that is open stays readable, since its files are memory-mapped.
    """
    folders = [path for path in index_home().iterdir() if path.is_dir()]
    for folder in sorted(folders, key=lambda path: -path.stat().st_mtime):
        room -= sum(path.stat().st_size for path in folder.iterdir())
        if room < 0:
            shutil.rmtree(folder)
