"""Append-only JSON Lines files."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from russet.files.atomic import atomic_write, fsync_path


class Journal:
    """A JSON Lines file that only grows, except when a resume takes it back to a checkpoint."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, row: dict[str, Any]) -> None:
        line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        with self._path.open("ab", buffering=0) as file:
            if (written := file.write(line)) < len(line):
                file.truncate(file.tell() - written)  # Or the next row would be glued to half of this one.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def rows(self) -> Iterator[dict[str, Any]]:
        """Up to the first line that a crash left unfinished."""
        if self._path.exists():
            with self._path.open("rb") as file:
                yield from (orjson.loads(line) for line in file if line.endswith(b"\n"))

    def replace(self, rows: Iterable[dict[str, Any]]) -> None:
        with atomic_write(self._path) as file:
            file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)

    def rewind(self, keep: Callable[[int, dict[str, Any]], bool]) -> None:
        """Cut the file at the first row that `keep`, given its index and content, turns down."""
        with self._path.open("a+b") as file:
            file.seek(0)
            size = 0
            for index, line in enumerate(file):
                with suppress(ValueError):
                    if line.endswith(b"\n") and keep(index, orjson.loads(line)):
                        size += len(line)
                        continue
                break
            file.truncate(size)

    def sync(self) -> None:
        if self._path.exists():
            fsync_path(self._path)
