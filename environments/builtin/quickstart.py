"""The `quickstart` task: pick the animal from a list, which a 135M model learns in minutes on a CPU."""

import random
import re
from collections.abc import Iterator

from russet.environments.answers import only_gold_answer
from russet.environments.protocol import BadPrompt, Environment, Grade, Prompt, as_chat

ANIMALS = (
    *("bear", "bird", "cat", "cow", "deer", "dog", "duck", "fish", "fox", "frog"),
    *("goat", "horse", "lion", "monkey", "mouse", "pig", "rabbit", "sheep", "tiger", "wolf"),
)
OBJECTS = (
    *("bag", "bed", "book", "bottle", "box", "bridge", "car", "chair", "clock", "cloud", "cup", "door"),
    *("house", "key", "lamp", "pen", "phone", "river", "road", "shoe", "spoon", "stone", "table", "window"),
)
TRAINING_PROMPTS = 2000
HELD_OUT_PROMPTS = 200

_LIST = re.compile(r"animal: ([^?]*)\?")
_WORD = re.compile(r"[^\W\d_]+")


class Quickstart(Environment):
    """Makes and grades questions that list one animal among four objects."""

    def check(self, prompt: Prompt) -> None:
        """Raise BadPrompt unless the row's answer is one word."""
        answer = only_gold_answer(prompt)
        if not _WORD.fullmatch(answer):
            raise BadPrompt(f"the answer {answer[:40]!r} is not one word. Give the animal alone")

    def grade(self, prompt: Prompt, completion: str) -> Grade:
        """Give 1 if the answer is the completion's first word that is either in the question's list or an animal."""
        answer = only_gold_answer(prompt).lower()
        listed = _LIST.search(as_chat(prompt)[-1]["content"]) if prompt.get("prompt") else None
        choices = {answer, *ANIMALS, *(_WORD.findall(listed[1].lower()) if listed else OBJECTS)}
        picked = next((word for word in _WORD.findall(completion.lower()) if word in choices), None)
        if picked is None:
            return Grade(0.0, "no_answer")
        return Grade(1.0, "right") if picked == answer else Grade(0.0, "wrong")

    def generate(self, held_out: bool, seed: int) -> Iterator[Prompt]:
        """Yield the training prompts for a seed, or with `held_out` the evaluation prompts.

        The held-out prompts are the same for every seed, and no training prompt has the same five words as one.
        """
        seen: set[frozenset[str]] = set()
        held_out_prompts = _draw_prompts(random.Random("held out"), HELD_OUT_PROMPTS, seen)
        yield from held_out_prompts if held_out else _draw_prompts(random.Random(seed), TRAINING_PROMPTS, seen)


def _draw_prompts(rng: random.Random, count: int, seen: set[frozenset[str]]) -> list[Prompt]:
    """Return `count` random prompts whose sets of words are not in `seen`, and add those sets to it."""
    prompts: list[Prompt] = []
    while len(prompts) < count:
        animal = rng.choice(ANIMALS)
        words = [animal, *rng.sample(OBJECTS, 4)]
        rng.shuffle(words)
        if frozenset(words) not in seen:
            seen.add(frozenset(words))
            question = f"Which of these is an animal: {', '.join(words)}? Answer with one word."
            prompts.append({"prompt": question, "answer": animal})
    return prompts
