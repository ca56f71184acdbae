"""The `rq worker` processes that `russet train` starts on its own machine."""

import functools
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path

from russet.host.processes import Child, Supervised
from russet.weights.threads import usable_cores

log = logging.getLogger(__name__)

REFUSED = 2
"""The exit status of a worker that cannot serve the run, and that a restart would not help."""
# -P keeps the current folder off the import path, as it is for the `rq` command.
WORKER_COMMAND = (sys.executable, "-P", "-m", "rq.cli", "worker")


class LocalWorkers:
    """Starts `count` worker processes beside the trainer, restarts any that crashes, and stops them at `close`.

    Unless OMP_NUM_THREADS is set, it divides the cores between them and the trainer through RUSSET_CORES, which is read
    once: create it before this process computes anything. Each worker has a supervising thread, which calls
    `on_refusal` with a reason if that worker cannot serve the run.
    """

    def __init__(self, count: int, variables: dict[str, str], logs: Path, on_refusal: Callable[[str], None]) -> None:
        self._on_refusal = on_refusal
        self._workers: list[Supervised] = []
        cores = usable_cores()
        share_cores = count > 0 and "OMP_NUM_THREADS" not in os.environ
        busy_flags = (logs / ".cores").absolute()
        if share_cores:
            # One byte for each process. All start as busy, so that an MLX worker, which never writes its byte, keeps
            # its share.
            busy_flags.write_bytes(b"\1" * (1 + count))
            os.environ["RUSSET_CORES"] = f"0:{cores}:{busy_flags}"
        for number in range(1, count + 1):
            name = f"local-{number}"
            log_file = logs / f"worker-{number}.log"
            threads = max(1, (cores - cores // 2) // count)  # The trainer keeps half.
            env = {"OMP_NUM_THREADS": str(threads), **os.environ, **variables, "RUSSET_NAME": name}
            if share_cores:
                env["RUSSET_CORES"] = f"{number}:{cores}:{busy_flags}"
            start = functools.partial(Child, WORKER_COMMAND, log_file, env)
            self._workers.append(Supervised(start, functools.partial(self._should_restart, name, log_file)))

    def close(self) -> None:
        """Stop every worker, and wait for it to exit."""
        for worker in self._workers:
            worker.close()

    def _should_restart(self, name: str, log_file: Path, status: int) -> bool:
        """Report a worker's exit, and return whether to restart it: after a crash, but not a clean exit or refusal."""
        if status == 0:
            return False
        if status == REFUSED:
            self._on_refusal(f"worker {name} cannot serve this run. {log_file} says why")
            return False
        log.warning("Worker %s exited with status %d; see %s. Starting it again.", name, status, log_file)
        return True
