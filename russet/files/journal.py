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
    """A JSON Lines file that only grows, except when a resume rewinds it to a checkpoint.

    It holds only the path, and opens the file for each call. It takes no lock.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, row: dict[str, Any]) -> None:
        """Append a row in one write. If the disk fills, the partial line is removed and OSError is raised."""
        line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        with self._path.open("ab", buffering=0) as file:
            if (written := file.write(line)) < len(line):
                file.truncate(file.tell() - written)  # Or the next row would join half of this one.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield each row, leaving out a last line that a crash left unfinished. A missing file has no rows."""
        if self._path.exists():
            with self._path.open("rb") as file:
                yield from (orjson.loads(line) for line in file if line.endswith(b"\n"))

    def replace(self, rows: Iterable[dict[str, Any]]) -> None:
        """Replace the whole file with these rows, atomically."""
        with atomic_write(self._path) as file:
            file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)

    def rewind(self, keep: Callable[[int, dict[str, Any]], bool]) -> None:
        """Truncate the file before the first row that is damaged, or for which `keep(index, row)` is false."""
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
        """Flush the file to disk, if it exists."""
        if self._path.exists():
            fsync_path(self._path)
