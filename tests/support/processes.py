"""Starts `russet` and `rq` processes: as forks of `tests.support.fork_server` where that is equivalent, else afresh.

Only pytest runs the fork servers, so a benchmark's processes are always fresh. So are all of a test's, given
`pytest --fresh-processes`, and those that russet itself starts, such as its local workers.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.fork_server import PRELOADED

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]

SOCKETS_VARIABLE = "TEST_FORK_SERVERS"
"""Names the folder of the servers' sockets. pytest-xdist's workers inherit it, and so share the servers."""

READ_AT_STARTUP = (
    *("PYTHON", "LD_", "HOME", "XDG_", "TMPDIR", "LANG", "LC_", "TZ"),
    *("HF_", "OMP_", "MKL_", "OPENBLAS_", "CUDA_", "TORCH_", "MLX_"),
    *("TERM", "COLUMNS", "NO_COLOR", "FORCE_COLOR", "TTY_"),
)
"""Prefixes of the variables that the interpreter or a library reads only once. A fork would miss a change to one."""


def _startup_variables(env):
    """Return the variables of `env` that are read only at startup. The servers have the checkout on their path."""
    found = {name: value for name, value in env.items() if name.startswith(READ_AT_STARTUP)}
    if found.get("PYTHONPATH") in (str(ROOT), _INHERITED_PATH):
        found.pop("PYTHONPATH", None)
    return found


_INHERITED_PATH = os.environ.get("PYTHONPATH")
_SERVERS_VARIABLES = _startup_variables(os.environ)


@contextmanager
def fork_servers():
    """Run one fork server for each profile, for this process and its descendants to use."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), _INHERITED_PATH]))}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="forks-"))
        for profile in PRELOADED:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{folder}/{profile}")
                listener.listen()
                command = [sys.executable, "-P", "-m", "tests.support.fork_server", profile, str(listener.fileno())]
                streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                stack.enter_context(subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], **streams))
        os.environ[SOCKETS_VARIABLE] = folder
        stack.callback(os.environ.pop, SOCKETS_VARIABLE, None)
        yield


def start(command, env, cwd, stdout, stderr, fresh=False):
    """Start a command, and return a `Popen` or its like. `fresh` rules out a fork.

    `stderr` is an open file. `stdout` is one too, or `subprocess.PIPE`.
    """
    command = [str(part) for part in command]
    server = None if fresh else _server_for(command, env)
    if server:
        return ForkedProcess(server, command, env, cwd, stdout, stderr)
    return subprocess.Popen(command, env=env, cwd=cwd, stdout=stdout, stderr=stderr)


def _server_for(command, env):
    """Return the socket of the fork server that can run this command, or None if it needs a fresh interpreter."""
    folder = os.environ.get(SOCKETS_VARIABLE)
    program, *arguments = command
    if not folder or program not in (str(BIN / "russet"), str(BIN / "rq")):
        return None
    if _startup_variables(env) != _SERVERS_VARIABLES:
        return None
    match arguments:
        case ["worker", *_] if env.get("RUSSET_ENGINE") == "mlx":
            return f"{folder}/mlx"
        case ["worker" | "train", *_]:
            return f"{folder}/torch"
    return f"{folder}/plain"


class ForkedProcess:
    """A command that a fork server runs, with the part of `Popen`'s interface that tests use.

    It owns a connection to the server, which kills the command if that closes first. One thread calls it.
    """

    def __init__(self, server, command, env, cwd, stdout, stderr):
        self.args = command
        self.returncode = None
        self.stdout = None
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(server)
        request = {
            "command": command,
            "env": {name: os.fspath(value) for name, value in env.items()},
            "cwd": os.path.abspath(cwd or "."),
        }
        with ExitStack() as sent:
            stdin = sent.enter_context(open(os.devnull, "rb"))
            if stdout == subprocess.PIPE:
                reader, writer = os.pipe()
                self.stdout = os.fdopen(reader, "rb")
                stdout = sent.enter_context(os.fdopen(writer, "wb"))
            streams = [stream.fileno() for stream in (stdin, stdout, stderr)]
            socket.send_fds(self._connection, [json.dumps(request).encode()], streams)
        self.pid = self._receive()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._connection, select.POLLIN)
            if not poller.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._receive()
            self._connection.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self):
        """Return the server's next number: first the pid, then the exit status."""
        message = self._connection.recv(64)
        assert message, "The fork server has died. Run pytest with --fresh-processes to do without it."
        return int(message)
