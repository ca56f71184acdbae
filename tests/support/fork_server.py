"""A server that imports russet's libraries once, then forks a process for each `russet` or `rq` command asked of it.

A fresh trainer spends about five seconds of CPU on imports, and the suite starts hundreds of processes. A fork runs
the same script with its own pid, arguments, variables, folder and streams, and exits through the interpreter's usual
shutdown. `tests.support.processes` is the client.

multiprocessing's fork server would not do: a program can have only one, and its children skip `atexit`.

Usage: python -m tests.support.fork_server PROFILE LISTENER_FD. It ends when its standard input closes.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress

_COMMANDS = ["russet.cli", "rq.cli", "boto3"]
_TOKENIZER = ["transformers.models.auto.tokenization_auto"]
PRELOADED = {
    "plain": _COMMANDS,
    "mlx": [*_COMMANDS, *_TOKENIZER, "russet.consumers.worker", "mlx_lm"],
    "torch": [
        *_COMMANDS,
        *_TOKENIZER,
        "russet.consumers.worker",
        "russet.run.train",
        "transformers.models.llama.modeling_llama",
        "peft",
    ],
}
"""The modules that each profile imports. None may start a thread, since threads do not survive a fork."""

LARGEST_REQUEST = 1 << 20


def preload(profile):
    """Import a profile's modules, and keep the garbage collector away from them so that forks share their pages."""
    gc.disable()
    if profile == "mlx":
        sys.modules["torch"] = None  # As an MLX worker does, or transformers would import it.
    for name in PRELOADED[profile]:
        # The command that needs a broken module fails on it, and shows the traceback in its own test.
        with suppress(Exception):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def serve(profile, listener):
    """Fork for each connection, and return that connection in the fork. The server itself never returns.

    Nothing is imported before the first connection, so a profile that no test needs costs nothing.
    """
    loaded = False
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if not loaded:
            preload(profile)
            loaded = True
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()
        _reap()
    _reap()
    os._exit(0)


def _reap():
    """Collect the forks that have exited."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def supervise(connection, pid):
    """Send the client the command's pid and later its exit status, then exit. Kill the command if the client dies."""

    def kill_on_disconnect():
        with suppress(OSError):
            connection.recv(1)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_on_disconnect, daemon=True).start()
    with suppress(OSError):
        connection.send(str(pid).encode())
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        connection.send(str(status).encode())
    os._exit(0)


def run_command(request, streams):
    """Take on the request's streams, folder, variables and arguments, and run its script as `__main__`."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Python reseeds its own generator after a fork. These would give every fork the same draws.
    for module, function in (("numpy.random", "seed"), ("torch", "manual_seed")):
        if loaded := sys.modules.get(module):
            getattr(loaded, function)(int.from_bytes(os.urandom(4)))
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def main():
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends pytest, which closes standard input.
    connection = serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
    message, streams, _, _ = socket.recv_fds(connection, LARGEST_REQUEST, 3)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        supervise(connection, pid)
    connection.close()
    run_command(json.loads(message), streams)


if __name__ == "__main__":
    main()
