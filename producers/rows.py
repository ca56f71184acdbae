"""A row of a user's file to a prompt."""

import math
import reprlib
from decimal import Decimal
from typing import Any

import orjson

from russet.environments.protocol import BadPrompt, Chat, Prompt
from russet.errors import brief

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("answer", "solution")
LARGEST_ROW = 1 << 20
DEEPEST_ROW = 32


def _by_column(row: object) -> dict[str, Any]:
    """The row, with the columns that russet knows in their usual spelling."""
    if not isinstance(row, dict):
        raise BadPrompt("it is not an object with named columns. Write one {...} for each row")
    known = (*PROMPT_COLUMNS, *ANSWER_COLUMNS, "completion")
    columns = {plain if (plain := key.strip().lower()) in known else key: value for key, value in row.items()}
    if len(columns) < len(row):
        raise BadPrompt("two columns differ only in letter case or spaces. Keep one")
    return columns


def to_prompt(row: object) -> Prompt:
    columns = _by_column(row)
    content = _first(columns, PROMPT_COLUMNS)
    if not isinstance(content, str | list):
        raise BadPrompt(f"the prompt is {reprlib.repr(content)}. Give text, or a list of chat messages")
    prompt = {"prompt": content if isinstance(content, str) else _chat(content), "answer": _answer(columns)}
    prompt |= {key: value for key, value in columns.items() if key not in prompt}
    _check_depth(prompt, DEEPEST_ROW)
    return prompt


def to_graded(row: object) -> tuple[Prompt, str]:
    """A row for `russet grade`, which may leave out the prompt, and its completion."""
    columns = _by_column(row)
    if not isinstance(completion := columns.pop("completion", None), str):
        raise BadPrompt("there is no completion. Name a column completion, and give it text")
    if any(columns.get(name) for name in PROMPT_COLUMNS):
        return to_prompt(columns), completion
    return {"prompt": "", "answer": _answer(columns)}, completion


def _answer(columns: dict[str, Any]) -> str:
    answer = _first(columns, ANSWER_COLUMNS)
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal):
        raise BadPrompt(f"the answer is {reprlib.repr(answer)}. Give text or a number")
    if isinstance(answer, float):
        return format(Decimal(repr(answer)).normalize(), "f")
    return str(answer).strip()


def encode(prompt: Prompt) -> bytes:
    try:
        line = orjson.dumps(prompt)
    except TypeError as error:
        raise BadPrompt(
            f"a value cannot be stored as JSON ({brief(error)}). Make it text, or drop its column"
        ) from error
    if len(line) > LARGEST_ROW:
        raise BadPrompt(f"the row is over {LARGEST_ROW >> 20} MB. Shorten it")
    return line


def _first(columns: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Take the first of these columns out of the row."""
    name = next((name for name in names if name in columns), None)
    if name is None:
        raise BadPrompt(f"there is no {names[0]}. Name a column {' or '.join(names)}")
    value = columns.pop(name)
    blank = not value.strip() if isinstance(value, str) else isinstance(value, float) and math.isnan(value)
    if blank or value is None or value == []:
        raise BadPrompt(f"the {names[0]} is empty. Fill it in")
    return value


def _chat(messages: list[Any]) -> Chat:
    for message in messages:
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise BadPrompt("a chat message lacks its `role` or `content`. Give both, as text")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _check_depth(value: dict[str, Any] | list[Any], levels: int) -> None:
    if levels == 0:
        raise BadPrompt(f"the row is nested over {DEEPEST_ROW} deep. Flatten it")
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            _check_depth(inner, levels - 1)
