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


def qwen(answer: str) -> str:
    return f"<tool_call>\n{json.dumps({'name': 'math_submit', 'arguments': {'answer': answer}})}\n</tool_call>"


def tagged(answer: str) -> str:
    return f"<answer>{answer}</answer>"


def value(answer: str) -> Fraction | str:
    """Found without the grader: a plain number's value, or else the text less its spacing and units."""
    plain = re.sub(r"\\left|\\right|\\!|\\\$|\^\{?\\circ\}?|\s", "", answer).replace("dfrac", "frac")
    if re.fullmatch(r"-?(\d{1,3}(,\d{3})+|\d*\.?\d+)", plain):
        return Fraction(plain.replace(",", ""))
    found = _FRACTION.fullmatch(plain) if "}{" in plain else None
    return Fraction(int(found[1] + found[2]), int(found[3])) if found else plain


def respellings(answer: str, latex: bool) -> Iterator[str]:
    yield from (f"${answer}$", f"\\boxed{{{answer}}}")
    if isinstance(number := value(answer), Fraction) and number.denominator == 1:
        yield from (f"{number}.0", f"{int(number):,}", f"{int(number):,}".replace(",", "{,}"))
    if isinstance(number, Fraction) and latex:
        yield from (f"\\frac{{{3 * number.numerator}}}{{{3 * number.denominator}}}", str(number))
    elif latex:
        yield answer.replace("\\frac", "\\dfrac").replace("\\left", "").replace("\\right", "")
        yield re.sub(r"\s*([-+=])\s*", r" \1 ", answer)
        if terms := re.fullmatch(r"([\w\\{}^ ]+)\+([\w\\{}^ ]+)", answer):
            yield f"{terms[2]}+{terms[1]}"


def rates(golds: Sequence[str], grade: Grader, latex: bool = True) -> dict[str, object]:
    """For each kind of answer: how many were graded as they should be, and of how many."""
    answers, wrap = [gold_of({"answer": gold}) for gold in golds], qwen if latex else tagged
    cases = []
    for place, (gold, answer) in enumerate(zip(golds, answers, strict=True)):
        other = next(each for each in answers[place + 1 :] + answers if value(each) != value(answer))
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
