"""Calls made in other processes, where they have a main thread of their own and can be ended when they hang."""

import faulthandler
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import orjson

Handler = Callable[[Any], Any]
STARTUP = 300.0
"""Seconds that a process has for its imports. They do not count against a call."""


class _Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            # What it prints goes to standard error, and so stays out of any JSON output.
            self.popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()], process_group=0
            )
        self._connection = Connection(ours.detach())

    def ask(self, request: Any, seconds: float) -> Any:
        try:
            self._connection.send_bytes(orjson.dumps([request, seconds]))
            if self._connection.poll(seconds):
                return orjson.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise ChildProcessError(f"its process died with status {self.popen.wait()}") from None
        raise TimeoutError(f"it took over {seconds:g} s")

    def kill(self) -> None:
        """With whatever it has started."""
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group that has ended.
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def end(self) -> None:
        self.kill()
        self._connection.close()


class Isolated:
    """Processes that each call `factory(setting)` once, and pass requests to what it returns. All is JSON."""

    def __init__(self, factory: Callable[[Any], Handler], setting: Any, most: int) -> None:
        self._greeting = [f"{factory.__module__}:{factory.__name__}", setting]
        self._turns = threading.Semaphore(most)
        self._idle: list[_Process] = []
        self._all: set[_Process] = set()
        self._closed = False

    def call(self, request: Any, seconds: float) -> Any:
        """Raises TimeoutError or ChildProcessError, after which the next call gets a new process."""
        with self._turns:
            if self._closed:
                raise ChildProcessError("the environment is closed")
            try:
                process, fresh = self._idle.pop(), False
            except IndexError:
                self._all.add(process := _Process())
                fresh = True
            try:
                if fresh:
                    process.ask(self._greeting, STARTUP)
                answer = process.ask(request, seconds)
            except BaseException:
                self._all.discard(process)
                process.end()
                raise
            self._idle.append(process)
            return answer

    def close(self) -> None:
        self._closed = True
        for process in list(self._all):
            process.kill()


def _serve(connection: Connection) -> None:
    handler = None
    while True:
        request, seconds = orjson.loads(connection.recv_bytes())
        # In case the parent is killed meanwhile. This watchdog works while C code holds Python's lock.
        faulthandler.dump_traceback_later(seconds + 5, exit=True)
        answer = handler(request) if handler else None
        handler = handler or pkgutil.resolve_name(request[0])(request[1])
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        connection.send_bytes(orjson.dumps(answer))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
