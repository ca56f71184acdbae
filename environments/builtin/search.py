"""Question answering with a search tool, over several turns."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

from russet.environments.answers import golds, last_span
from russet.environments.config import EnvSection
from russet.environments.protocol import (
    BadPrompt,
    Chat,
    Environment,
    Episode,
    Grade,
    Observation,
    Prompt,
    TaskInfo,
    Tool,
    as_chat,
)
from russet.environments.retrieval.index import Retriever
from russet.environments.tools import LFM2, QWEN, Call, last_call

SEARCH = Tool(name="search", description="Find passages that match some keywords.", argument="query")
INSTRUCTION = "Search for the facts that you need. Then give a short answer alone between <answer> and </answer>."
_TAGS = {SEARCH.name: SEARCH.name}
_TOLD = (
    ("<information>", "</information>"),
    ("<tool_response>", "</tool_response>"),
    ("<|tool_response_start|>", "<|tool_response_end|>"),
)


class Search(Environment):
    def __init__(self, config: EnvSection, retriever: Retriever | None) -> None:
        """With no retriever it can only grade."""
        self._config, self.retriever = config, retriever
        self.info = TaskInfo(tools=[SEARCH], max_turns=config.max_turns, index=retriever.digest if retriever else None)

    def check(self, prompt: Prompt) -> None:
        if any(re.fullmatch(r"""\[\s*["'].*["']\s*\]""", gold, re.DOTALL) for gold in golds(prompt)):
            raise BadPrompt("the answer is a list written as text. Name its column golden_answers")

    def chat(self, prompt: Prompt) -> Chat:
        return as_chat(prompt, INSTRUCTION)

    def step(self, prompt: Prompt, episodes: Sequence[Episode]) -> list[Grade | Observation]:
        return [self._respond(episode) or self._score(prompt, episode.turns) for episode in episodes]

    def _respond(self, episode: Episode) -> Observation | None:
        turn = episode.turns[-1]
        called_at = max(turn.rfind(mark) for mark in (QWEN[0], LFM2[0], f"</{SEARCH.name}>"))
        if episode.last or not (call := last_call(turn, _TAGS)) or last_span(turn[called_at:]) is not None:
            return None
        if not (query := _query(call)):
            return Observation(f"That is not a call to {SEARCH.name} with a {SEARCH.argument}.", "tool")
        assert self.retriever
        found = self.retriever.search(query, self._config.passages)
        lines = [f"[{rank}] {each.title}{': ' * bool(each.title)}{each.text}" for rank, each in enumerate(found, 1)]
        return Observation("\n".join(lines) or "Nothing was found.", "tool")

    def _score(self, prompt: Prompt, turns: list[str]) -> Grade:
        turns = [_own_words(turn) for turn in turns]
        spans = [span for turn in turns if (span := last_span(turn)) is not None]
        guess, wanted = normalised(spans[-1] if spans else turns[-1]), [normalised(gold) for gold in golds(prompt)]
        if spans and guess in wanted:
            return Grade(1.0, "right")
        searched = any(_query(call) for turn in turns if (call := last_call(turn, _TAGS)))
        nearness = (searched + bool(spans) + max(_overlap(guess, gold) for gold in wanted)) / 3
        return Grade(self._config.shaping * nearness, "no_answer" if not spans else "wrong" if guess else "blank")


def _query(call: Call) -> str:
    return call.text(SEARCH.argument) if call.name == SEARCH.name else ""


def _own_words(text: str) -> str:
    """Without any tool output, which a whole transcript has and which may quote an answer tag."""
    for opener, closer in _TOLD:
        first, *rest = text.split(opener)
        text = first + "".join(part.rpartition(closer)[2] for part in rest)
    return text


def normalised(text: str) -> str:
    """As in SQuAD: no case, punctuation or articles. A decimal point stays, so 3.5 is not 35, but 3.0 is 3."""
    text = unicodedata.normalize("NFKC", text).casefold()
    kept = "".join(c for c in text if c == "." or not (c in string.punctuation or unicodedata.category(c)[0] == "P"))
    words = re.sub(r"(?<!\d)\.|\.(?!\d)|\.0+\b", "", kept).split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words or text.split())


def _overlap(guess: str, gold: str) -> float:
    """The F1 score of their words."""
    first, second = Counter(guess.split()), Counter(gold.split())
    return 2 * (first & second).total() / max(1, first.total() + second.total())
