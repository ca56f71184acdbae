"""A model behind an OpenAI-compatible endpoint, playing an environment. It deals in text, having no token ids."""

import time
from dataclasses import dataclass
from typing import Any

import orjson

from russet.environments.chat import as_message, with_tags
from russet.environments.protocol import Environment, Episode, Grade, Observation, Prompt, checked_step
from russet.environments.tools import QWEN
from russet.errors import UserError
from russet.evaluation.scores import Attempt
from russet.http.client import JsonClient

TIMEOUT = 1800.0
TRIES = 5


@dataclass
class _Sample:
    messages: list[dict[str, Any]]
    seed: int
    room: int
    turns: list[str]
    told: list[dict[str, str]]
    cut: bool = False


class Endpoint:
    def __init__(self, address: str, key: str | None, environment: Environment, tags: bool) -> None:
        """`address` is the API's base URL, then # and the model's name unless it serves only one."""
        url, _, self._model = address.partition("#")
        self._api, self._environment = JsonClient(url, key, TIMEOUT), environment
        self._native = bool(environment.info.tools) and not tags
        if not self._model:
            names = [str(each.get("id")) for each in self._ask("models").get("data", ())]
            if len(names) != 1:
                raise UserError(f"Say which model: {url}#NAME. It serves {', '.join(names[:20]) or 'none'}.")
            self._model = names[0]

    def play(self, prompt: Prompt, samples: int, temperature: float, max_new_tokens: int, seed: int) -> list[Attempt]:
        environment = self._environment
        chat = environment.chat(prompt) if self._native else with_tags(environment.chat(prompt), environment.info.tools)
        group = [_Sample(list(chat), seed + number, max_new_tokens, [], []) for number in range(samples)]
        grades: dict[int, Grade] = {}
        while going := [number for number in range(samples) if number not in grades]:
            episodes = [self._take_turn(group[number], temperature) for number in going]
            for number, said in zip(going, checked_step(environment, prompt, episodes), strict=True):
                if isinstance(said, Grade):
                    grades[number] = said
                else:
                    self._tell(group[number], said)
        return [Attempt(grades[number], each.cut, each.told) for number, each in enumerate(group)]

    def _take_turn(self, sample: _Sample, temperature: float) -> Episode:
        info = self._environment.info
        request = {"model": self._model, "messages": sample.messages, "max_tokens": sample.room}
        request |= {"temperature": temperature, "seed": sample.seed}
        if self._native:
            request["tools"] = [tool.definition() for tool in info.tools]
        answered = self._ask("chat/completions", request)
        try:
            choice, used = answered["choices"][0], (answered.get("usage") or {}).get("completion_tokens") or 0
            text, calls = choice["message"].get("content") or "", (choice["message"].get("tool_calls") or [])[-1:]
            if info.max_turns > 1 and not self._native:
                # A `stop` would do this, but leaves the tag out of the text.
                for tool in info.tools:
                    text = "".join(text.partition(f"</{tool.name}>")[:2])
            turn = text + "".join(f"{QWEN[0]}{orjson.dumps(call['function']).decode()}{QWEN[1]}" for call in calls)
            sample.room, sample.cut = sample.room - used, choice.get("finish_reason") == "length"
        except (LookupError, TypeError, AttributeError):
            raise UserError(f"{self._api} did not answer with a chat completion. Check the URL.") from None
        sample.messages.append({"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {}))
        sample.turns.append(turn)
        sample.told.append({"role": "assistant", "content": turn})
        return Episode(sample.turns, sample.cut or sample.room < 1 or len(sample.turns) >= info.max_turns)

    def _tell(self, sample: _Sample, said: Observation) -> None:
        calls = sample.messages[-1].get("tool_calls") if said.role == "tool" else None
        sample.messages.append(as_message(said, bool(calls)) | ({"tool_call_id": calls[0].get("id")} if calls else {}))
        sample.told.append({"role": "environment", "content": said.text})

    def _ask(self, route: str, request: dict[str, Any] | None = None) -> dict[str, Any]:
        for attempt in range(TRIES):
            status, answered = self._api.ask(route, request)
            if status not in (429, 500, 502, 503, 504) or attempt == TRIES - 1:
                break
            time.sleep(0.5 * 3**attempt)
        if status in (401, 403):
            raise UserError(f"{self._api} refuses the key. Set OPENAI_API_KEY.")
        if status != 200:
            error = answered.get("error", answered)
            cause = str(error.get("message", "") if isinstance(error, dict) else error)[:300].rstrip(".")
            raise UserError(
                f"{self._api} answered {status}: {cause or 'no reason given'}. Check that the URL ends in /v1, and "
                "the model's name. For a server that takes no tools, pass --set env.tool_format=tags."
            )
        return answered
