"""Who a worker is: the same id when it restarts, and never the id of another live worker."""

import itertools
import os
import re
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from russet.errors import UserError, brief
from russet.files.atomic import atomic_write
from russet.files.cache import cache_folder


@dataclass(frozen=True)
class Identity:
    id: str
    name: str
    host: str
    scratch: Path
    """A folder of its own, empty at the start."""


@contextmanager
def claim_identity(name: str | None, invite: str | None = None) -> Iterator[Identity]:
    """Workers of one name on one machine take numbered places; a lock holds each for as long as its process lives."""
    host, folder = socket.gethostname(), cache_folder() / "workers"
    name = (name or host).encode(errors="replace").decode()[:200]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        machine = _machine_token(folder)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {brief(error)}. Set RUSSET_CACHE to another folder.") from error
    label = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:40] or "worker"
    label = f"{invite}.{label}" if invite else label
    for place in itertools.count():
        worker = f"{label}-{xxhash.xxh3_64_hexdigest(repr((machine, host, name, place)).encode())[:10]}"
        lock = FileLock(folder / f"{worker}.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        scratch = folder / worker
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            yield Identity(worker, name, host, scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
        return


def _machine_token(folder: Path) -> str:
    """Tells apart machines that share a host name."""
    path = folder / "machine"
    with FileLock(os.fspath(path) + ".lock"):
        if not path.exists():
            with atomic_write(path) as file:
                file.write(secrets.token_hex(8).encode())
    return path.read_text()
