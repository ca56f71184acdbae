"""The names of a run's Redis keys. The braces keep one run in one cluster slot."""

from dataclasses import dataclass

OPERATOR = "operator"
"""The credential of workers that hold the run's own Redis URL."""
RUNS = "russet:runs"
"""Each run in this Redis, scored by the Unix time at which its trainer last wrote."""
LISTED_FOR = 86_400


def credential_of(worker: str) -> str:
    """An invited worker's id is its invite's name, a dot, and the rest. No other id has a dot."""
    name, dot, _ = worker.partition(".")
    return name if dot else OPERATOR


@dataclass(frozen=True)
class Keys:
    run: str

    def _key(self, name: str) -> str:
        return f"russet:{{{self.run}}}:{name}"

    @property
    def everything(self) -> str:
        return self._key("*")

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

    def of(self, credential: str, name: str) -> str:
        return self._key(f"c:{credential}:{name}")

    def heartbeats(self, credential: str = OPERATOR) -> str:
        return self.of(credential, "heartbeats")

    def account(self, credential: str) -> str:
        return self.of(credential, "account")

    def jobs(self, worker: str) -> str:
        return self.of(credential_of(worker), f"jobs:{worker}")

    def records(self, worker: str) -> str:
        return self.of(credential_of(worker), f"records:{worker}")

    def receipts(self, worker: str) -> str:
        return self.of(credential_of(worker), f"receipts:{worker}")
