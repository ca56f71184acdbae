"""Keeps an engine at the run's newest weights. Downloads and checks happen beside decoding."""

import logging
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from russet.consumers.connection import RunConnection as RunLink
from russet.consumers.fetcher import Fetcher
from russet.errors import UserError
from russet.queues.messages import Head, Reference
from russet.weights import chain
from russet.weights.chain import StoredObject
from russet.weights.deltas import Delta
from russet.weights.planes import Mismatch, Shapes, is_adapter
from russet.weights.stores import StoreError
from russet.weights.updates import Patch, Weights, WrongTensors, stage_anchor, stage_deltas

log = logging.getLogger(__name__)

RETRY_AFTER = 2.0
DISTRUST = 30.0
"""Seconds for which an object that failed its check is left out of routes."""


@dataclass(frozen=True)
class Staged:
    version: int | None
    """None for the base that adapters go on."""
    digest: str | None
    patches: list[Patch]
    reference: Reference | None


class WeightSync:
    def __init__(self, weights: Weights, link: RunLink, spec: str, scratch: Path, fetcher: Fetcher) -> None:
        self._weights, self._link, self._spec, self._scratch = weights, link, spec, scratch
        self._fetcher = fetcher
        self.version: int | None = None
        self.reference: Reference | None = None
        """The trainer's, for the weights held. None between the legs of a route."""
        self.paused = False
        self._digest: str | None = None
        self._based = False
        self._staged: Staged | None = None
        self._error: Exception | None = None
        self._distrusted: dict[StoredObject, float] = {}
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
            self.reference = staged.reference
            self.version, self._digest, self._staged = staged.version, staged.digest, None
            log.debug("Holding version %s", staged.version)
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
            if self.paused:
                continue
            try:
                self._staged = self._stage(head)
            except (Mismatch, StoreError, OSError) as error:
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
        if head.base and not self._based:
            base = chain.BaseWeights.model_validate(head.base)
            with self._fetcher.anchor(head, base) as path:
                patches = stage_anchor(path, self._shapes(adapters=False), base.digest)
            self._based = True
            return Staged(None, None, patches, None)
        now = time.monotonic()
        self._distrusted = {link: until for link, until in self._distrusted.items() if until > now}
        links = [link for fields in head.links if (link := StoredObject.model_validate(fields)) not in self._distrusted]
        route = chain.route(links, self._digest, head.version, self._fetcher.has)
        self._link.report(needs_anchor=route is None)
        if route is None:
            raise Mismatch(f"no sound route leads to version {head.version}, so the run was asked for an anchor")
        if not route:
            assert self._digest is not None
            return Staged(head.version, self._digest, [], head.reference)
        leg = route[:1] if route[0].kind == "anchor" else route
        try:
            patches = self._patches(leg, head)
        except Mismatch:
            self._distrusted.update(dict.fromkeys(leg, time.monotonic() + DISTRUST))
            raise
        if leg == route:
            return Staged(head.version, leg[-1].digest, patches, head.reference)
        return Staged(leg[-1].version, leg[-1].digest, patches, None)

    def _shapes(self, adapters: bool) -> Shapes:
        return {name: shape for name, shape in self._weights.shapes.items() if is_adapter(name) == adapters}

    def _patches(self, leg: list[StoredObject], head: Head) -> list[Patch]:
        shapes = self._shapes(adapters=bool(head.base))
        if leg[0].kind == "anchor":
            with self._fetcher.anchor(head, leg[0]) as path:
                return stage_anchor(path, shapes, leg[0].digest)
        path, deltas = self._scratch / "delta", []
        for link in leg:
            self._fetcher.fetch(head, link.key, path)
            deltas.append(Delta(path))
            path.unlink()
        return stage_deltas(deltas, shapes, self._weights.read, leg[-1].digest)
