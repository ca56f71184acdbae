"""Converting one row of a user's file to a prompt, a completion to grade, or a passage to index."""

import ast
import math
import re
import reprlib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import orjson

from russet.environments.protocol import BadPrompt, Chat, Prompt
from russet.environments.retrieval.index import Passage
from russet.errors import brief

NumberedRows = Iterator[tuple[int, object]]
"""Rows, each with the line that it starts on. A row that cannot be parsed comes as a BadPrompt."""

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("answer", "golden_answers", "answers", "solution", "ground_truth", "reward_model")
TEXT_COLUMNS = ("text", "contents", "content", "passage", "context", "abstract")
MAX_ROW_SIZE = 1 << 20
MAX_ROW_DEPTH = 32
TOO_LARGE = f"the row is over {MAX_ROW_SIZE >> 20} MB. Shorten it"
TOO_DEEP = f"the row is nested over {MAX_ROW_DEPTH} deep. Flatten it"
_KNOWN_COLUMNS = frozenset((*PROMPT_COLUMNS, *ANSWER_COLUMNS, "completion"))
_LIST_COLUMNS = ("messages", "golden_answers", "answers", "reward_model")
_ROLES = ("system", "user", "assistant", "tool")


def normalise_name(name: str) -> str:
    """Return a column's name as it is compared: trimmed, in lower case, and with underscores for spaces."""
    return name.strip().lower().replace(" ", "_")


@dataclass(frozen=True)
class Columns:
    """Which columns hold a row's prompt and answer. An empty name means that the usual names are tried."""

    prompt: str = ""
    answer: str = ""
    decimal: str = ""
    """The decimal mark of a file with semicolons."""
    usual: tuple[str, ...] = PROMPT_COLUMNS
    """The usual names of the main column, which for a corpus holds the passage."""

    @property
    def prompts(self) -> tuple[str, ...]:
        """The names to try for the prompt column, in order."""
        return (normalise_name(self.prompt),) if self.prompt else self.usual

    @property
    def answers(self) -> tuple[str, ...]:
        """The names to try for the answer column, in order."""
        return (normalise_name(self.answer),) if self.answer else ANSWER_COLUMNS


def _normalise_columns(row: object, *wanted: str) -> dict[str, Any]:
    """Return a copy of the row in which the known and `wanted` columns have their normalised names."""
    if not isinstance(row, dict):
        raise BadPrompt("it is not an object with named columns. Write one {...} for each row")
    cells = {}
    for key, value in row.items():
        name = normalise_name(key)
        cells[name if name in _KNOWN_COLUMNS or name in wanted else key] = value
    if len(cells) < len(row):
        raise BadPrompt("two columns differ only in letter case or spaces. Keep one")
    return cells


def to_prompt(row: object, columns: Columns, verbatim: bool = False) -> Prompt:
    """Convert a row to a prompt: its text or chat as `prompt`, its gold as `answer`, and its other columns.

    With `verbatim`, the answer keeps its type and its own column, and a row may have none. Raises BadPrompt.
    """
    cells = _normalise_columns(row, *columns.prompts, *columns.answers)
    name = _find_column(cells, columns.prompts, "prompt")
    content = _parse_nested(name, cells[name])
    others = tuple(each for each in columns.prompts if each != name and each in cells)
    if others and _ends_with_assistant(content):
        name = _find_column(cells, others, "prompt")  # The chat is a worked example of that question.
        content = cells[name]
    del cells[name]
    if not isinstance(content, str | list):
        raise BadPrompt(f"the prompt is {reprlib.repr(content)}. Give text, or a list of chat messages")
    prompt: Prompt = {"prompt": content if isinstance(content, str) else _to_chat(content)}
    prompt |= _take_answer(cells, columns, verbatim)
    prompt |= {key: value for key, value in cells.items() if key not in prompt}
    _check_depth(prompt, MAX_ROW_DEPTH)
    return prompt


def to_graded(row: object, columns: Columns, verbatim: bool = False) -> tuple[Prompt, str]:
    """Convert a row for `russet grade` to a prompt and its completion. The row may leave out the prompt's text."""
    cells = _normalise_columns(row, *columns.prompts)
    if not isinstance(completion := cells.pop("completion", None), str):
        raise BadPrompt("there is no completion. Name a column completion, and give it text")
    if any(cells.get(name) for name in columns.prompts):
        return to_prompt(cells, columns, verbatim), completion
    return to_prompt(cells | {columns.prompts[0]: "?"}, columns, verbatim) | {"prompt": ""}, completion


def to_passage(row: object, columns: Columns) -> Passage:
    """Convert a row of a corpus to a passage, whose id and title are empty if the row has none."""
    cells = _normalise_columns(row, *columns.prompts, "title", "id")
    text = cells[_find_column(cells, columns.prompts, "text")]
    if not isinstance(text, str):
        raise BadPrompt(f"the passage is {reprlib.repr(text)}. Give text")
    passage_id, title = ("" if _is_blank(cells.get(name)) else str(cells[name]).strip() for name in ("id", "title"))
    encode({"": [passage_id, title, text]})  # Refuses a passage that is too large, or cannot be stored.
    return Passage(id=passage_id, title=title, text=text.strip())


