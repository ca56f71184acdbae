"""An environment in terms of token ids. Workers play by it and the trainer checks by it, so the two cannot differ."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from russet.environments.chat import Tokenizer, as_message, with_tags
from russet.environments.protocol import BadPrompt, Environment, Episode, Grade, Observation, Prompt, checked_step

TAG_TOKENS = 24
"""More than any closing tag takes."""


@dataclass(frozen=True)
class Transcript:
    """All that follows the prompt, up to the end of one of the model's turns."""

    tokens: Sequence[int]
    mask: Sequence[bool]
    """True for the model's own."""


@dataclass(frozen=True)
class Result:
    grade: Grade
    stop: Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLimits:
    vocabulary: int
    context: int
    stop_ids: Collection[int]
    max_prompt_tokens: int | None = None


class ForgedTranscript(ValueError):
    """A transcript whose masked tokens are not what the environment gives."""


class TokenEnv:
    def __init__(self, environment: Environment, tokenizer: Tokenizer, bounds: TokenLimits, tags: bool = False) -> None:
        """`tags` offers tools as plain tags even to a model that has a format of its own."""
        self._environment, self._tokenizer, self.bounds = environment, tokenizer, bounds
        info = environment.info
        self.multi_turn = info.max_turns > 1
        self._native = bool(info.tools) and not tags and tokenizer.knows_tools
        # A model with a format of its own ends its turn after a call. Any other would go on to invent the reply.
        self._closers = [f"</{tool.name}>" for tool in info.tools] if self.multi_turn and not self._native else []

    def prompt_tokens(self, prompt: Prompt) -> list[int]:
        chat, tools, bounds = self._environment.chat(prompt), self._environment.info.tools, self.bounds
        if not chat:
            raise BadPrompt("the environment gave it no messages")
        tokens = self._tokenizer.encode(chat, tools) if self._native else self._tokenizer.encode(with_tags(chat, tools))
        if not 0 < len(tokens) < bounds.context:
            raise BadPrompt(f"the prompt has {len(tokens)} tokens, and the model's context holds {bounds.context}")
        if bounds.max_prompt_tokens and len(tokens) > bounds.max_prompt_tokens:
            raise BadPrompt(f"the prompt has {len(tokens)} tokens, and rollout.max_prompt_tokens allows fewer")
        if max(tokens) >= bounds.vocabulary:
            raise BadPrompt(f"the prompt has token {max(tokens)}, for which the model has no embedding")
        return tokens

    def ends_turn(self, tokens: Sequence[int], start: int) -> bool:
        """Whether the last token ends the turn that began at `start`."""
        if tokens[-1] in self.bounds.stop_ids:
            return True
        tail = self._tokenizer.decode(tokens[max(start, len(tokens) - TAG_TOKENS) :]) if self._closers else ""
        return any(closer in tail for closer in self._closers)

    def step(self, prompt: Prompt, transcripts: Sequence[Transcript], limit: int) -> list[Result | list[int]]:
        """For each, how it ends, or else the tokens that come before the model's next turn."""
        episodes = [self._episode(each, limit) for each in transcripts]
        rulings: list[Result | list[int]] = []
        for each, episode, said in zip(
            transcripts, episodes, checked_step(self._environment, prompt, episodes), strict=True
        ):
            stopped = self.ends_turn(each.tokens, _turns(each.mask)[-1].start)
            if isinstance(said, Observation):
                stop = each.tokens[-1] if each.tokens[-1] in self.bounds.stop_ids else None
                bridge = self._tokenizer.bridge(as_message(said, self._native), stop)
                if not bridge or max(bridge) >= self.bounds.vocabulary:
                    raise BadPrompt("the environment's reply is empty, or has a token that the model lacks")
                if len(each.tokens) + len(bridge) < limit:
                    rulings.append(bridge)
                    continue
                # A reply that does not fit is never cut: the sample ends, and is graded as it stands.
                (said,) = checked_step(self._environment, prompt, [Episode(episode.turns, True, episode.tokens)])
                stopped = False
            assert isinstance(said, Grade)
            rulings.append(Result(said, "stop" if stopped else "length"))
        return rulings

    def replay(self, prompt: Prompt, transcripts: Sequence[Transcript], limit: int) -> list[Grade]:
        """Grade finished samples again, turn by turn. Raises Forged."""
        for each in transcripts:
            if not (each.mask[0] and each.mask[-1]):
                raise ForgedTranscript("it masks the model's own tokens")
            for turn, following in itertools.pairwise(_turns(each.mask)):
                (ruling,) = self.step(prompt, [Transcript(each.tokens[: turn.stop], each.mask[: turn.stop])], limit)
                if ruling != list(each.tokens[turn.stop : following.start]):
                    raise ForgedTranscript("its masked tokens are not the environment's reply")
        batches = [[each] for each in transcripts] if self.multi_turn else [transcripts]
        rulings = [ruling for batch in batches for ruling in self.step(prompt, batch, limit)]
        if len(grades := [ruling.grade for ruling in rulings if isinstance(ruling, Result)]) < len(rulings):
            raise ForgedTranscript("it ends where the environment replies")
        return grades

    def pieces(self, transcript: Transcript) -> list[dict[str, str]]:
        """The text of each turn, and of what came between."""
        runs = itertools.groupby(zip(transcript.tokens, transcript.mask, strict=True), lambda pair: pair[1])
        return [
            {"role": "assistant" if own else "environment", "content": self._text([token for token, _ in run])}
            for own, run in runs
        ]

    def _episode(self, transcript: Transcript, limit: int) -> Episode:
        turns = [list(transcript.tokens[turn]) for turn in _turns(transcript.mask)]
        last = len(turns) >= self._environment.info.max_turns or len(transcript.tokens) >= limit
        return Episode([self._text(turn) for turn in turns], last, turns[-1])

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens[:-1] if tokens[-1] in self.bounds.stop_ids else tokens)


def _turns(mask: Sequence[bool]) -> list[slice]:
    turns, start = [], 0
    for own, run in itertools.groupby(mask):
        stop = start + len(list(run))
        turns += [slice(start, stop)] if own else []
        start = stop
    return turns
