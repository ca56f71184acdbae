"""Keeps an engine at the run's newest weights. Downloads and checks happen beside decoding."""

import logging
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from russet.consumers.link import Link as RunLink
from russet.errors import UserError
from russet.queues.messages import Head
from russet.weights import chain
from russet.weights.chain import Link
from russet.weights.deltas import Delta
from russet.weights.downloads import download
from russet.weights.planes import Mismatch
from russet.weights.stores import StoreError
from russet.weights.updates import Patch, Weights, WrongTensors, stage_anchor, stage_deltas

log = logging.getLogger(__name__)

RETRY_AFTER = 2.0
DISTRUST = 30.0
"""Seconds for which an object that failed its check is left out of routes."""


@dataclass(frozen=True)
class Staged:
    version: int
    digest: str
    patches: list[Patch]


class Follower:
    def __init__(self, weights: Weights, link: RunLink, spec: str, scratch: Path) -> None:
        self._weights, self._link, self._spec, self._scratch = weights, link, spec, scratch
        self.version: int | None = None
        self._digest: str | None = None
        self._staged: Staged | None = None
        self._error: Exception | None = None
        self._distrusted: dict[Link, float] = {}
        self._problem: str | None = None
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def apply(self) -> None:
        """Write the next update, if one is ready. For the decoding thread, between its steps."""
        if self._error:
            raise self._error
        if staged := self._staged:
            for patch in staged.patches:
                self._weights.write(patch)
            self.version, self._digest, self._staged = staged.version, staged.digest, None
            log.debug("Holding version %d", staged.version)
            self._wake.set()

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(2)

    def _follow(self) -> None:
        while not self._closing.is_set():
            self._wake.wait(0.02)
            self._wake.clear()
            head = self._link.head
            if self._staged or not head or head.version in (None, self.version) or head.spec.digest != self._spec:
                continue
            try:
                self._staged = self._stage(head)
            except (Mismatch, StoreError) as error:
                self._complain(str(error))
                self._closing.wait(RETRY_AFTER)
            except WrongTensors as error:
                self._error = UserError(f"This engine cannot hold the run's model: {error}. Try the other engine.")
                return
            except Exception as error:
                self._error = error
                return
            else:
                self._problem = None
                self._link.report(problem=None)
            self._link.wake()

    def _complain(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("Cannot update the weights: %s. Trying again.", problem.rstrip("."))
        self._problem = problem
        self._link.report(problem=problem[:1000])

    def _stage(self, head: Head) -> Staged:
        """The next leg of the cheapest route: an anchor, or all the deltas that remain."""
        assert head.version is not None
        now = time.monotonic()
        self._distrusted = {link: until for link, until in self._distrusted.items() if until > now}
        links = [link for fields in head.links if (link := Link.model_validate(fields)) not in self._distrusted]
        route = chain.route(links, self._digest, head.version)
        self._link.report(needs_anchor=route is None)
        if route is None:
            raise Mismatch(f"no sound route leads to version {head.version}, so the run was asked for an anchor")
        if not route:
            assert self._digest is not None
            return Staged(head.version, self._digest, [])
        leg = route[:1] if route[0].kind == "anchor" else route
        try:
            patches = self._patches(leg, head)
        except Mismatch:
            self._distrusted.update(dict.fromkeys(leg, time.monotonic() + DISTRUST))
            raise
        return Staged(head.version if leg == route else leg[-1].version, leg[-1].digest, patches)

    def _patches(self, leg: list[Link], head: Head) -> list[Patch]:
        path, deltas = self._scratch / "download", []
        for link in leg:
            try:
                if link.kind == "anchor":
                    log.info("Downloading version %d (%.0f MB).", link.version, link.bytes / 1e6)
                download(head.urls[link.key], path)
                if link.kind == "anchor":
                    return stage_anchor(path, self._weights.shapes, link.digest)
                deltas.append(Delta(path))
            finally:
                path.unlink(missing_ok=True)  # A mapped anchor stays readable until it is written.
        return stage_deltas(deltas, self._weights.shapes, self._weights.read, leg[-1].digest)
