"""The file that `--traces` names, in which `russet serve` logs calls and `russet eval` logs samples."""

from pathlib import Path
from typing import BinaryIO

from russet.errors import UserError, brief


def open_traces(path: Path, append: bool) -> BinaryIO:
    """Open a traces file for writing, creating its folder. Unless `append`, the file is emptied."""
    expanded = path.expanduser()
    try:
        expanded.parent.mkdir(parents=True, exist_ok=True)
        return expanded.open("ab" if append else "wb")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {brief(error)}. Give another --traces.") from error
