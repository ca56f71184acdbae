"""A user's reward functions or class, as an environment."""

import asyncio
import inspect
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from russet.environments.protocol import BadPrompt, BadReward, Chat, Environment, Episode, Prompt, TaskInfo, finite
from russet.errors import UserError

_OTHER_NAMES = {"answer": ("solution", "ground_truth", "golden_answers"), "prompt": ("question", "problem")}
_loop = asyncio.Runner()
"""One for all calls, since a user's client may be tied to the loop that first used it."""


def adapt(found: Any, max_turns: int) -> Environment:
    found = found() if inspect.isclass(found) else found
    if callable(getattr(found, "start", None)) and callable(getattr(found, "step", None)):
        return TwoMethods(found, max_turns)
    functions = list(found) if isinstance(found, list | tuple) else [found]
    if not functions or not all(map(callable, functions)):
        raise UserError("it is not a reward function, a list of them, or a class with `start` and `step`")
    return RewardFunctions(functions)


class TwoMethods(Environment):
    def __init__(self, instance: Any, max_turns: int) -> None:
        self._instance, self.info = instance, TaskInfo(verbatim=True, max_turns=max_turns)

    def chat(self, prompt: Prompt) -> Chat:
        opening = _settled(self._instance.start(prompt))
        messages = [{"role": "user", "content": opening}] if isinstance(opening, str) else opening
        try:
            return [{"role": each["role"] + "", "content": each["content"] + ""} for each in messages]
        except (TypeError, KeyError):
            raise BadPrompt(f"`start` returned {reprlib.repr(opening)}, not text or a list of messages") from None

    def step(self, prompt: Prompt, episodes: Sequence[Episode]) -> list[object]:
        return [_settled(self._instance.step(prompt, episode.turns)) for episode in episodes]


class RewardFunctions(Environment):
    """Their rewards are added up. As in TRL, one may return None for a sample that another grades."""

    info = TaskInfo(verbatim=True)

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self._functions = [(function, inspect.signature(function).parameters) for function in functions]
        for function, parameters in self._functions:
            open_ended = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
            if not (open_ended or {"completion", "completions"} & parameters.keys()):
                name = getattr(function, "__name__", "the function")
                raise UserError(f"{name} has no parameter named `completion` or `completions`")

    def step(self, prompt: Prompt, episodes: Sequence[Episode]) -> Sequence[object]:
        columns = {other: prompt.get(name) for name, others in _OTHER_NAMES.items() for other in others} | prompt
        rewards = [
            (_one_by_one if "completion" in parameters else _as_trl)(function, parameters, columns, episodes)
            for function, parameters in self._functions
        ]
        if len(rewards) == 1:
            return rewards[0]
        given = ([reward for reward in each if reward is not None] for each in zip(*rewards, strict=True))
        return [sum(finite(getattr(reward, "reward", reward)) for reward in each) if each else None for each in given]


def _one_by_one(function: Any, parameters: Any, columns: Prompt, episodes: Sequence[Episode]) -> list[object]:
    return [_call(function, parameters, columns | {"completion": episode.turns[-1]}) for episode in episodes]


def _as_trl(function: Any, parameters: Any, columns: Prompt, episodes: Sequence[Episode]) -> list[object]:
    texts, plain = [episode.turns[-1] for episode in episodes], isinstance(columns["prompt"], str)
    arguments: dict[str, Any] = {name: [value] * len(texts) for name, value in columns.items() if name != "completion"}
    arguments |= {
        "prompts": arguments.pop("prompt"),
        "completions": texts if plain else [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": [episode.tokens for episode in episodes],
        "trainer_state": None,
        **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
    }
    rewards = _call(function, parameters, arguments)
    if isinstance(rewards, dict | str) or not hasattr(rewards, "__len__") or len(rewards) != len(texts):
        raise BadReward(f"the grader returned {reprlib.repr(rewards)}, which is not a list of {len(texts)} rewards")
    return list(rewards)


def _call(function: Any, parameters: Any, arguments: dict[str, Any]) -> Any:
    if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    return _settled(function(**arguments))


def _settled(result: Any) -> Any:
    return _loop.run(result) if inspect.iscoroutine(result) else result
