"""Child processes that are restarted when they die, and that never outlive this one."""

import logging
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

RESTART_PAUSE = 0.5


class Child:
    def __init__(
        self, command: Sequence[str], output: Path, env: Mapping[str, str] | None = None, stdin: str = ""
    ) -> None:
        with output.open("ab") as file:
            # In its own session, so that Ctrl-C reaches the trainer alone and things end in order.
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=env, start_new_session=True
            )
        # The pipe closes without a line only if this process is killed. macOS has no parent-death signal.
        self._lifeline = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line || kill -KILL "$0"', str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(stdin.encode())

    def stop(self, grace: float = 5.0) -> None:
        self.process.terminate()
        try:
            self.process.wait(grace)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self._lifeline.returncode is None:
            self._lifeline.communicate(b"\n")


class Supervised:
    """Runs `start` again each time that its child exits, for as long as `on_exit` says to."""

    def __init__(self, start: Callable[[], Child], on_exit: Callable[[int], bool]) -> None:
        self._start, self._on_exit = start, on_exit
        self._child = start()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @property
    def process(self) -> subprocess.Popen[bytes]:
        return self._child.process

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._child.stop()

    def _watch(self) -> None:
        while not self._closing.wait(0.1):
            if (status := self._child.process.poll()) is not None:
                self._child.stop()
                if not self._on_exit(status) or self._closing.wait(RESTART_PAUSE):
                    return
                self._child = self._start()
