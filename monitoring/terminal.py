"""Writing to a terminal, where text from workers, files and models must stay text."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

from rich.console import Console
from rich.text import Text


class _Expendable:
    """A stream whose reader may go away, as `tee` does on Ctrl-C. That must not cost a run its checkpoint."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding
        with self._forgiving():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def console(stderr: bool = False) -> Console:
    file = cast(TextIO, _Expendable(sys.stderr if stderr else sys.stdout))
    return Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str, longest: int = 2000) -> str:
    """One line, with control characters spelt out."""
    shown = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text[:longest])
    return shown + ("..." if len(text) > longest else "")


def wrapped(line: str, style: str = "") -> Text:
    """A live display crops any other line at the terminal's edge."""
    return Text(line, style, no_wrap=False, overflow="fold")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02d}m" if hours else f"{minutes}m {seconds:02d}s" if minutes else f"{seconds}s"


class Notices(logging.Handler):
    """Prints log messages as plain lines, above any live display on the same console."""

    def __init__(self, target: Console) -> None:
        super().__init__(logging.INFO)
        self._console = target

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(
            printable(record.getMessage()), style="yellow" if record.levelno >= logging.WARNING else None
        )
