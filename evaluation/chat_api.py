"""Requesting chat completions from one model behind an OpenAI-compatible API, whichever server that is."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from russet.errors import UserError
from russet.http.client import RETRY_WHILE_BUSY, JsonClient

log = logging.getLogger(__name__)

TIMEOUT = 1800.0
MLX_DEFAULT = "default_model"
"""The name under which mlx_lm's server offers the model, and the adapter, that it was started with."""
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)
"""Found in the refusals of OpenAI, llama.cpp, vLLM and SGLang."""
_BAD_REQUEST = (400, 413, 422)
_SHARED_CACHE_FULL = 500
"""llama.cpp's slots share one KV cache. When it fills, every request in flight fails with this status."""
Json = dict[str, Any]


class ContextFull(Exception):
    """The conversation does not fit in the model's context. The message is the server's."""


class ChatApi:
    """One model of an OpenAI-compatible API. It learns what the server calls the token limit. Threads may share it."""

    def __init__(self, address: str, key: str | None) -> None:
        """`address` is the base URL, then # and the model's name. With no name, the server is asked for it."""
        url, _, name = address.partition("#")
        self._api = JsonClient(url, key, TIMEOUT, RETRY_WHILE_BUSY)
        self._limit_key = "max_tokens"  # Some servers ignore its newer name, and would then write without limit.
        self._answers = 0
        self._answered_as: set[str] = set()
        self._turns = threading.Condition()
        self._in_flight = 0
        self._one_at_a_time = False
        self.model = name or self._only_model()

    def __str__(self) -> str:
        return str(self._api)

    def complete(self, request: Json, max_tokens: int) -> Json:
        """Return the response to a request for up to `max_tokens`. Raises ContextFull, or UserError with the cure."""
        request = request | {"model": self.model}
        limit_key = self._limit_key
        status, response = self._post(request | {limit_key: max_tokens})
        if status in _BAD_REQUEST and limit_key == "max_tokens" and _wants_newer_limit(response):
            self._limit_key = "max_completion_tokens"
            return self.complete(request, max_tokens)
        if _overflows(status, response) and re.search(r"requested|max_(completion_)?tokens", _cause(response)):
            # This server counts the limit in. The room that is left is then less than the limit, and does its work.
            status, response = self._post(request)
        if _overflows(status, response):
            raise ContextFull(_cause(response))
        self._check(status, response)
        self._note_model(str(response.get("model") or self.model))
        return response

    def _post(self, request: Json) -> tuple[int, Json]:
        """Send a request, and keep to it through a rate limit for as long as other threads' requests get through."""
        while True:
            answers = self._answers
            with self._turn() as alone:
                status, response = self._api.call("chat/completions", request)
            if status == 200:
                self._answers += 1
            if status == _SHARED_CACHE_FULL and _overflows(status, response) and not alone:
                self._send_one_at_a_time()
            elif status != 429 or self._answers == answers:
                return status, response

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """Wait until a request may be sent, and yield whether it is sure to be the only one in flight."""
        with self._turns:
            self._turns.wait_for(lambda: not (self._one_at_a_time and self._in_flight))
            self._in_flight += 1
            alone = self._one_at_a_time
        try:
            yield alone
        finally:
            with self._turns:
                self._in_flight -= 1
                self._turns.notify_all()

    def _send_one_at_a_time(self) -> None:
        """Keep requests apart from now on, since together they have overflowed the server's context."""
        with self._turns:
            if not self._one_at_a_time:
                log.warning("%s is out of context, so requests now go one at a time. Raise llama-server's -c.", self)
            self._one_at_a_time = True

    def _only_model(self) -> str:
        """Return the name of the model that the server serves. Raises UserError if that is in any doubt."""
        status, response = self._api.call("models")
        self._check(status, response)
        listed = response.get("data")
        models = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        names = [str(model.get("id")) for model in models]
        # mlx_lm's server lists the Hub's cache, not what it has loaded. Alone among servers, it names no owner.
        is_mlx = all("created" in model and "owned_by" not in model and "/" in str(model.get("id")) for model in models)
        if len(names) != 1 or (is_mlx and not names[0].startswith("/")):
            hint = f" If it is mlx_lm's server, #{MLX_DEFAULT} is the one that it was started with." if is_mlx else ""
            raise UserError(f"Say which model: {self}#NAME. It lists {', '.join(names[:20]) or 'none'}.{hint}")
        if is_mlx:
            log.warning("If mlx_lm's server was given an adapter, only %s#%s applies it.", self, MLX_DEFAULT)
        return names[0]

    def _note_model(self, name: str) -> None:
        """Warn, once, if the server answers as another model. llama.cpp's takes any name for the one that it has."""
        if not name.startswith(self.model) and name not in self._answered_as:
            self._answered_as.add(name)
            log.warning("%s was asked for %s, and answers as %s.", self, self.model, name[:200])

    def _check(self, status: int, response: Json) -> None:
        """Raise UserError, with the likely cure, for any status but 200."""
        if status == 200:
            return
        if status in (401, 403):
            raise UserError(f"{self} refuses the key. Set OPENAI_API_KEY.")
        cause = _cause(response)
        if status == 429:
            cure = "Check the account's quota and rate limit, and try again later"
        elif status in _BAD_REQUEST and "temperature" in cause:
            cure = "Pass a --temperature that it takes. OpenAI's reasoning models take only 1"
        else:
            cure = (
                "Check that the URL ends in /v1, and the model's name. "
                "For a server that takes no tools, pass --set env.tool_format=tags"
            )
        raise UserError(f"{self} answered {status}: {cause or 'no reason given'}. {cure}.")


def _cause(response: Json) -> str:
    """Return the message of an error response."""
    error = response.get("error", response)
    return str(error.get("message", "") if isinstance(error, dict) else error)[:300].rstrip(".")


def _wants_newer_limit(response: Json) -> bool:
    """Return whether an error says to use `max_completion_tokens`. vLLM's for a limit that is too high names it too."""
    return "max_completion_tokens" in _cause(response) and not _OVERFLOW.search(_cause(response))


def _overflows(status: int, response: Json) -> bool:
    """Return whether a response refuses a request for being longer than the model's context."""
    error = response.get("error")
    kinds = (error.get("type"), error.get("code")) if isinstance(error, dict) else ()
    return status in (*_BAD_REQUEST, _SHARED_CACHE_FULL) and bool(_OVERFLOW.search(f"{_cause(response)} {kinds}"))
