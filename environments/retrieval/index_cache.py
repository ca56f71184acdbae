"""An index as one object in a store, and the copies that a machine keeps."""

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
from russet.environments.retrieval.index import MANIFEST, Index, digest_of, read_manifest
from russet.errors import UserError, brief
from russet.files.cache import cache_folder

log = logging.getLogger(__name__)


def is_digest(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{32}", text))


def index_home() -> Path:
    (home := cache_folder() / "indexes").mkdir(parents=True, exist_ok=True)
    return home


def pack_index(folder: Path, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name in (MANIFEST, *read_manifest(folder).files):
            entry = tarfile.TarInfo(name)  # With no owner or time, so that a download resumes from any copy.
            entry.size = (folder / name).stat().st_size
            with (folder / name).open("rb") as content:
                archive.addfile(entry, content)


def cached_index(digest: str, size: int, limit: float, download: Callable[[Path], None]) -> Index:
    """`download` carries on from what its file has. Other indexes make way until all take at most `limit` bytes."""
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
    partial = folder.with_suffix(".partial")
    try:
        partial.mkdir(exist_ok=True)
        with tarfile.open(path, "r:") as archive:
            for entry in archive:
                if not entry.isfile() or entry.issparse() or not re.fullmatch(r"\w[\w.-]*", entry.name):
                    raise ValueError(f"{entry.name!r} is not a plain file")
                content = archive.extractfile(entry)
                assert content
                with (partial / entry.name).open("wb") as file:
                    shutil.copyfileobj(content, file, 1 << 22)
        files = sorted(each.name for each in partial.iterdir() if each.name != MANIFEST)
        if not digest_of(partial, files) == read_manifest(partial).digest == folder.name:
            raise ValueError("it does not match its digest")
        partial.replace(folder)
    except (OSError, ValueError, tarfile.TarError, UserError) as error:
        raise Unavailable(f"The index cannot be unpacked: {brief(error)}. Check the disk, and the store.") from error
    finally:
        path.unlink()
        shutil.rmtree(partial, ignore_errors=True)


def _evict(room: float) -> None:
    """The least recently opened go first. One that is open stays readable, since its files are mapped."""
    folders = [path for path in index_home().iterdir() if path.is_dir()]
    for folder in sorted(folders, key=lambda path: -path.stat().st_mtime):
        if (room := room - sum(path.stat().st_size for path in folder.iterdir())) < 0:
            shutil.rmtree(folder)
