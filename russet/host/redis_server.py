"""The Redis that a run starts for itself: on loopback, with a password, and with nothing on disk."""

import logging
import re
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from russet.errors import UserError
from russet.host.processes import Child, Supervised
from russet.host.programs import install
from russet.queues.connection import OUTAGE_ERRORS, connect

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
START_TIMEOUT = 15.0


def find_redis_server() -> str:
    """Return the path of a Redis or Valkey server of version 7 or later, installing Redis if PATH has neither."""
    for name in ("redis-server", "valkey-server"):
        if path := shutil.which(name):
            printed = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
            major = re.search(r"v=(\d+)\.", printed)
            if major and int(major[1]) >= 7:
                return path
    return str(install("redis-server", ">=7", "redis-server"))


def free_port(wanted: int = 0) -> int | None:
    """Return a loopback TCP port that is free at this moment. Given `wanted`, return it if free, and otherwise None."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, wanted))
        except OSError:
            return None
        return int(probe.getsockname()[1])


def choose_url(earlier: str | None) -> str:
    """Return the URL at which to start a run's own Redis.

    That is `earlier`, the previous term's URL, if its port comes free within 3 seconds, so that running workers
    reconnect. Otherwise it has a new port and password.
    """
    if earlier:
        for _ in range(30):  # A killed trainer's Redis takes a moment to exit.
            if free_port(urlsplit(earlier).port or 0):
                return earlier
            time.sleep(0.1)
        log.warning("The run's Redis port is taken, so it gets a new one. Restart the workers with the new worker.env.")
    return f"redis://:{secrets.token_hex(24)}@{HOST}:{free_port()}"


class RedisServer:
    """A Redis child process with the port and password of `url`, which logs to the file `output`.

    The constructor returns once the server answers. A supervising thread restarts it, empty, if it exits before
    `close`.
    """

    def __init__(self, url: str, output: Path, program: str | None = None) -> None:
        # The config goes on standard input, which keeps the password out of process lists.
        command = [program or find_redis_server(), "-"]
        config = _server_config(url)
        self._supervised = Supervised(lambda: Child(command, output, stdin=config), self._log_and_restart)
        if not _wait_for_ping(url):
            self.close()
            raise UserError(f"The run's Redis did not start. See {output}, or pass --redis.")

    @property
    def process(self) -> subprocess.Popen[bytes]:
        """The server's current process, which changes at each restart."""
        return self._supervised.process

    def close(self) -> None:
        """Stop the server. Its data is lost."""
        self._supervised.close()

    def _log_and_restart(self, status: int) -> bool:
        """Warn that the server exited, and return True so that the supervisor restarts it."""
        log.warning("The run's Redis exited with status %d. Starting it again.", status)
        return True


def _server_config(url: str) -> str:
    """Return the text of a redis.conf for a loopback server with the port and password of `url`, and no persistence."""
    parts = urlsplit(url)
    lines = [
        f"bind {HOST}",
        f"port {parts.port}",
        f"requirepass {parts.password}",
        'save ""',
        # Under the default name, Redis would load any dump.rdb in the current folder.
        f"dbfilename {secrets.token_hex(8)}.rdb",
        # Whatever an invited worker writes, the trainer keeps its memory.
        f"maxmemory {psutil.virtual_memory().total // 8}",
        "proto-max-bulk-len 256mb",
    ]
    return "\n".join(lines) + "\n"


def _wait_for_ping(url: str) -> bool:
    """Ping the Redis at `url` until it answers, and return whether it did so within START_TIMEOUT seconds."""
    deadline = time.monotonic() + START_TIMEOUT
    with connect(url) as client:
        while True:
            try:
                client.ping()
                return True
            except OUTAGE_ERRORS:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)
