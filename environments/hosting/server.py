"""An environment behind HTTP."""

import hmac
import ipaddress
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import Any

import orjson
from pydantic import BaseModel, Field, ValidationError

from russet.environments.builtin.search import Search
from russet.environments.hosting.calls import Json, Request, answer
from russet.environments.hosting.client import KEY_VARIABLE
from russet.environments.protocol import Environment
from russet.errors import UserError, brief
from russet.files.journal import Journal
from russet.http.addresses import join_address, split_address

log = logging.getLogger(__name__)

ADDRESS = "127.0.0.1:7478"
LARGEST_REQUEST = 32 << 20
_STATUSES = {"bad_prompt": 422, "bad_reward": 500, "failed": 500, "unavailable": 503}


class _Query(BaseModel):
    query: str
    count: int = Field(3, ge=1, le=100)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, environment: Environment, key: str | None, traces: Journal | None) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.environment, self.key, self._traces, self._tracing = environment, key, traces, threading.Lock()
        super().__init__((host, port), _Handler)

    def post(self, route: str, body: bytes) -> tuple[int, Json]:
        retriever = self.environment.retriever if isinstance(self.environment, Search) else None
        request: Request | _Query
        if route in ("start", "step"):
            request = Request.model_validate_json(body)
            answered = answer(self.environment, route, request)
        elif route == "search" and retriever:
            request = _Query.model_validate_json(body)
            found = retriever.search(request.query, request.count)
            answered = {"index": retriever.digest, "passages": [passage.model_dump() for passage in found]}
        else:
            return 404, {"error": "There is no such route."}
        if self._traces:
            asked = request.model_dump(exclude={"task": True, "episodes": {"__all__": {"tokens"}}})
            try:
                with self._tracing:
                    self._traces.append({"time": time.time(), "route": route, "request": asked, "answer": answered})
            except (OSError, TypeError) as error:
                log.warning("A trace could not be written: %s.", brief(error))
        return _STATUSES.get(answered.get("fault", ""), 200), answered

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("A request failed", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def do_GET(self) -> None:
        if self.path == "/health":
            self._reply(200, {"status": "ok"})
        elif self._admitted():
            found = self.path == "/task_info"
            info = {"format": 1, "task": self.server.environment.info.model_dump()}
            self._reply(200 if found else 404, info if found else {"error": "There is no such route."})

    def do_POST(self) -> None:
        if not self._admitted():
            return None
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 12 and int(length) <= LARGEST_REQUEST):
            return self._reply(413, {"error": f"Send a Content-Length of at most {LARGEST_REQUEST >> 20} MB."})
        try:
            return self._reply(*self.server.post(self.path[1:], self.rfile.read(int(length))))
        except ValidationError as error:
            return self._reply(400, {"error": f"The request cannot be read: {brief(error)}."})

    def log_message(self, format: str, *arguments: Any) -> None:
        """Traces are the log."""

    def _admitted(self) -> bool:
        key, given = self.server.key, self.headers.get("Authorization", "")
        if key and not hmac.compare_digest(given.encode(), f"Bearer {key}".encode()):
            self._reply(401, {"error": "Send the API key, as Authorization: Bearer KEY."})
            return False
        return True

    def _reply(self, status: int, answered: Json) -> None:
        body = orjson.dumps(answered)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if status in (401, 413):  # The request's body is still unread.
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serve_environment(
    environment: Environment, address: str, key: str | None, traces: Journal | None = None
) -> Iterator[str]:
    """Yields the server's URL."""
    host, port = split_address(address)
    try:
        server = _Server(host, port, environment, key, traces)
    except OSError as error:
        raise UserError(f"Cannot listen on {address}: {brief(error)}. Give another --listen.") from error
    with server:
        bound, port = server.socket.getsockname()[:2]
        if not key and not ipaddress.ip_address(bound).is_loopback:
            raise UserError(f"Other machines can reach {address}, so it needs an API key. Set {KEY_VARIABLE}.")
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://{join_address(host, port)}"
        finally:
            server.shutdown()
