"""How often `russet grade` is right on a file of golds: as they stand, respelt, and against another row's answer."""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

from benchmarks.rig import show
from russet.environments.builtin.maths import gold_of

Grader = Callable[[list[tuple[str, str]]], list[float]]
"""Pairs of a gold and a completion to their rewards."""
_FRACTION = re.compile(r"(-?)\\d?frac\{?(\d+)\}?\{?(\d+)\}?")


def as_qwen_call(answer: str) -> str:
    """Return a completion that submits `answer` with a tool call in Qwen's format."""
    return f"<tool_call>\n{json.dumps({'name': 'math_submit', 'arguments': {'answer': answer}})}\n</tool_call>"


def in_answer_tags(answer: str) -> str:
    """Return a completion that gives `answer` in <answer> tags."""
    return f"<answer>{answer}</answer>"


def reference_value(answer: str) -> Fraction | str:
    """Return an answer's value without using the grader: a Fraction, or else its text less spacing and units."""
    plain = re.sub(r"\\left|\\right|\\!|\\\$|\^\{?\\circ\}?|\s", "", answer).replace("dfrac", "frac")
    if re.fullmatch(r"-?(\d{1,3}(,\d{3})+|\d*\.?\d+)", plain):
        return Fraction(plain.replace(",", ""))
    found = _FRACTION.fullmatch(plain) if "}{" in plain else None
    return Fraction(int(found[1] + found[2]), int(found[3])) if found else plain


def respellings(answer: str, latex: bool) -> Iterator[str]:
    """Yield other ways to write the same answer, each of which a grader should accept."""
    yield from (f"${answer}$", f"\\boxed{{{answer}}}")
    if isinstance(number := reference_value(answer), Fraction) and number.denominator == 1:
        yield from (f"{number}.0", f"{int(number):,}", f"{int(number):,}".replace(",", "{,}"))
    if isinstance(number, Fraction) and latex:
        yield from (f"\\frac{{{3 * number.numerator}}}{{{3 * number.denominator}}}", str(number))
    elif latex:
        yield answer.replace("\\frac", "\\dfrac").replace("\\left", "").replace("\\right", "")
        yield re.sub(r"\s*([-+=])\s*", r" \1 ", answer)
        if terms := re.fullmatch(r"([\w\\{}^ ]+)\+([\w\\{}^ ]+)", answer):
            yield f"{terms[2]}+{terms[1]}"


def rates(golds: Sequence[str], grade: Grader, latex: bool = True) -> dict[str, object]:
    """Grade each gold against itself, its respellings and another row's answer.

    Returns [graded correctly, total] for each of "gold", "respelt" and "other", and the wrong cases as "misses".
    """
    answers = [gold_of({"answer": gold}) for gold in golds]
    wrap = as_qwen_call if latex else in_answer_tags
    cases = []
    for index, (gold, answer) in enumerate(zip(golds, answers, strict=True)):
        other = next(
            each for each in answers[index + 1 :] + answers if reference_value(each) != reference_value(answer)
        )
        cases += [("gold", gold, answer, 1), ("other", gold, other, 0)]
        cases += [("respelt", gold, each, 1) for each in dict.fromkeys(respellings(answer, latex)) if each != answer]
    rewards = grade([(gold, wrap(answer)) for _, gold, answer, _ in cases])
    missed = [case for case, reward in zip(cases, rewards, strict=True) if reward != case[3]]
    figures: dict[str, object] = {}
    for kind in ("gold", "respelt", "other"):
        total = sum(case[0] == kind for case in cases)
        figures[kind] = [total - sum(case[0] == kind for case in missed), total]
    return figures | {"misses": [[kind, gold_of({"answer": gold}), answer] for kind, gold, answer, _ in missed]}


def main() -> None:
    """Measure `russet grade` on the files' golds, and print the rates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON Lines with an `answer` column")
    parser.add_argument("--env", choices=["math", "gsm8k"], default="math")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = parser.parse_args()

    def grade(pairs: list[tuple[str, str]]) -> list[float]:
        rows = "".join(json.dumps({"answer": gold, "completion": completion}) + "\n" for gold, completion in pairs)
        command = [sys.executable, "-m", "russet", "grade", "--env", options.env, "-"]
        return [
            json.loads(line)["reward"] for line in subprocess.check_output(command, input=rows, text=True).splitlines()
        ]

    golds = [json.loads(line)["answer"] for path in options.files for line in path.read_bytes().splitlines()]
    show(rates(golds, grade, latex=options.env == "math"), options.json)


if __name__ == "__main__":
    main()
