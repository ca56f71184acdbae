"""A row of a user's file to a prompt, or to a passage."""

import ast
import math
import re
import reprlib
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import orjson

from russet.environments.protocol import BadPrompt, Chat, Prompt
from russet.environments.retrieval.index import Passage
from russet.errors import brief

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("answer", "golden_answers", "answers", "solution", "ground_truth", "reward_model")
TEXT_COLUMNS = ("text", "contents", "content", "passage", "context", "abstract")
LARGEST_ROW = 1 << 20
DEEPEST_ROW = 32
TOO_LARGE = f"the row is over {LARGEST_ROW >> 20} MB. Shorten it"
TOO_DEEP = f"the row is nested over {DEEPEST_ROW} deep. Flatten it"
_KNOWN = frozenset((*PROMPT_COLUMNS, *ANSWER_COLUMNS, "completion"))
_LIST_COLUMNS = ("messages", "golden_answers", "answers", "reward_model")


def plain_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


@dataclass(frozen=True)
class Columns:
    """Where a row keeps what. An empty name means the usual ones."""

    prompt: str = ""
    answer: str = ""
    decimal: str = ""
    """The decimal mark of a file with semicolons."""
    usual: tuple[str, ...] = PROMPT_COLUMNS

    @property
    def prompts(self) -> tuple[str, ...]:
        return (plain_name(self.prompt),) if self.prompt else self.usual

    @property
    def answers(self) -> tuple[str, ...]:
        return (plain_name(self.answer),) if self.answer else ANSWER_COLUMNS


def _by_column(row: object, *wanted: str) -> dict[str, Any]:
    """The row, with the columns that russet reads in their plain spelling."""
    if not isinstance(row, dict):
        raise BadPrompt("it is not an object with named columns. Write one {...} for each row")
    cells = {(plain if (plain := plain_name(key)) in _KNOWN or plain in wanted else key): row[key] for key in row}
    if len(cells) < len(row):
        raise BadPrompt("two columns differ only in letter case or spaces. Keep one")
    return cells


def to_prompt(row: object, columns: Columns, verbatim: bool = False) -> Prompt:
    """`verbatim` also keeps the answer's column as the file has it, and lets a row have none."""
    cells = _by_column(row, *columns.prompts, *columns.answers)
    name = _find(cells, columns.prompts, "prompt")
    content, others = _unfolded(name, cells[name]), [each for each in columns.prompts if each != name and each in cells]
    if (
        others
        and content
        and isinstance(content, list)
        and isinstance(content[-1], dict)
        and content[-1].get("role") == "assistant"
    ):
        name = _find(cells, tuple(others), "prompt")  # The chat is a worked example of that question.
        content = cells[name]
    del cells[name]
    if not isinstance(content, str | list):
        raise BadPrompt(f"the prompt is {reprlib.repr(content)}. Give text, or a list of chat messages")
    prompt = {"prompt": content if isinstance(content, str) else _chat(content)} | _answered(cells, columns, verbatim)
    prompt |= {key: value for key, value in cells.items() if key not in prompt}
    _check_depth(prompt, DEEPEST_ROW)
    return prompt


def to_graded(row: object, columns: Columns, verbatim: bool = False) -> tuple[Prompt, str]:
    """A row for `russet grade`, which may leave out the prompt, and its completion."""
    cells = _by_column(row, *columns.prompts)
    if not isinstance(completion := cells.pop("completion", None), str):
        raise BadPrompt("there is no completion. Name a column completion, and give it text")
    if any(cells.get(name) for name in columns.prompts):
        return to_prompt(cells, columns, verbatim), completion
    return to_prompt(cells | {columns.prompts[0]: "?"}, columns, verbatim) | {"prompt": ""}, completion


def to_passage(row: object, columns: Columns) -> Passage:
    """Its id is empty if the row has none."""
    cells = _by_column(row, *columns.prompts, "title", "id")
    if not isinstance(text := cells[_find(cells, columns.prompts, "text")], str):
        raise BadPrompt(f"the passage is {reprlib.repr(text)}. Give text")
    number, title = ("" if _blank(value := cells.get(name)) else str(value) for name in ("id", "title"))
    encode({"": [number, title, text]})
    return Passage(id=number, title=title, text=text.strip())


