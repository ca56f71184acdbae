"""The `math` task: competition problems, answered by one tool call and compared by math-verify."""

import functools
import logging
import re

from russet.environments.answers import last_boxed, only_gold_answer
from russet.environments.builtin.gsm8k import parse_number
from russet.environments.config import EnvSection
from russet.environments.hosting.isolation import Handler, ProcessPool
from russet.environments.protocol import BadPrompt, Chat, Environment, Grade, Prompt, TaskInfo, Tool, as_chat
from russet.environments.tools import last_call

SUBMIT = Tool(name="math_submit", description="Submit the final answer alone, in LaTeX.", argument="answer")
INSTRUCTION = f"Work step by step, then submit the final answer with one call to {SUBMIT.name}."
TIMEOUT = 5.0
MAX_ANSWER_LENGTH = 1000
_TAGS = {SUBMIT.name: SUBMIT.name, "answer": SUBMIT.name}
_DELIMITED = re.compile(r"\$+([^$]*)\$+\.?|\\\((.*)\\\)\.?|\\\[(.*)\\\]\.?", re.DOTALL)
_TYPESET_NUMBER = re.compile(r"[\uff10-\uff19]|\d[\u00a0\u202f]\d{3}")
"""math-verify finds no plain answer equal to such a gold, so every sample would be graded wrong."""


class Maths(Environment):
    """Grades the answer in the model's last tool call, with a reward for each kind of failure. It is thread-safe.

    It owns the child processes that compare answers symbolically, so close it.
    """

    info = TaskInfo(tools=[SUBMIT])

    def __init__(self, config: EnvSection) -> None:
        self._config = config
        self._pool = ProcessPool(make_comparer, None, config.processes)
        self._compare = functools.lru_cache(4096)(self._compare_uncached)

    def check(self, prompt: Prompt) -> None:
        """Raise BadPrompt unless a final answer can be taken from the row, in a spelling that can be compared."""
        if _TYPESET_NUMBER.search(gold_of(prompt)):
            raise BadPrompt("the answer has full-width digits, or digits grouped by no-break spaces. Write it plainly")

    def chat(self, prompt: Prompt) -> Chat:
        """Return the problem, with the instruction to call the submit tool unless the row is already a chat."""
        return as_chat(prompt, INSTRUCTION)

    def grade(self, prompt: Prompt, completion: str) -> Grade:
        """Compare the answer in a completion's last tool call with the gold. Each kind of bad call has a reward."""
        config = self._config
        call = last_call(completion, _TAGS)
        if call is None or call.name is None:
            return Grade(config.reward_no_call, "malformed" if call else "no_call")
        if call.name != SUBMIT.name:
            return Grade(config.reward_wrong_tool, "wrong_tool")
        answer = _unwrap(call.argument_text(SUBMIT.argument))
        if not answer:
            return Grade(config.reward_blank, "blank")
        outcome = self._compare(gold_of(prompt), answer) if len(answer) <= MAX_ANSWER_LENGTH else "wrong"
        return Grade(config.reward_right if outcome == "right" else config.reward_wrong, outcome)

    def close(self) -> None:
        """Kill the processes that compare answers."""
        self._pool.close()

    def _compare_uncached(self, gold: str, answer: str) -> str:
        """Return `right`, `wrong` or `timeout` for an answer. Quick checks come first, then math-verify."""
        gold_number = None if "{" in gold + answer else parse_number(gold)
        if gold == answer or (gold_number is not None and gold_number == parse_number(answer)):
            return "right"
        if _differ_in_kind(gold, answer):
            return "wrong"
        try:
            return "right" if self._pool.call([gold, answer], self._config.timeout or TIMEOUT) else "wrong"
        except TimeoutError:
            return "timeout"


def gold_of(prompt: Prompt) -> str:
    """Return a row's final answer, given bare, in a solution's last box, or after its `####`.

    Raises BadPrompt if that is empty, or looks like a whole solution.
    """
    gold = _unwrap(only_gold_answer(prompt).rpartition("####")[2])
    if not gold:
        raise BadPrompt("the answer is empty, or its \\boxed{ never closes. Fill it in")
    prose_words = re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]{2,} ", gold)
    if len(gold) > MAX_ANSWER_LENGTH or len(prose_words) > 8:
        raise BadPrompt("the answer is a worked solution with no \\boxed{}. Box its result, or give that alone")
    return gold


def _unwrap(text: str) -> str:
    """Return the content of the text's last box, or else the text, without math delimiters such as $...$."""
    boxed = last_boxed(text)
    text = text.strip() if boxed is None else boxed
    delimited = _DELIMITED.fullmatch(text)
    return delimited[delimited.lastindex or 0].strip() if delimited else text


def _differ_in_kind(gold: str, answer: str) -> bool:
    """Return whether an answer is another kind of object than the gold, in a way that math-verify would accept.

    The cases are 0 against x+y=0, the roots 1,-2 against the point (-2,1), and 40 against 40_9.
    """
    left = answer.rpartition("=")[0] if "=" not in gold else ""
    is_equation = re.search(r"[-+]", left) and re.search(r"(?<![\\a-z])[a-z](?![a-z])", left)
    gold_is_list = "," in gold and not re.search(r"[(\[=]", gold)
    is_point = re.fullmatch(r"(\\left)?[(\[].*,.*[)\]]", answer) if gold_is_list else None
    has_other_base = "_" not in gold and re.search(r"\d_", answer)
    return bool(is_equation or is_point or has_other_base)


def make_comparer(_: None) -> Handler:
    """Return a function that tells whether a [gold, answer] pair is mathematically equivalent.

    It runs in a child process, since one tower of powers can hold the GIL for hours. `ProcessPool` passes every
    such factory one argument, and this one needs none.
    """
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time limits are off.

    @functools.lru_cache(256)
    def parse(text: str) -> object:
        # Unboxed, it would pick one number out of the text and ignore the rest.
        return math_verify.parse(f"\\boxed{{{text}}}", [math_verify.LatexExtractionConfig()], parsing_timeout=None)

    def equivalent(pair: list[str]) -> bool:
        return bool(math_verify.verify(*map(parse, pair), timeout_seconds=None))

    equivalent(["\\frac{1}{2}", "x+0.5"])  # The first comparison builds the parser's tables.
    return equivalent
