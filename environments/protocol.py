"""What an environment is."""

import math
import numbers
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

Prompt = dict[str, Any]
"""`prompt` (text, or a list of chat messages), `answer` (text), and any other columns of its row."""

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Grade:
    reward: float
    outcome: str


class BadPrompt(ValueError):
    """A row that the environment could never grade. The message says why, and how to mend it."""


class BadReward(ValueError):
    """A grader's result that is not a finite number."""


class Environment(Protocol):
    version: int
    """Grows whenever the same completion would get another reward."""

    def check(self, prompt: Prompt) -> None:
        """Raise BadPrompt unless the row's answer can be graded against."""

    def chat(self, prompt: Prompt) -> Chat: ...

    def grade(self, prompt: Prompt, completion: str) -> Grade: ...


@runtime_checkable
class Generates(Protocol):
    """An environment that needs no prompt file."""

    def generate(self, held_out: bool, seed: int) -> Iterator[Prompt]: ...


def as_chat(prompt: Prompt) -> Chat:
    content = prompt["prompt"]
    return [{"role": "user", "content": content}] if isinstance(content, str) else list(content)


def checked_grade(environment: Environment, prompt: Prompt, completion: str) -> Grade:
    """A grade with a finite reward. Anything else raises BadReward: it must never pass for a zero."""
    grade: object = environment.grade(prompt, completion)
    reward = grade.reward if isinstance(grade, Grade) else grade
    if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
        raise BadReward(f"the grader returned {reprlib.repr(reward)}, which is not a finite number")
    return Grade(float(reward), grade.outcome[:40] if isinstance(grade, Grade) else "graded")