def encode(prompt: Prompt) -> bytes:
    """Return a prompt as one line of JSON. Raises BadPrompt if it is too large, or holds what JSON cannot."""
    try:
        line = orjson.dumps(prompt, default=_decimal_text)
    except TypeError as error:
        cause = f"a value cannot be stored as JSON ({brief(error)})"
        raise BadPrompt(f"{cause}. Make it text, or drop its column") from error
    if len(line) > MAX_ROW_SIZE:
        raise BadPrompt(TOO_LARGE)
    return line


def _decimal_text(value: object) -> str:
    """Return a Decimal as text for orjson, and raise TypeError for any other type that orjson lacks."""
    if not isinstance(value, Decimal):
        raise TypeError
    return format(value, "f")


def _take_answer(cells: dict[str, Any], columns: Columns, verbatim: bool) -> Prompt:
    """Return {"answer": gold} for a row, with the gold as text or a list of texts, and remove its cells.

    With `verbatim`, the gold keeps its type, the cells stay, and a row with no answer column gives {}.
    """
    if verbatim and not columns.answer and not any(name in cells for name in ANSWER_COLUMNS):
        return {}
    name = _find_column(cells, columns.answers, "answer")
    answer = _parse_nested(name, cells[name] if verbatim else cells.pop(name))
    # verl keeps it under reward_model.ground_truth, Search-R1 under that one's target, and SQuAD under answers.text.
    for inner in ("ground_truth", "target", "text"):
        if isinstance(answer, dict) and inner in answer and not (verbatim and name == "answer"):
            answer = answer[inner]
    if _is_blank(answer):
        raise BadPrompt("the answer is empty. Fill it in")
    if verbatim:
        return {"answer": answer}
    if name == "answer" and not columns.answer and not _is_blank(cells.get("golden_answers")):
        others = _parse_nested("golden_answers", cells.pop("golden_answers"))
        answer = [*_as_list(answer), *_as_list(others)]
    if not isinstance(answer, list):
        return {"answer": _answer_text(answer)}
    given = [each.get("text") if isinstance(each, dict) else each for each in answer if not _is_blank(each)]
    golds = list(dict.fromkeys(text for text in map(_answer_text, given) if text))
    if not golds:
        raise BadPrompt("the answer is empty. Fill it in")
    return {"answer": golds}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _answer_text(answer: object) -> str:
    """Return an answer as trimmed text. A number is written with no exponent and no trailing zeros."""
    if isinstance(answer, str):
        return answer.strip()
    if isinstance(answer, bool) or not isinstance(answer, int | float | Decimal) or not Decimal(answer).is_finite():
        raise BadPrompt(f"the answer is {reprlib.repr(answer)}. Give text or a number")
    text = format(Decimal(str(answer)), "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def _parse_nested(name: str, value: Any) -> Any:
    """Parse a cell that holds a list or an object as text, in JSON or Python syntax. Return any other as it is."""
    if not isinstance(value, str) or value[0] not in "[{":
        return value
    if name not in _LIST_COLUMNS and not re.match(r"""\[\s*\{\s*["'](role|content)["']\s*:""", value):
        return value
    try:
        return orjson.loads(value)
    except ValueError:
        pass
    try:
        # numpy prints a list with no commas, and Python would silently join its items into one string.
        if len(value) > 100_000 or re.search(r"""["']\s+["']""", value):
            raise ValueError
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadPrompt(f"{name} is {reprlib.repr(value)}, which is not a whole list. Write it as JSON") from None


def _is_blank(value: object) -> bool:
    """Return whether a cell is empty: None, NaN, an empty list, or only whitespace."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _find_column(cells: dict[str, Any], names: tuple[str, ...], kind: str) -> str:
    """Return the first of `names` that the row has. Raises BadPrompt if there is none, or its cell is empty."""
    name = next((name for name in names if name in cells), None)
    if name is None:
        have = ", ".join(map(repr, list(cells)[:8]))[:200]
        recipe_key = "" if kind == "text" else f" or data.{kind}_column"
        raise BadPrompt(
            f"there is no {kind} column among {have or 'its own'}. Name one {' or '.join(names[:4])}, "
            f"or say which it is with --{kind}-column{recipe_key}"
        )
    if _is_blank(cells[name]):
        raise BadPrompt(f"the {kind} is empty. Fill it in")
    return name


def _to_chat(messages: list[Any]) -> Chat:
    """Return the role and content of each message. Raises BadPrompt unless the chat leaves the model to answer."""
    for message in messages:
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise BadPrompt("a chat message lacks its `role` or `content`. Give both, as text")
    if not messages or _ends_with_assistant(messages):
        raise BadPrompt("the chat does not end with a message for the model to answer. Take out the assistant's reply")
    return [{"role": _normalise_role(message["role"]), "content": message["content"]} for message in messages]


def _ends_with_assistant(content: object) -> bool:
    """Return whether this is a chat whose last message is the assistant's."""
    last = content[-1] if isinstance(content, list) and content else None
    return isinstance(last, dict) and _normalise_role(str(last.get("role"))) == "assistant"


def _normalise_role(role: str) -> str:
    """Return a standard role in its standard spelling, as `user` for `User`, and any other role as it is."""
    if role in _ROLES:
        return role
    # Some chat templates silently leave out a message whose role they do not know.
    standard = unicodedata.normalize("NFKC", role).strip(" .").lower()
    return standard if standard in _ROLES else role


def _check_depth(value: dict[str, Any] | list[Any], levels: int) -> None:
    """Raise BadPrompt if lists and objects are nested more than `levels` deep."""
    if levels == 0:
        raise BadPrompt(TOO_DEEP)
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            _check_depth(inner, levels - 1)
