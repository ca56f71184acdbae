"""Reading rows from JSON Lines and Parquet files, one at a time."""

import gzip
import json
import logging
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from russet.environments.protocol import BadPrompt, Environment
from russet.errors import UserError, brief
from russet.files import as_text
from russet.producers.rows import DEEPEST_ROW, LARGEST_ROW, encode, to_prompt

log = logging.getLogger(__name__)

Item = TypeVar("Item")
STANDARD_INPUT = Path("-")
SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz", ".parquet")
_WARNINGS = 10


def read_prompts(
    files: Iterable[Path], environment: Environment | None, skip_invalid: bool, skip_flag: str
) -> Iterator[bytes]:
    """Each row as the JSON of a prompt that the environment can grade."""

    def convert(row: object) -> bytes:
        prompt = to_prompt(row)
        if environment:
            environment.check(prompt)
        return encode(prompt)

    for path in files:
        yield from read_rows(path, convert, skip_invalid, f", or pass {skip_flag}")


def read_rows(
    path: Path, convert: Callable[[object], Item], skip_invalid: bool = False, cure: str = ""
) -> Iterator[Item]:
    """Each row, converted. A BadPrompt from `convert` is reported with the row's place in the file."""
    name, skipped, found = "standard input" if path == STANDARD_INPUT else path, 0, 0
    try:
        for place, row in _parquet(path) if path.suffix.lower() == ".parquet" else _json_lines(path):
            try:
                if isinstance(row, BadPrompt):
                    raise row
                item = convert(row)
            except BadPrompt as error:
                if not skip_invalid:
                    raise UserError(f"{name}, {place}: {error}{cure}.") from None
                if (skipped := skipped + 1) <= _WARNINGS:
                    log.warning("Skipped %s, %s: %s.", name, place, error)
            else:
                found += 1
                yield item
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"Cannot read {name}: {brief(error)}. Give a JSON Lines (UTF-8) or Parquet file.") from error
    if skipped > _WARNINGS:
        log.warning("Skipped %d rows of %s in all.", skipped, name)
    if not found:
        raise UserError(f"{name} has no usable rows. Give one JSON object a line.")


def _json_lines(path: Path) -> Iterator[tuple[str, object]]:
    with ExitStack() as stack:
        stream: Any = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        if stream.peek(2)[:2] == b"\x1f\x8b":
            stream = gzip.GzipFile(fileobj=stream)
        text, number = as_text(stream), 0
        while line := text.readline(LARGEST_ROW + 1):
            number += 1
            if len(line) > LARGEST_ROW:
                yield f"line {number}", BadPrompt(f"the line is over {LARGEST_ROW >> 20} MB. Give one row a line")
                while line and not line.endswith("\n"):
                    line = text.readline(LARGEST_ROW)
            elif line := line.strip().strip("\ufeff\x1a"):  # Joined files have a byte-order mark at each joint.
                yield f"line {number}", _parse(line)


def _parse(line: str) -> object:
    try:
        return json.loads(line)  # orjson would round an integer past 64 bits without a word.
    except RecursionError:
        return BadPrompt(f"the row is nested over {DEEPEST_ROW} deep. Flatten it")
    except ValueError as error:
        cause = (
            f"{error.msg.removesuffix(' at')} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        return BadPrompt(f"it is not JSON ({cause}). Write one whole JSON object on each line")


def _parquet(path: Path) -> Iterator[tuple[str, object]]:
    import pyarrow.parquet  # Slow to import.

    with pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
