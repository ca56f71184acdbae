"""Rows from JSON Lines or from one JSON document, in bounded memory, each with its line."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from russet.environments.protocol import BadPrompt
from russet.producers.prompts.rows import LARGEST_ROW, TOO_DEEP, TOO_LARGE, plain_name

Rows = Iterator[tuple[int, object]]
"""A row that cannot be read comes as a BadPrompt."""
_MARKS = "\ufeff\x1a"
"""Joined files have a byte-order mark at each joint, and old tools end one with Ctrl-Z."""
_SPACE = re.compile(f"[\\s{_MARKS}]*")


class Broken(Exception):
    """A fault after which the rest of the file cannot be read."""

    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"line {line}: {cause}")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise BadPrompt("an object has the same key twice. Keep one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)  # orjson would round an integer past 64 bits without a word.


def json_rows(text: TextIO, first: str, line: int, names: Collection[str], named_lines: bool) -> Rows:
    """`first` is the first line that is not blank, and `line` its number. A row has one of `names`."""
    start = first.strip().strip(_MARKS)
    if _is_row(_parse(start), names) or (named_lines and start != "{" and not start.startswith("[")):
        return _lines(text, first, line)
    return _Document(text, first, line, names).rows()


def _is_row(value: object, names: Collection[str]) -> bool:
    """Or else it may be an object around a list of rows."""
    if not isinstance(value, dict):
        return False
    lists = any(isinstance(each, list) and each and isinstance(each[0], dict) for each in value.values())
    return not lists or "paragraphs" in value or any(plain_name(key) in names for key in value)


def _lines(text: TextIO, line: str, number: int) -> Rows:
    while line:
        if len(line) > LARGEST_ROW:
            yield number, BadPrompt(f"the line is over {LARGEST_ROW >> 20} MB. Give one row a line")
            while line and not line.endswith("\n"):
                line = text.readline(LARGEST_ROW)
        elif line := line.strip().strip(_MARKS):
            yield number, _parse(line)
        line, number = text.readline(LARGEST_ROW + 1), number + 1


def _parse(line: str) -> object:
    try:
        return _DECODER.decode(line)
    except RecursionError:
        return BadPrompt(TOO_DEEP)
    except BadPrompt as error:
        return error
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return BadPrompt(f"it is not JSON ({cause}). Write one whole JSON object on each line")
    except ValueError:
        return BadPrompt("a number has too many digits. Write it as text")


class _Document:
    """A list of rows, an object that holds one such list, or rows one after another."""

    def __init__(self, text: TextIO, first: str, line: int, names: Collection[str]) -> None:
        self._text, self._buffer, self._line, self._names = text, first, line, names
        self._at, self._ended = 0, False

    def rows(self) -> Rows:
        while start := self._peek():
            if start == "[":
                yield from self._items()
                continue
            line, at = self._line, self._at
            try:
                value = self._value()
            except Broken:
                if start != "{":
                    raise
            else:
                if start != "{" or _is_row(value, self._names):
                    yield line, value
                    continue
            self._line, self._at = line, at
            yield from self._members()

    def _items(self) -> Rows:
        self._expect("[")
        while self._peek() != "]":
            yield self._line, self._value()
            if self._peek() != "]":
                self._expect(",")
        self._expect("]")

    def _members(self) -> Rows:
        line, found = self._line, None
        self._expect("{")
        while self._peek() != "}":
            key = self._value()
            self._expect(":")
            if self._peek() == "[" and self._buffer.startswith("{", _skip(self._buffer, self._at + 1)):
                if found:
                    raise Broken(self._line, f"both {found!r} and {key!r} are lists of rows. Give each its own file")
                found = key
                yield from self._items()
            else:
                self._value()
            if self._peek() != "}":
                self._expect(",")
        self._expect("}")
        if not found:
            raise Broken(line, TOO_LARGE)

    def _peek(self) -> str:
        """Move to the next character that is not space, with a whole row's worth of text in hand after it."""
        while True:
            self._move(_skip(self._buffer, self._at))
            if self._ended or len(self._buffer) - self._at > LARGEST_ROW:
                return self._buffer[self._at : self._at + 1]
            more = self._text.read(2 * LARGEST_ROW)
            self._buffer, self._at, self._ended = self._buffer[self._at :] + more, 0, not more

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _expect(self, mark: str) -> None:
        if (found := self._peek()) != mark:
            cause = f"{mark!r} should come before {found!r}" if found else "the file ends early"
            raise Broken(self._line, f"it is not JSON ({cause}). Correct it")
        self._at += 1

    def _value(self) -> object:
        self._peek()
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._at)
        except RecursionError:
            raise Broken(self._line, TOO_DEEP) from None
        except json.JSONDecodeError as error:
            if not self._ended and (error.pos - self._at > LARGEST_ROW or error.msg.startswith("Unterminated")):
                raise Broken(self._line, TOO_LARGE) from None
            line = self._line + self._buffer.count("\n", self._at, error.pos)
            raise Broken(line, f"it is not JSON ({error.msg.removesuffix(' at')}). Correct it") from None
        except ValueError as error:
            raise Broken(self._line, error) from None
        self._move(end)
        return value


def _skip(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at
