"""The background server, through the task server that runs on it."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from russet.environments.hosting.server import serve_environment
from russet.environments.protocol import Environment, Grade
from russet.errors import UserError
from russet.http import server
from russet.http.addresses import split_address
from russet.http.client import JsonClient, RequestFailed

STEP = {"row": {}, "episodes": [{"turns": ["x"]}]}


class Blocking(Environment):
    """Holds every call until the test releases it."""

    def __init__(self):
        self.entered = threading.Semaphore(0)
        self.release = threading.Event()

    def grade(self, prompt, completion):
        self.entered.release()
        return Grade(float(self.release.wait(60)))


def connect(url):
    return socket.create_connection(split_address(url.removeprefix("http://")), timeout=30)


def test_many_blocked_calls_hold_up_neither_one_another_nor_the_server():
    environment = Blocking()
    with serve_environment(environment, "127.0.0.1:0", None) as url, ThreadPoolExecutor(40) as pool:
        api = JsonClient(url, None, 60)
        calls = [pool.submit(api.call, "step", STEP) for _ in range(40)]
        assert [environment.entered.acquire(timeout=30) for _ in calls] == [True] * 40
        assert api.call("health") == (200, {"status": "ok"})
        environment.release.set()
        assert [call.result()[1]["results"][0]["reward"] for call in calls] == [1] * 40


def test_stopping_drops_a_blocked_call_and_frees_the_port():
    environment = Blocking()
    with ThreadPoolExecutor(1) as pool:
        with serve_environment(environment, "127.0.0.1:0", None) as url:
            call = pool.submit(JsonClient(url, None, 60).call, "step", STEP)
            assert environment.entered.acquire(timeout=30)
            address = url.removeprefix("http://")
            with pytest.raises(UserError, match="already in use"), serve_environment(environment, address, None):
                pass
        with pytest.raises(RequestFailed):
            call.result()
    environment.release.set()
    with serve_environment(environment, address, None):
        assert JsonClient(url, None, 30).call("health")[0] == 200


def test_a_connection_that_goes_silent_at_any_point_is_closed(monkeypatch):
    monkeypatch.setattr(server, "IDLE_TIMEOUT", 0.5)
    openings = [
        b"",
        b"POST /step HTTP/1.1\r\nHost: x\r\n",
        b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n",
        b"POST /step HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{",
    ]
    with serve_environment(Environment(), "127.0.0.1:0", None) as url, ExitStack() as stack:
        connections = []
        for opening in openings:
            connections.append(stack.enter_context(connect(url)))
            connections[-1].sendall(opening)
        statuses = [connection.makefile("rb").read()[9:12] for connection in connections]
    assert statuses == [b"", b"", b"200", b"408"]


def test_bad_http_gets_a_400_and_no_traceback_in_the_log(caplog):
    with serve_environment(Environment(), "127.0.0.1:0", None) as url, connect(url) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nnot a header\r\n\r\n")
        assert connection.recv(100)[9:12] == b"400"
    assert [record for record in caplog.records if record.exc_info] == []
