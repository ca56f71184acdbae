"""The consoles that commands print to, and the ways of printing that they share."""

import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress

import orjson

from russet.monitoring.terminal import console, printable

out = console()
err = console(stderr=True)


def print_lines(lines: Iterable[str]) -> None:
    """Write the lines to standard output."""
    out.print("\n".join(lines))


def print_json(value: object) -> None:
    """Write `value` to standard output as one line of UTF-8 JSON, whatever the locale."""
    sys.stdout.buffer.write(orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE))


def print_error(message: str) -> None:
    """Write `message` to standard error as one red line, with its control characters escaped."""
    err.print(printable(message), style="red")


def announce_and_wait(message: str) -> None:
    """Print where a server is listening, then block until Ctrl-C or SIGTERM and return normally."""
    with suppress(KeyboardInterrupt):
        # Before the message, since a script may send the signal as soon as it has read that.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        out.print(message)
        threading.Event().wait()
