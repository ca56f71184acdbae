"""Word problems whose answer is one number."""

import re
from decimal import Decimal

from russet.environments.answers import last_span, sole_gold
from russet.environments.protocol import BadPrompt, Chat, Environment, Grade, Prompt, as_chat

INSTRUCTION = "Work step by step, then give the final number alone between tags, like this: <answer>42</answer>"

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS})")
_DECORATION = re.compile(r"\\boxed|\\text|\\[!,;() ]|\\?[$%]|[€£{}]")
_LONGEST = 100


class Gsm8k(Environment):
    def __init__(self, shaping: float = 0.0) -> None:
        self._shaping = shaping

    def check(self, prompt: Prompt) -> None:
        _gold(prompt)

    def chat(self, prompt: Prompt) -> Chat:
        return as_chat(prompt, INSTRUCTION)

    def grade(self, prompt: Prompt, completion: str) -> Grade:
        gold, span = _gold(prompt), last_span(completion)
        if span is not None and number(span) == gold:
            return Grade(1.0, "right")
        return Grade(self._nearness(gold, completion), "no_answer" if span is None else "wrong")

    def _nearness(self, gold: Decimal, completion: str) -> float:
        found = _NUMBER.findall(completion) if self._shaping else None
        guess = number(found[-1]) if found else None
        if guess is None:
            return 0.0
        return self._shaping / float(1 + abs(guess - gold) / max(abs(gold), Decimal(1)))


def number(text: str) -> Decimal | None:
    """The value of text that is one number, perhaps with a currency sign, separators or LaTeX around it."""
    plain = _DECORATION.sub("", text).replace("\N{MINUS SIGN}", "-").strip().strip("*").strip()
    if len(plain) > _LONGEST or not _NUMBER.fullmatch(plain):
        return None
    return Decimal(plain.replace(",", ""))


def _gold(prompt: Prompt) -> Decimal:
    """A bare number, or what follows `####` in a worked solution."""
    text = sole_gold(prompt).rpartition("####")[2].strip()
    if (gold := number(text)) is None:
        raise BadPrompt(f"the answer {text[:40]!r} is not a number. Give one, alone or after ####")
    return gold
