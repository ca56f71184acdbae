"""The `rq worker` processes that `russet train` starts beside itself."""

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


class LocalWorkers:
    """They share the cores with this process, which must not have computed anything yet."""

    def __init__(self, count: int, variables: dict[str, str], logs: Path, on_refusal: Callable[[str], None]) -> None:
        self._on_refusal = on_refusal
        self._workers = []
        # -P keeps the current folder off the import path, as it is for the `rq` command.
        command = [sys.executable, "-P", "-m", "rq.cli", "worker"]
        flags, sharing = (logs / ".cores").absolute(), count and "OMP_NUM_THREADS" not in os.environ
        if sharing:
            flags.write_bytes(b"\1" * (1 + count))  # A worker that never says, as on MLX, keeps its share.
            os.environ["RUSSET_CORES"] = f"0:{usable_cores()}:{flags}"
        for number in range(1, count + 1):
            threads = max(1, (usable_cores() - usable_cores() // 2) // count)
            name, output = f"local-{number}", logs / f"worker-{number}.log"
            env = {"OMP_NUM_THREADS": str(threads), **os.environ, **variables, "RUSSET_NAME": name}
            env |= {"RUSSET_CORES": f"{number}:{usable_cores()}:{flags}"} if sharing else {}
            start = functools.partial(Child, command, output, env)
            self._workers.append(Supervised(start, functools.partial(self._on_exit, name, output)))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _on_exit(self, name: str, output: Path, status: int) -> bool:
        if status == REFUSED:
            self._on_refusal(f"worker {name} cannot serve this run. {output} says why")
        elif status:
            log.warning("Worker %s exited with status %d; see %s. Starting it again.", name, status, output)
        return status not in (0, REFUSED)