def encode(prompt: Prompt) -> bytes:
    try:
        line = orjson.dumps(prompt, default=_decimal_text)
    except TypeError as error:
        cause = f"a value cannot be stored as JSON ({brief(error)})"
        raise BadPrompt(f"{cause}. Make it text, or drop its column") from error
    if len(line) > LARGEST_ROW:
        raise BadPrompt(TOO_LARGE)
    return line


def _decimal_text(value: object) -> str:
    if not isinstance(value, Decimal):
        raise TypeError
    return format(value, "f")


def _answered(cells: dict[str, Any], columns: Columns, verbatim: bool) -> Prompt:
    if verbatim and not columns.answer and not any(name in cells for name in ANSWER_COLUMNS):
        return {}
    name = _find(cells, columns.answers, "answer")
    answer = _unfolded(name, cells[name] if verbatim else cells.pop(name))
    # verl keeps it under reward_model.ground_truth, Search-R1 under that one's target, and SQuAD under answers.text.
    for inner in ("ground_truth", "target", "text"):
        if isinstance(answer, dict) and inner in answer and not (verbatim and name == "answer"):
            answer = answer[inner]
    if _blank(answer):
        raise BadPrompt("the answer is empty. Fill it in")
    if verbatim:
        return {"answer": answer}
    if name == "answer" and not columns.answer and not _blank(cells.get("golden_answers")):
        others = _unfolded("golden_answers", cells.pop("golden_answers"))
        answer = [*_listed(answer), *_listed(others)]
    if not isinstance(answer, list):
        return {"answer": _answer_text(answer)}
    texts = (_answer_text(each.get("text") if isinstance(each, dict) else each) for each in answer if not _blank(each))
    if not (golds := list(dict.fromkeys(filter(None, texts)))):
        raise BadPrompt("the answer is empty. Fill it in")
    return {"answer": golds}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _answer_text(answer: object) -> str:
    if isinstance(answer, str):
        return answer.strip()
    if isinstance(answer, bool) or not isinstance(answer, int | float | Decimal) or not Decimal(answer).is_finite():
        raise BadPrompt(f"the answer is {reprlib.repr(answer)}. Give text or a number")
    text = format(Decimal(str(answer)), "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def _unfolded(name: str, value: Any) -> Any:
    """A list or an object that a table keeps as text, in JSON's spelling or Python's."""
    if not isinstance(value, str) or value[0] not in "[{":
        return value
    if name not in _LIST_COLUMNS and not re.match(r"""\[\s*\{\s*["'](role|content)["']\s*:""", value):
        return value
    try:
        return orjson.loads(value)
    except ValueError:
        pass
    try:
        # numpy writes no commas, and Python would join its items into one string without a word.
        if len(value) > 100_000 or re.search(r"""["']\s+["']""", value):
            raise ValueError
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadPrompt(f"{name} is {reprlib.repr(value)}, which is not a whole list. Write it as JSON") from None


def _blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _find(cells: dict[str, Any], names: tuple[str, ...], kind: str) -> str:
    """The first of these columns that the row has."""
    name = next((name for name in names if name in cells), None)
    if name is None:
        have = ", ".join(map(repr, list(cells)[:8]))[:200]
        raise BadPrompt(
            f"there is no {kind} column among {have or 'its own'}. Name one {' or '.join(names[:4])}, "
            f"or say which it is with --{kind}-column{f' or data.{kind}_column' * (kind != 'text')}"
        )
    if _blank(cells[name]):
        raise BadPrompt(f"the {kind} is empty. Fill it in")
    return name


def _chat(messages: list[Any]) -> Chat:
    for message in messages:
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise BadPrompt("a chat message lacks its `role` or `content`. Give both, as text")
    if not messages or messages[-1]["role"] == "assistant":
        raise BadPrompt("the chat does not end with a message for the model to answer. Take out the assistant's reply")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _check_depth(value: dict[str, Any] | list[Any], levels: int) -> None:
    if levels == 0:
        raise BadPrompt(TOO_DEEP)
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            _check_depth(inner, levels - 1)
