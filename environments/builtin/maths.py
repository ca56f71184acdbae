"""Competition problems, answered by one tool call."""

import functools
import logging
import re

from russet.environments.answers import last_boxed, sole_gold
from russet.environments.builtin.gsm8k import number
from russet.environments.config import EnvSection
from russet.environments.hosting.isolation import Handler, Isolated
from russet.environments.protocol import BadPrompt, Chat, Environment, Grade, Prompt, TaskInfo, Tool, as_chat
from russet.environments.tools import last_call

SUBMIT = Tool(name="math_submit", description="Submit the final answer alone, in LaTeX.", argument="answer")
INSTRUCTION = f"Work step by step, then submit the final answer with one call to {SUBMIT.name}."
TIMEOUT = 5.0
LONGEST_ANSWER = 1000
_TAGS = {SUBMIT.name: SUBMIT.name, "answer": SUBMIT.name}
_DELIMITED = re.compile(r"\$+([^$]*)\$+\.?|\\\((.*)\\\)\.?|\\\[(.*)\\\]\.?", re.DOTALL)


class Maths(Environment):
    info = TaskInfo(tools=[SUBMIT])

    def __init__(self, config: EnvSection) -> None:
        self._config, self._checkers = config, Isolated(checker, None, config.processes)
        self._compare = functools.lru_cache(4096)(self._compare_once)

    def check(self, prompt: Prompt) -> None:
        gold_of(prompt)

    def chat(self, prompt: Prompt) -> Chat:
        return as_chat(prompt, INSTRUCTION)

    def grade(self, prompt: Prompt, completion: str) -> Grade:
        config, call = self._config, last_call(completion, _TAGS)
        if call is None or call.name is None:
            return Grade(config.reward_no_call, "malformed" if call else "no_call")
        if call.name != SUBMIT.name:
            return Grade(config.reward_wrong_tool, "wrong_tool")
        if not (answer := _bare(call.text(SUBMIT.argument))):
            return Grade(config.reward_blank, "blank")
        outcome = self._compare(gold_of(prompt), answer) if len(answer) <= LONGEST_ANSWER else "wrong"
        return Grade(config.reward_right if outcome == "right" else config.reward_wrong, outcome)

    def close(self) -> None:
        self._checkers.close()

    def _compare_once(self, gold: str, answer: str) -> str:
        if gold == answer or (number(gold) is not None and "{" not in gold + answer and number(gold) == number(answer)):
            return "right"
        if _differ_in_kind(gold, answer):
            return "wrong"
        try:
            return "right" if self._checkers.call([gold, answer], self._config.timeout or TIMEOUT) else "wrong"
        except TimeoutError:
            return "timeout"


def gold_of(prompt: Prompt) -> str:
    """A bare answer, a solution's last box, or what follows its `####`."""
    if not (gold := _bare(sole_gold(prompt).rpartition("####")[2])):
        raise BadPrompt("the answer is empty, or its \\boxed{ never closes. Fill it in")
    if len(gold) > LONGEST_ANSWER or len(re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]{2,} ", gold)) > 8:
        raise BadPrompt("the answer is a worked solution with no \\boxed{}. Box its result, or give that alone")
    return gold


def _bare(text: str) -> str:
    text = text.strip() if (boxed := last_boxed(text)) is None else boxed
    delimited = _DELIMITED.fullmatch(text)
    return delimited[delimited.lastindex or 0].strip() if delimited else text


def _differ_in_kind(gold: str, answer: str) -> bool:
    """Pairs that math-verify lets pass: 0 and x+y=0, the roots 1,-2 and the point (-2,1), or 40 and 40_9."""
    left = answer.rpartition("=")[0] if "=" not in gold else ""
    return bool(
        (re.search(r"[-+]", left) and re.search(r"(?<![\\a-z])[a-z](?![a-z])", left))
        or ("," in gold and not re.search(r"[(\[=]", gold) and re.fullmatch(r"(\\left)?[(\[].*,.*[)\]]", answer))
        or ("_" not in gold and re.search(r"\d_", answer))
    )


def checker(_: None) -> Handler:
    """Runs in a process of its own, since one power can hold Python's lock for hours."""
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time limits are off.

    @functools.lru_cache(256)
    def parsed(text: str) -> object:
        # Unboxed, it would pick one number out of the text and ignore the rest.
        return math_verify.parse(f"\\boxed{{{text}}}", [math_verify.LatexExtractionConfig()], parsing_timeout=None)

    def equivalent(pair: list[str]) -> bool:
        return bool(math_verify.verify(*map(parsed, pair), timeout_seconds=None))

    equivalent(["\\frac{1}{2}", "x+0.5"])  # The first comparison builds the parser's tables.
    return equivalent
