"""Telling somebody that a run has ended or is starved, so that a rented GPU does not sit idle."""

import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson

from russet.errors import brief
from russet.http.client import NoAnswer, post
from russet.monitoring.config import NotifySection
from russet.monitoring.diagnosis import explain_stall
from russet.queues.summary import Summary

log = logging.getLogger(__name__)

COMMAND_TIMEOUT = 300


class Notifier:
    def __init__(self, config: NotifySection, folder: Path, run: str = "") -> None:
        self._config, self.run, self._folder = config, run, folder.absolute()
        self._webhook = config.webhook or os.environ.get("RUSSET_WEBHOOK", "").strip()

    def send(self, event: str, reason: str, steps: int) -> None:
        """A notice that fails is logged, and changes nothing about the run."""
        notice = {"format": 1, "event": event, "run": self.run, "steps": steps, "reason": reason}
        body = orjson.dumps(notice | {"text": f"russet run {self.run} {event} at step {steps}: {reason}"})
        if self._webhook:  # First, since the command may turn this machine off.
            try:
                post(self._webhook, body)
            except NoAnswer as error:
                log.warning("The webhook failed: %s.", error)
        if self._config.command:
            # The reason may quote a worker or a prompt, so it is never part of the command's own text.
            told = {"EVENT": event, "RUN": self.run, "DIR": str(self._folder), "REASON": reason.replace("\0", "")}
            env = os.environ | {f"RUSSET_{name}": value for name, value in told.items()}
            try:
                subprocess.run(
                    self._config.command, shell=True, input=body, env=env, timeout=COMMAND_TIMEOUT, check=True
                )
            except subprocess.CalledProcessError as error:
                log.warning("notify.command exited with status %d.", error.returncode)
            except (OSError, ValueError, subprocess.TimeoutExpired) as error:
                log.warning("notify.command failed: %s.", brief(error))

    @contextmanager
    def watching(self, summary: Callable[[], Summary], usable: Callable[[], int]) -> Iterator[None]:
        """Send `starved` once for each long spell in which `usable` does not grow while the trainer waits."""
        done, patience = threading.Event(), self._config.starved_after

        def watch() -> None:
            seen, since, told = usable(), time.monotonic(), False
            while not done.wait(min(5.0, patience / 4)):
                now = summary()
                if usable() != seen or now.activity not in ("waiting for groups", "evaluating"):
                    seen, since, told = usable(), time.monotonic(), False
                elif not told and time.monotonic() - since > patience:
                    told = True
                    cause = explain_stall(now) if now.prompts.waiting or now.prompts.in_flight else "it has no prompts"
                    self.send("starved", f"no usable group came for {patience:g} s, because {cause}", now.steps)

        if self._webhook or self._config.command:
            threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()
