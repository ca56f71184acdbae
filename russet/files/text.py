"""Opening text as people save it."""

import codecs
import io
from pathlib import Path
from typing import IO, TextIO

LARGEST_SETTINGS = 1 << 20


def _windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return bytes(error.object[error.start : error.end]).decode("cp1252"), error.end


codecs.register_error("russet.cp1252", _windows_1252)


def as_text(stream: IO[bytes]) -> TextIO:
    """Decode UTF-8, UTF-16 or UTF-32, with any line ending. Bytes that are not UTF-8 are read as Windows-1252."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    start = buffered.peek(4)[:4]
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return io.TextIOWrapper(buffered, "utf-32")
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return io.TextIOWrapper(buffered, "utf-16")
    if 0 in start[:2]:
        return io.TextIOWrapper(buffered, "utf-16-be" if start[0] == 0 else "utf-16-le")
    return io.TextIOWrapper(buffered, "utf-8-sig", errors="russet.cp1252")


def read_settings_text(path: Path) -> str:
    """A recipe or a .env file. Raises OSError or ValueError."""
    with path.open("rb") as file:
        if len(text := as_text(file).read(LARGEST_SETTINGS + 1)) > LARGEST_SETTINGS:
            raise ValueError(f"it is over {LARGEST_SETTINGS >> 20} MB")
    return text.rstrip("\x1a").replace("\N{NO-BREAK SPACE}", " ")  # Which text copied from a page brings.
