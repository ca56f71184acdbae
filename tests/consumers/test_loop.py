"""A real worker in a real run, on a laptop that is unplugged and put to sleep."""

import os
import signal
import time

from tests.support.runs import FAULTY


def test_a_worker_pauses_on_battery_and_carries_on_after_sleep(run):
    def worker_when(condition):
        """Wait until the run's only worker meets the condition, and return its summary."""
        return run.wait_for(lambda summary: summary.workers and condition(summary.workers[0])).workers[0]

    run.train("--workers", 0, data__path=run.prompts(100), data__epochs=10_000, queue__worker_timeout=2)
    battery = run.root / "battery"
    power = {"RUSSET_ON_BATTERY": "pause", "BATTERY_FILE": str(battery), "RUSSET_PATIENCE": "2"}
    worker = run.worker("laptop", "mlx", **FAULTY, **power)
    worker_when(lambda worker: worker.groups)
    battery.touch()
    paused = worker_when(lambda worker: "battery" in (worker.problem or "") and not worker.leases)
    time.sleep(1)
    assert worker_when(lambda _: True).tokens == paused.tokens
    battery.unlink()
    worker_when(lambda worker: worker.tokens > paused.tokens and not worker.problem)

    os.kill(worker.pid, signal.SIGSTOP)
    asleep = worker_when(lambda worker: not worker.present)
    os.kill(worker.pid, signal.SIGCONT)
    worker_when(lambda worker: worker.present and worker.tokens > asleep.tokens)
    assert worker.poll() is None
