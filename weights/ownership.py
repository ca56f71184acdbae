"""A lease on a run's store, which keeps apart trainers that share no folder and no Redis.

Each term writes only its own object, and the last by name is the owner, so no write needs to be conditional.
"""

import io
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Literal

from pydantic import BaseModel

from russet.errors import UserError, brief
from russet.weights.stores import Store, StoreError

log = logging.getLogger(__name__)

PREFIX = "terms/"
TAKEN_OVER = "a later trainer has taken over this run"


class _Claim(BaseModel):
    format: Literal[1] = 1
    seconds: float
    """How long a silence shows that its trainer has gone."""
    beat: int = 0
    released: bool = False


class ClaimedStore:
    """A store that refuses to be changed once this trainer's claim has been passed."""

    def __init__(self, store: Store, holder: str) -> None:
        """`holder` stands for one folder on one machine, which its own lock keeps to one trainer."""
        self.inner, self._holder = store, holder
        self._key, self._claim, self._sure_until = "", _Claim(seconds=0), 0.0
        self._on_lost: Callable[[], None] = lambda: None
        self._closing, self._renewing = threading.Event(), threading.Lock()

    def __str__(self) -> str:
        return str(self.inner)

    def get(self, key: str) -> bytes:
        return self.inner.get(key)

    def sizes(self, prefix: str) -> dict[str, int]:
        return self.inner.sizes(prefix)

    def url(self, key: str) -> str:
        return self.inner.url(key)

    def put(self, key: str, source: IO[bytes]) -> None:
        self._make_sure()
        self.inner.put(key, source)

    def delete(self, key: str) -> None:
        self._make_sure()
        self.inner.delete(key)

    def wait_until_free(self) -> int:
        """Returns the last term that claimed the run. It watches for a renewal, and so trusts no clock but its own."""
        if not (key := self._latest()):
            return 0
        first, began = self._read(key), time.monotonic()
        if not first.released and not key.endswith(f"-{self._holder}.json"):
            log.info("A trainer elsewhere had this run. Waiting %.0f s, to be sure that it has gone.", first.seconds)
            while time.monotonic() - began < first.seconds:
                time.sleep(min(1.0, first.seconds / 6))
                if self._latest() != key or ((now := self._read(key)) != first and not now.released):
                    raise UserError("Another trainer is driving this run. Stop that one first, or start a new run.")
        return int(key.removeprefix(PREFIX).partition("-")[0])

    def claim(self, term: int, seconds: float, on_lost: Callable[[], None]) -> None:
        earlier, self._key = self.sizes(PREFIX), f"{PREFIX}{term:08d}-{self._holder}.json"
        self._claim, self._on_lost = _Claim(seconds=seconds), on_lost
        if max(earlier, default="") >= f"{PREFIX}{term:08d}":
            raise UserError("Another trainer has just taken this run. Stop that one first, or start a new run.")
        self._renew()
        for key in earlier:
            self.delete(key)
        threading.Thread(target=self._keep, daemon=True).start()

    def release(self) -> None:
        self._closing.set()
        self._claim.released = True
        with suppress(StoreError):
            self._renew()

    def _keep(self) -> None:
        while not self._closing.wait(self._claim.seconds / 3):
            with suppress(StoreError):
                self._renew()

    def _make_sure(self) -> None:
        # After a stall or a sleep, another trainer may have come and found this one silent.
        if self._key and time.time() > self._sure_until:
            self._renew()

    def _renew(self) -> None:
        with self._renewing:
            began, self._claim.beat = time.time(), self._claim.beat + 1
            self.inner.put(self._key, io.BytesIO(self._claim.model_dump_json().encode()))
            if self._latest() > self._key:
                self._sure_until = 0.0
                self._on_lost()
                raise StoreError(f"{TAKEN_OVER.capitalize()}.")
            self._sure_until = began + 2 * self._claim.seconds / 3

    def _latest(self) -> str:
        return max(self.sizes(PREFIX), default="")

    def _read(self, key: str) -> _Claim:
        try:
            return _Claim.model_validate_json(self.get(key))
        except ValueError as error:
            raise UserError(
                f"The store's {key} cannot be read: {brief(error)}. Use the russet that wrote it."
            ) from error
