"""A pool of child processes, in which each call runs on a main thread and is killed if it hangs.

concurrent.futures and multiprocessing do not serve here: their pools cannot kill one hung call and leave the others
running, and their children import the parent's main script again.
"""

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
"""Turns a request into a response, in a child process. Both must be JSON values."""
STARTUP_TIMEOUT = 300.0
"""Seconds that a process has for its imports. They do not count against a call."""


class _Process:
    """One child process, in a process group of its own, and the socket to it. One thread calls it at a time."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            # What it prints goes to standard error, and so stays out of any JSON output.
            self._popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()], process_group=0
            )
        self._connection = Connection(ours.detach())

    def call(self, request: Any, timeout: float) -> Any:
        """Send a request and return its response. Raise TimeoutError, or ChildProcessError if the process dies."""
        try:
            self._connection.send_bytes(orjson.dumps([request, timeout]))
            if self._connection.poll(timeout):
                return orjson.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise ChildProcessError(f"its process died with status {self._popen.wait()}") from None
        raise TimeoutError(f"it took over {timeout:g} s")

    def kill(self) -> None:
        """Kill the process and any that it started. The socket stays open, so this is safe during another's call."""
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group that has ended.
            os.killpg(self._popen.pid, signal.SIGKILL)
        self._popen.wait()

    def close(self) -> None:
        """Kill the process and close the socket to it."""
        self.kill()
        self._connection.close()


class ProcessPool:
    """Runs calls in up to `size` child processes, which it starts on demand and owns. It is thread-safe.

    Each process calls `make_handler(argument)` once, and passes every request to the function that this returns.
    `make_handler` must be a module's top-level function, and `argument` a JSON value.
    """

    def __init__(self, make_handler: Callable[[Any], Handler], argument: Any, size: int) -> None:
        self._setup_request = [f"{make_handler.__module__}:{make_handler.__name__}", argument]
        self._slots = threading.Semaphore(size)
        self._idle: list[_Process] = []
        self._all: set[_Process] = set()
        self._closed = False

    def call(self, request: Any, timeout: float) -> Any:
        """Wait for a free process, run a request in it, and return the response.

        If that takes over `timeout` seconds or the process dies, this raises TimeoutError or ChildProcessError, and a
        later call starts a new process.
        """
        with self._slots:
            if self._closed:
                raise ChildProcessError("the environment is closed")
            try:
                process = self._idle.pop()
                is_new = False
            except IndexError:
                process = _Process()
                self._all.add(process)
                is_new = True
            try:
                if is_new:
                    process.call(self._setup_request, STARTUP_TIMEOUT)
                response = process.call(request, timeout)
            except BaseException:
                self._all.discard(process)
                process.close()
                raise
            self._idle.append(process)
            return response

    def close(self) -> None:
        """Kill every process. Calls in progress, and any later ones, raise ChildProcessError."""
        self._closed = True
        for process in list(self._all):
            process.kill()


def _serve_requests(connection: Connection) -> None:
    """Answer the parent's requests for ever, as a child's main loop. The first request sets up the handler."""
    handler = None
    while True:
        request, timeout = orjson.loads(connection.recv_bytes())
        # This ends a hung call whose parent was killed meanwhile. It works even while C code holds the GIL.
        faulthandler.dump_traceback_later(timeout + 5, exit=True)
        if handler:
            response = handler(request)
        else:
            make_handler, argument = request
            handler = pkgutil.resolve_name(make_handler)(argument)
            response = None
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        connection.send_bytes(orjson.dumps(response))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve_requests(Connection(int(sys.argv[1])))
