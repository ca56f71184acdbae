"""Rows from CSV and TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from russet.environments.protocol import BadPrompt
from russet.producers.prompts.json_rows import Broken, Rows
from russet.producers.prompts.rows import LARGEST_ROW, PROMPT_COLUMNS, TOO_LARGE, Columns, plain_name

DELIMITERS = ",\t;|"
TITLE_LINES = 30
"""The header is among this many lines."""
_TOTALS = ("total", "totals", "subtotal", "grand_total")
_UNCLEAR = re.compile(r"\s*[-+]?([\d.]*\d,\d+|[1-9]\d{0,2}(\.\d{3})+)\s*")


def table_rows(text: TextIO, first: str, line: int, columns: Columns) -> Rows:
    """`first` is the first line that is not blank, and `line` its number."""
    csv.field_size_limit(LARGEST_ROW)
    lines = _bounded(itertools.chain([first], iter(lambda: text.readline(LARGEST_ROW + 1), "")), line)
    top = list(itertools.islice(lines, TITLE_LINES))
    skipped, delimiter, header = _find_header(top, line, columns)
    if len(names := [plain_name(name) for name in header if name]) > len(set(names)):
        raise Broken(line + skipped, "two columns have the same name. Rename one")
    prompts, answers = (
        [name for name in header if plain_name(name) in each] for each in (columns.prompts, columns.answers)
    )
    decimal = columns.decimal if delimiter == ";" else columns.decimal or "."
    body = itertools.chain(top[skipped + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        number = line + skipped + 1 + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cure = 'Put each cell that has a quotation mark between quotation marks, and write its own as ""'
            raise Broken(number, f"the row's quotes do not match, or a cell is over 1 MB ({error}). {cure}") from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells) or [_name(cell) for cell in cells] == header:
            continue
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise Broken(number, "a quotation mark here runs on into the next row. Save the file as CSV, or quote it")
        if any(cell.strip() for cell in cells[len(header) :]):
            cause = f"it has {len(cells)} cells, and the header has {len(header)}"
            yield number, BadPrompt(f"{cause}. Put quotation marks around a cell that has {delimiter!r} in it")
            continue
        row = {name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}
        if plain_name(row[prompts[0]]).rstrip(":") in _TOTALS and columns.usual == PROMPT_COLUMNS:
            yield number, BadPrompt("it looks like a row of totals. Delete it")
        else:
            yield number, _with_points(row, answers, decimal)


def _bounded(lines: Iterable[str], start: int) -> Iterator[str]:
    for number, line in enumerate(lines, start):
        if len(line) > LARGEST_ROW:
            raise Broken(number, TOO_LARGE)
        yield line if line != "\x1a" else ""


def _name(cell: str) -> str:
    return cell.strip().strip("\ufeff")


def _find_header(top: list[str], line: int, columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the prompt's column and the answer's, or else the prompt's beside others, or alone."""
    found = []
    for index, text in enumerate(top):
        for delimiter in DELIMITERS if "\0" not in text else "":
            header = [_name(cell) for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
            if not (names := set(map(plain_name, filter(None, header)))).isdisjoint(columns.prompts):
                found.append(
                    (names.isdisjoint(columns.answers), len(names) == 1, index, -len(header), delimiter, header)
                )
    if not found:
        wanted = " or ".join(columns.prompts)
        raise Broken(line, f"no header names a column {wanted}. Add one, or name the column by its flag or recipe key")
    _, _, index, _, delimiter, header = min(found, key=lambda each: each[:4])
    return index, delimiter, header


def _with_points(row: dict[str, str], numbers: list[str], decimal: str) -> dict[str, str] | BadPrompt:
    """Spreadsheets that part cells with semicolons mostly write a half as 0,5. But 1,500 may be fifteen hundred."""
    for name in numbers:
        if decimal == "," and re.fullmatch(r"\s*[-+]?(\d{1,3}(\.\d{3})+|\d+)(,\d+)?\s*", row[name]):
            row[name] = row[name].replace(".", "").replace(",", ".")
        elif not decimal and _UNCLEAR.fullmatch(row[name]):
            return BadPrompt(
                f"the mark in {row[name].strip()[:40]} may be for decimals or for thousands. "
                'Say which decimal mark the file uses with --decimal or data.decimal: "," or "."'
            )
        row[name] = re.sub(r"^\s*(-?\d+)\.0+\s*$", r"\1", row[name])  # A column of floats is saved so.
    return row
