"""Turns the trainer's weights into versions in the store, in the background."""

import io
import itertools
import logging
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

from russet.errors import brief
from russet.weights import chain
from russet.weights.anchors import write_anchor
from russet.weights.chain import StoredObject
from russet.weights.config import WeightsSection
from russet.weights.deltas import DeltaWriter
from russet.weights.planes import Bits, Digest, Source, digest_of, plane_of
from russet.weights.stores import Store, StoreError
from russet.weights.threads import split_across_threads

log = logging.getLogger(__name__)

REPAIR_INTERVAL = (10.0, 600.0)
"""Least seconds between anchors made on request. It doubles while requests keep coming."""
LAST_TRIES = 3


class Publisher:
    """Three single threads: one encodes, one uploads versions in order, and one uploads later anchors.

    A later anchor repeats a version that a delta has already delivered, so the head does not wait for it.
    """

    def __init__(
        self,
        store: Store,
        config: WeightsSection,
        scratch: Path,
        patience: float,
        announce: Callable[[int, list[StoredObject]], None],
        fail: Callable[[str], None],
        above: int = -1,
    ) -> None:
        self._store, self._config, self._scratch, self._patience = store, config, scratch, patience
        self._announce, self._fail = announce, fail
        self._links = chain.from_listing(store.sizes(chain.PREFIX))
        self.version = max([above, *(link.version for link in self._links)])
        """The last version number given out."""
        self._encoder, self._uploader, self._anchorer = (ThreadPoolExecutor(1, "publisher") for _ in range(3))
        self._encoding: Future[None] | None = None
        self._anchoring = threading.Semaphore()
        self._repaired, self._repair_interval = -math.inf, REPAIR_INTERVAL[0]
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._broken = False
        self._head: int | None = None
        self._tensors: dict[str, Bits] = {}
        self._encoded, self._digest = -1, ""

    def publish(self, source: Source) -> int:
        """Start publishing the next version, and return its number. The first is an anchor."""
        self.version += 1
        self._encoding = self._submit(self._encoder, self._encode, source, self.version)
        return self.version

    def wait_until_read(self) -> None:
        """Block until the weights passed to `publish` may be changed again."""
        if self._encoding:
            self._encoding.result()

    def repair(self) -> None:
        """Store an anchor of the newest version, for a worker whose route is broken."""
        since, (shortest, longest) = time.monotonic() - self._repaired, REPAIR_INTERVAL
        if self._head is not None and since > self._repair_interval:
            self._repair_interval = shortest if since > 2 * longest else min(2 * self._repair_interval, longest)
            self._repaired = time.monotonic()
            with suppress(RuntimeError):  # Already closed.
                self._submit(self._encoder, self._add_anchor)

    def close(self) -> bool:
        """Finish the uploads, without waiting out a failing store. Returns whether all went well."""
        self._hurry.set()
        for pool in (self._encoder, self._uploader, self._anchorer):
            pool.shutdown()
        self._tensors = {}
        return not self._broken

    def _encode(self, source: Source, version: int) -> None:
        if not self._tensors:
            self._tensors = dict(
                sorted(itertools.chain(*split_across_threads(source(), list)), key=lambda each: each[0])
            )
            self._encoded, self._digest = version, digest_of(self._tensors)
            self._submit(self._uploader, self._upload, *self._spool_anchor())
            return
        digest, base = Digest(), self._digest
        places = {name: place for place, name in enumerate(sorted(self._tensors))}

        def code(tensors: Iterator[tuple[str, Bits]]) -> DeltaWriter:
            writer = DeltaWriter()
            for name, bits in tensors:
                writer.add(places[name], self._tensors[name].reshape(-1), bits.reshape(-1))
                digest.add(name, bits.shape, bits)
                self._tensors[name] = bits
            return writer

        first, *others = split_across_threads(source(), code)
        self._encoded, self._digest = version, digest.hex()
        delta = first.finish(base, self._digest, plane_of(self._tensors), others)
        link = StoredObject(version=version, digest=self._digest, base=base, bytes=len(delta))
        self._submit(self._uploader, self._upload, link, io.BytesIO(delta))
        with self._lock:
            due = self._head is not None and chain.anchor_due([*self._links, link], self._config.anchor_every)
        if due:
            self._add_anchor()

    def _add_anchor(self) -> None:
        if not self._anchoring.acquire(blocking=False):
            return
        link, file = self._spool_anchor()
        # It waits for its own delta, so that the head never lists a version ahead of itself.
        turn = self._uploader.submit(lambda: None)

        def upload() -> None:
            turn.result()
            self._upload(link, file)
            self._anchoring.release()

        self._submit(self._anchorer, upload)

    def _spool_anchor(self) -> tuple[StoredObject, IO[bytes]]:
        file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115 (the upload closes it)
        shapes = {name: bits.shape for name, bits in self._tensors.items()}
        write_anchor(file, shapes, self._tensors.values(), self._digest)
        file.flush()
        return StoredObject(version=self._encoded, digest=self._digest, bytes=file.tell()), file

    def _upload(self, link: StoredObject, source: IO[bytes]) -> None:
        with source:
            self._put(link.key, source)
        # Upload before moving the head: a worker may ask for the object at once.
        with self._lock:
            links = chain.in_order([*self._links, link])
            old = chain.obsolete(links, self._config.keep_anchors)
            self._links = [each for each in links if each not in old]
            self._head = max(self._head or 0, link.version)
            self._announce(self._head, self._links)
        for each in old:
            with suppress(StoreError):  # The next term lists the store, and tries again.
                self._store.delete(each.key)

    def _put(self, key: str, source: IO[bytes]) -> None:
        deadline, pause, last_tries = time.monotonic() + self._patience, 1.0, LAST_TRIES
        while True:
            try:
                # boto3 closes what it is given, so each try gets its own handle.
                with _reopened(source) as handle:
                    return self._store.put(key, handle)
            except StoreError as error:
                last_tries -= self._hurry.is_set()
                if not last_tries or time.monotonic() > deadline:
                    raise
                log.warning("%s Trying again in %.0f s.", error, pause)
                self._hurry.wait(pause)
                pause = min(2 * pause, 30.0)

    def _submit(self, pool: ThreadPoolExecutor, work: Callable[..., None], *arguments: object) -> Future[None]:
        def guarded() -> None:
            if self._broken:
                return  # A version after a missing one would be of no use to anybody.
            try:
                work(*arguments)
            except Exception as error:
                log.debug("Publishing failed", exc_info=True)
                self._broken = True
                self._fail(
                    f"the weights could not be published. {error if isinstance(error, StoreError) else brief(error)}"
                )

        return pool.submit(guarded)


def _reopened(source: IO[bytes]) -> IO[bytes]:
    if isinstance(source, io.BytesIO):
        return io.BytesIO(source.getvalue())
    handle = os.fdopen(os.dup(source.fileno()), "rb")
    handle.seek(0)
    return handle
