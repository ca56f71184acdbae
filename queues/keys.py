"""The names of a run's Redis keys. The braces keep one run in one cluster slot."""

from dataclasses import dataclass

OPERATOR = "operator"
"""The credential of workers that hold the run's own Redis URL."""
RUNS = "russet:runs"
"""Each run in this Redis, scored by the Unix time at which its trainer last wrote."""
LISTED_FOR = 86_400


@dataclass(frozen=True)
class Keys:
    run: str

    def _key(self, name: str) -> str:
        return f"russet:{{{self.run}}}:{name}"

    @property
    def term(self) -> str:
        return self._key("term")

    @property
    def alive(self) -> str:
        """Expires when the trainer stops renewing it."""
        return self._key("alive")

    @property
    def head(self) -> str:
        """A stream of one entry, so that a blocked reader wakes when it changes."""
        return self._key("head")

    @property
    def summary(self) -> str:
        return self._key("summary")

    @property
    def stop(self) -> str:
        return self._key("stop")

    @property
    def inbox(self) -> str:
        return self._key("inbox")

    def reply(self, batch: str) -> str:
        return self._key(f"reply:{batch}")

    @property
    def heartbeats(self) -> str:
        return self._key(f"{OPERATOR}:heartbeats")

    def jobs(self, worker: str) -> str:
        return self._key(f"{OPERATOR}:jobs:{worker}")

    def records(self, worker: str) -> str:
        return self._key(f"{OPERATOR}:records:{worker}")

    def receipts(self, worker: str) -> str:
        return self._key(f"{OPERATOR}:receipts:{worker}")
