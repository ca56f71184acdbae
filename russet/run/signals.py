"""How a signal ends a run."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from russet.queues.batches import Ending


class Signals:
    def __init__(self) -> None:
        self.caught: int | None = None

    @contextmanager
    def catching(self, end: Callable[[Ending], None]) -> Iterator[None]:
        def handle(number: int, frame: FrameType | None) -> None:
            if self.caught and number == signal.SIGINT:
                os._exit(128 + number)  # The children's lifelines end them.
            self.caught = number
            cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
            end(Ending("stopped", f"{cause} ended it. Run the same command to resume", evaluate=False))
            with suppress(OSError):
                os.write(2, b"\nCheckpointing once this step is done. Ctrl-C again quits without.\n")

        # A signal that is ignored, as SIGHUP is under nohup, stays so.
        numbers = [signal.SIGINT, signal.SIGTERM]
        numbers += [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
