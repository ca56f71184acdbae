import math

import orjson
import pytest

from russet.environments.builtin.gsm8k import Gsm8k
from russet.environments.builtin.quickstart import ANIMALS, OBJECTS, Quickstart
from russet.environments.protocol import BadPrompt, BadReward, Environment, Grade, checked_grade
from tests.support.data import public


def reward(gold, completion, shaping=0.0):
    return Gsm8k(shaping).grade({"prompt": "?", "answer": gold}, completion).reward


@pytest.mark.parametrize("answer", ["9500", "9,500", "$9{,}500", "9500.0", " \\$9,500.00 ", "\\boxed{9500}", "9500."])
def test_other_spellings_of_the_gold_are_right(answer):
    assert reward("9500", f"<answer>{answer}</answer>") == 1


@pytest.mark.parametrize(
    "answer", ["500", ",", "", "-9500", "95,00", "9500 or 1", "9500.01", "7^{7^{7^{7^{7}}}}", "nan"]
)
def test_anything_else_is_wrong(answer):
    assert reward("9500", f"<answer>{answer}</answer>") == 0


@pytest.mark.parametrize(
    ("completion", "outcome"),
    [
        ("<answer>1</answer> no, <answer>3</answer>", "right"),
        ("<answer>3</answer> no, <answer>1</answer>", "wrong"),
        ("<answer>3</answer> or <answer>1", "right"),
        ("use <answer> tags: <answer>3</answer></answer>", "right"),
        ("3", "no_answer"),
        ("<answer>3", "no_answer"),
    ],
)
def test_the_last_whole_span_counts(completion, outcome):
    assert Gsm8k().grade({"prompt": "?", "answer": "3"}, completion).outcome == outcome


def test_shaping_ranks_wrong_replies_by_nearness_and_below_a_right_one():
    rewards = [
        reward("100", text, 0.5) for text in ("<answer>100</answer>", "it is 100", "it is 90", "5000", "no idea")
    ]
    assert rewards == sorted(set(rewards), reverse=True)
    assert (rewards[0], rewards[1], rewards[-1]) == (1, 0.5, 0)


def test_a_gold_that_is_not_a_number_is_refused():
    with pytest.raises(BadPrompt, match="not a number"):
        Gsm8k().check({"prompt": "?", "answer": "Some working.\n#### "})


def test_every_gsm8k_gold_grades_itself_and_not_its_successor():
    for split in ("train", "test"):
        lines = public(f"gsm8k/{split}.jsonl").read_bytes().splitlines()
        assert len(lines) > 1000
        for row in map(orjson.loads, lines):
            gold = int(row["answer"].split("####")[1].replace(",", ""))
            assert [reward(row["answer"], f"<answer>{n}</answer>") for n in (gold, gold + 1)] == [1, 0]


@pytest.mark.parametrize("value", [None, math.nan, math.inf, {"score": 1}, "1", Grade(math.nan, "right")])
def test_a_grader_that_gives_no_number_is_never_read_as_zero(value):
    class Careless(Environment):
        def grade(self, prompt, completion):
            return value

    with pytest.raises(BadReward) as raised:
        checked_grade(Careless(), {}, "")
    assert repr(getattr(value, "reward", value)) in str(raised.value)


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("Goat.", "right"),
        ("The animal is a goat, not a road", "right"),
        ("road, goat", "wrong"),
        ("A cat or a goat", "wrong"),
        ("On the bed: goat", "right"),
        ("scapegoat", "no_answer"),
    ],
)
def test_the_first_listed_word_or_known_animal_must_be_the_answer(reply, outcome):
    prompt = {"prompt": "Which of these is an animal: road, goat, river, phone, table? Answer with one word."}
    assert Quickstart().grade(prompt | {"answer": "goat"}, reply) == Grade(float(outcome == "right"), outcome)


def test_held_out_prompts_are_new_combinations_of_the_same_words():
    def combinations(held_out, seed):
        rows = list(Quickstart().generate(held_out, seed))
        return {frozenset(row["prompt"].split(": ")[1].split("?")[0].split(", ")) for row in rows}

    held_out, training = combinations(True, 0), combinations(False, 3)
    assert (len(set(ANIMALS)), len(set(OBJECTS)), len(held_out), len(training)) == (20, 24, 200, 2000)
    assert held_out == combinations(True, 3)
    assert not held_out & training
    assert all(len(words & set(ANIMALS)) == 1 and len(words & set(OBJECTS)) == 4 for words in held_out | training)
