"""Writing to a terminal, where text from workers, files and models must stay text."""

import logging

from rich.console import Console


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def plain(text: str, longest: int = 2000) -> str:
    """One line, with control characters spelt out."""
    shown = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text[:longest])
    return shown + ("..." if len(text) > longest else "")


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
        self._console.print(plain(record.getMessage()), style="yellow" if record.levelno >= logging.WARNING else None)
