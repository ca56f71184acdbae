"""Reading a file's rows one at a time, whatever its format, and saying where a bad one is."""

import gzip
import itertools
import logging
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from russet.environments.protocol import BadPrompt, Environment
from russet.environments.retrieval.index import Passage
from russet.errors import UserError, brief
from russet.files.text import as_text
from russet.producers.prompts.json_rows import Broken, json_rows
from russet.producers.prompts.rows import LARGEST_ROW, TEXT_COLUMNS, Columns, encode, to_passage, to_prompt
from russet.producers.prompts.table_rows import table_rows

log = logging.getLogger(__name__)

Item = TypeVar("Item")
STANDARD_INPUT = Path("-")
FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
"""Each may be gzipped too."""
_CURE = "Give JSON Lines, JSON, CSV, TSV or Parquet"
_WARNINGS = 10


def read_prompts(
    files: Iterable[Path], environment: Environment, columns: Columns, skip_invalid: bool, skip_flag: str
) -> Iterator[bytes]:
    """Each row as the JSON of a prompt that the environment can grade."""

    def convert(row: object) -> bytes:
        prompt = to_prompt(row, columns, environment.info.verbatim)
        environment.check(prompt)
        return encode(prompt)

    for path in files:
        yield from read_rows(path, columns, convert, skip_invalid, f", or pass {skip_flag}")


def read_passages(files: Iterable[Path], column: str, skip_invalid: bool) -> Iterator[Passage]:
    """One that repeats the one before is left out, as where each question carries its passage."""
    columns = Columns(column, decimal=".", usual=TEXT_COLUMNS)
    passages = itertools.chain.from_iterable(
        read_rows(path, columns, lambda row: to_passage(row, columns), skip_invalid, ", or pass --skip-invalid")
        for path in files
    )
    for number, (_, same) in enumerate(itertools.groupby(passages, lambda each: (each.title, each.text))):
        passage = next(same)
        passage.id = passage.id or str(number)
        yield passage


def read_rows(
    path: Path, columns: Columns, convert: Callable[[object], Item], skip_invalid: bool = False, cure: str = ""
) -> Iterator[Item]:
    """Each row, converted. A BadPrompt from `convert` is reported with the row's place in the file."""
    name, skipped, found = "standard input" if path == STANDARD_INPUT else path, 0, 0
    for unit, place, row in _rows(path, str(name), columns):
        try:
            if isinstance(row, BadPrompt):
                raise row
            item = convert(row)
        except BadPrompt as error:
            if not skip_invalid:
                raise UserError(f"{name}, {unit} {place}: {error}{cure}.") from None
            if (skipped := skipped + 1) <= _WARNINGS:
                log.warning("Skipped %s, %s %d: %s.", name, unit, place, error)
        else:
            found += 1
            yield item
    if skipped > _WARNINGS:
        log.warning("Skipped %d rows of %s in all.", skipped, name)
    if not found:
        raise UserError(f"{name} has no usable rows. {_CURE}, with at least one.")


def format_of(name: str) -> str | None:
    return next((each for each in FORMATS if name.lower().removesuffix(".gz").endswith(each)), None)


def _rows(path: Path, name: str, columns: Columns) -> Iterator[tuple[str, int, object]]:
    try:
        with ExitStack() as stack:
            stream: Any = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
            if packed := stream.peek(2)[:2] == b"\x1f\x8b":
                stream = gzip.GzipFile(fileobj=stream)
            start, suffix = stream.peek(4)[:4], format_of(path.name)
            if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise UserError(f"{name} is a workbook or a zip archive. Save its table as CSV, or unpack it.")
            if start == b"PAR1" or suffix == ".parquet":
                if packed or not stream.seekable():  # Parquet is read from its end.
                    shutil.copyfileobj(stream, spool := stack.enter_context(tempfile.TemporaryFile()))
                    stream = spool
                yield from (("row", number, row) for number, row in enumerate(_parquet(stream), 1))
                return
            text, line = as_text(stream), 1
            while (first := text.readline(LARGEST_ROW + 1)) and not first.strip():
                line += first.endswith("\n")
            if not first:
                return
            if suffix in (".csv", ".tsv") or not (suffix or first.lstrip()[0] in "[{"):
                yield from (("line", number, row) for number, row in table_rows(text, first, line, columns))
                return
            for number, row in json_rows(text, first, line, columns.prompts, suffix in (".jsonl", ".ndjson")):
                yield from (("line", number, each) for each in _unnested(row, "context" in columns.prompts))
    except Broken as error:
        raise UserError(f"{name}, {error}.") from None
    except (OSError, EOFError, ValueError, NotImplementedError, zlib.error) as error:
        raise UserError(f"Cannot read {name}: {brief(error)}. {_CURE}.") from error


def _unnested(row: Any, passages: bool) -> list[object]:
    """The row, or for an article in SQuAD's layout, a row for each of its passages or questions."""
    if not (isinstance(row, dict) and isinstance(row.get("paragraphs"), list)):
        return [row]
    try:
        return [
            {"title": row.get("title"), "context": paragraph["context"]} | question
            for paragraph in row["paragraphs"]
            for question in ([{}] if passages else paragraph["qas"])
        ]
    except (KeyError, TypeError):
        return [row]


def _parquet(stream: Any) -> Iterator[object]:
    import pyarrow.parquet  # Slow to import.

    with pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(256, use_threads=False):
            for place, field in enumerate(batch.schema):
                if pyarrow.types.is_float32(field.type):  # Widened as it is, 0.1 would be 0.10000000149.
                    batch = batch.set_column(place, field.name, batch[place].cast("string").cast("float64"))
            yield from batch.to_pylist()
