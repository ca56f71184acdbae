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


def find_program() -> str:
    """redis-server or valkey-server from PATH, if it is new enough."""
    for name in ("redis-server", "valkey-server"):
        if path := shutil.which(name):
            printed = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
            if (version := re.search(r"v=(\d+)\.", printed)) and int(version[1]) >= 7:
                return path
    return str(install("redis-server", ">=7", "redis-server"))


def free_port(wanted: int = 0) -> int | None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, wanted))
        except OSError:
            return None
        return int(probe.getsockname()[1])


def choose_url(earlier: str | None) -> str:
    """The earlier term's port and password if they can be had, so that its workers carry on."""
    if earlier:
        # A killed trainer's Redis takes a moment to follow it.
        for _ in range(30):
            if free_port(urlsplit(earlier).port or 0):
                return earlier
            time.sleep(0.1)
        log.warning("The run's Redis port is taken, so it gets a new one. Restart the workers with the new worker.env.")
    return f"redis://:{secrets.token_hex(24)}@{HOST}:{free_port()}"


class RedisServer:
    def __init__(self, url: str, output: Path, program: str | None = None) -> None:
        parts, command = urlsplit(url), [program or find_program(), "-"]
        # On standard input, which keeps the password out of process lists.
        config = f'bind {HOST}\nport {parts.port}\nrequirepass {parts.password}\nsave ""\n'
        config += f"dbfilename {secrets.token_hex(8)}.rdb\n"  # Or it would load a dump.rdb that happens to be here.
        # Whatever an invited worker writes, Redis leaves the trainer its memory.
        config += f"maxmemory {psutil.virtual_memory().total // 8}\nproto-max-bulk-len 256mb\n"
        self._supervised = Supervised(lambda: Child(command, output, stdin=config), self._on_exit)
        deadline = time.monotonic() + START_TIMEOUT
        with connect(url) as client:
            while True:
                try:
                    client.ping()
                    return
                except OUTAGE_ERRORS:
                    if time.monotonic() > deadline:
                        self.close()
                        raise UserError(f"The run's Redis did not start. See {output}, or pass --redis.") from None
                    time.sleep(0.02)

    @property
    def process(self) -> subprocess.Popen[bytes]:
        return self._supervised.process

    def close(self) -> None:
        self._supervised.close()

    def _on_exit(self, status: int) -> bool:
        log.warning("The run's Redis exited with status %d. Starting it again.", status)
        return True
