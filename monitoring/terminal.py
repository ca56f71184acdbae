"""Writing to a terminal safely: text from workers, files and models is never taken for markup or escape codes."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

from rich.console import Console
from rich.text import Text


class _TolerantStream:
    """Wraps an output stream so that writing to it never raises.

    Its reader may go away, as `tee` does on Ctrl-C, and that must not cost a run its checkpoint. rich's own
    `on_broken_pipe` is not enough: a terminal that has closed gives EIO, which rich lets through.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Write `text`, with backslash escapes for any characters that the stream's encoding lacks."""
        encoding = self._stream.encoding
        with self._discard_on_error():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        """Flush the stream, ignoring a reader that has gone away."""
        with self._discard_on_error():
            self._stream.flush()

    @contextmanager
    def _discard_on_error(self) -> Iterator[None]:
        """Catch an OSError in the block, and send the stream to the null device from then on."""
        try:
            yield
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def console(stderr: bool = False) -> Console:
    """Return a rich console on stdout or stderr that reads no markup, wraps no lines and survives a closed stream."""
    file = cast(TextIO, _TolerantStream(sys.stderr if stderr else sys.stdout))
    return Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str, longest: int = 2000) -> str:
    """Return `text` as one safe line: control characters become escapes, and it is cut at `longest` characters."""
    shown = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text[:longest])
    return shown + ("..." if len(text) > longest else "")


def wrapped(line: str, style: str = "") -> Text:
    """Return `line` as rich text that wraps at the terminal's edge, where a live display would otherwise crop it."""
    return Text(line, style, no_wrap=False, overflow="fold")


def duration(seconds: float) -> str:
    """Format a length of time for people, such as "45s", "3m 05s" or "2h 10m"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02d}m"
    return f"{minutes}m {seconds:02d}s" if minutes else f"{seconds}s"


class ConsoleHandler(logging.Handler):
    """A logging handler that prints each message as a plain line, above any live display on the same console."""

    def __init__(self, target: Console) -> None:
        super().__init__(logging.INFO)
        self._console = target

    def emit(self, record: logging.LogRecord) -> None:
        """Print the record's message, in yellow if it is a warning or worse."""
        style = "yellow" if record.levelno >= logging.WARNING else None
        self._console.print(printable(record.getMessage()), style=style)
