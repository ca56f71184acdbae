"""What `russet train` shows while it runs: a live line on a terminal, and a line a step in a pipe."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from russet.monitoring.diagnosis import diagnose
from russet.monitoring.status import advice, score_text
from russet.monitoring.terminal import duration, wrapped
from russet.queues.summary import Score, StepMetrics, Summary

log = logging.getLogger(__name__)

RATE_SECONDS = 60.0
LOOK_SECONDS = 15.0


class Progress:
    def __init__(self, console: Console, summary: Callable[[], Summary]) -> None:
        self._console, self._summary = console, summary
        self._steps: deque[float] = deque(maxlen=20)
        self._tokens = deque([(time.monotonic(), summary().work.tokens)])
        self._lock = threading.Lock()

    @contextmanager
    def showing(self) -> Iterator[None]:
        if not self._console.is_terminal:
            done = threading.Event()
            threading.Thread(target=self._warn, args=[done], daemon=True).start()
            try:
                yield
            finally:
                done.set()
            return
        with Live(console=self._console, get_renderable=self._view, refresh_per_second=2, transient=True):
            yield

    def report(self, event: StepMetrics | Score) -> None:
        if isinstance(event, Score):
            self._console.print(f"held-out {score_text(event)}")
            return
        with self._lock:
            self._steps.append(time.monotonic())
        if not self._console.is_terminal:
            summary = self._summary()
            self._console.print(f"step {event.step}/{summary.target_steps}  {self._figures(summary)}")

    def _warn(self, done: threading.Event) -> None:
        """Without a live view, log each kind of finding when it first lasts from one look to the next."""
        said: set[str] = set()
        before: set[str] = set()
        while not done.wait(LOOK_SECONDS):
            findings = diagnose(self._summary())
            for finding in findings:
                if finding.kind in before - said:
                    log.warning("%s", finding)
                    said.add(finding.kind)
            before = {finding.kind for finding in findings}

    def _view(self) -> RenderableType:
        summary = self._summary()
        activity: str = summary.activity
        if activity in ("waiting for groups", "evaluating") and not any(each.present for each in summary.workers):
            activity = "waiting for a worker"
        elif activity == "waiting for groups" and not summary.prompts.waiting + summary.prompts.in_flight:
            activity = "waiting for prompts"
        top = Table.grid(padding=(0, 2))
        bar = ProgressBar(summary.target_steps, summary.steps, width=24)
        top.add_row(Text(f"step {summary.steps}/{summary.target_steps}", "bold"), bar, Text(activity))
        return Group(top, wrapped(self._figures(summary)), *(wrapped(line, "yellow") for line in advice(summary)))

    def _figures(self, summary: Summary) -> str:
        now, figures = time.monotonic(), []
        if summary.last_step:
            figures.append(f"reward {summary.last_step.reward:.3f}")
        if summary.eval:
            figures.append(f"held-out {summary.eval[-1].score:.3f}")
        figures.append(f"workers {sum(worker.present for worker in summary.workers)}")
        with self._lock:
            while len(self._tokens) > 1 and now - self._tokens[1][0] > RATE_SECONDS:
                self._tokens.popleft()
            then, tokens = self._tokens[0]
            self._tokens.append((now, summary.work.tokens))
            figures.append(f"{(summary.work.tokens - tokens) / max(now - then, 1e-3):,.0f} tokens/s")
            if len(self._steps) > 1:
                pace = (self._steps[-1] - self._steps[0]) / (len(self._steps) - 1)
                figures.append(f"{duration(pace * max(0, summary.target_steps - summary.steps))} left")
        return "  ".join(figures)
