"""An environment's methods as JSON requests and answers, for one that runs in another process or on a server."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import xxhash
from pydantic import BaseModel, Field

from russet.environments.protocol import (
    BadPrompt,
    BadReward,
    Chat,
    Environment,
    Episode,
    Grade,
    Observation,
    Prompt,
    TaskInfo,
    Unavailable,
    checked_step,
)
from russet.errors import UserError, brief

log = logging.getLogger(__name__)

Json = dict[str, Any]


class Failed(UserError):
    """The environment's own code raised an error, hung or died."""


FAULTS: dict[str, type[Exception]] = {
    "bad_prompt": BadPrompt,
    "bad_reward": BadReward,
    "unavailable": Unavailable,
    "failed": Failed,
}


class Request(BaseModel):
    task: str = ""
    """The digest of the task that the caller expects, so that one which has changed is noticed."""
    row: Prompt
    episodes: list[Episode] = Field(default_factory=list, max_length=1024)


def task_digest(info: TaskInfo) -> str:
    return xxhash.xxh3_64_hexdigest(info.model_dump_json().encode())


def answer(environment: Environment, route: str, request: Request) -> Json:
    """`route` is `start` or `step`."""
    try:
        if request.task not in ("", task_digest(environment.info)):
            raise Unavailable("The environment's code or settings have changed. Put them back, or resume the run.")
        if route == "start":
            environment.check(request.row)
            return {"messages": environment.chat(request.row)}
        return {"results": [asdict(each) for each in checked_step(environment, request.row, request.episodes)]}
    except Exception as error:
        if fault := next((name for name, kind in FAULTS.items() if isinstance(error, kind)), None):
            return {"fault": fault, "error": str(error)}
        log.exception("The environment failed")
        return {"fault": "failed", "error": f"{type(error).__name__}: {brief(error)}"}


class Proxy(Environment):
    """The calling side."""

    _started: Prompt | None = None

    def send(self, route: str, request: Json) -> Json:
        raise NotImplementedError

    def chat(self, prompt: Prompt) -> Chat:
        try:
            messages = self._call("start", prompt, [])["messages"]
        except Failed:
            # A row that once started tells an outage, which would use up the whole backlog, from a bad row.
            for row in filter(None, (self._started, prompt)):
                try:
                    messages = self._call("start", row, [])["messages"]
                except Failed as error:
                    if row is not prompt:
                        raise Unavailable(f"The environment can start no prompt: {error}.") from error
                    raise BadPrompt(f"the environment could not start it: {error}") from error
        self._started = prompt
        return list(messages)

    def step(self, prompt: Prompt, episodes: Sequence[Episode]) -> list[Grade | Observation]:
        results = self._call("step", prompt, episodes)["results"]
        return [Observation(**each) if "text" in each else Grade(**each) for each in results]

    def _call(self, route: str, prompt: Prompt, episodes: Sequence[Episode]) -> Json:
        answered = self.send(route, {"task": task_digest(self.info), "row": prompt, "episodes": list(episodes)})
        if "error" in answered:
            raise FAULTS.get(answered.get("fault", ""), Failed)(answered["error"])
        return answered
