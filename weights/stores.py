"""Where a run's objects live: the interface, the folder store, and choosing a store."""

import io
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Protocol

from russet.errors import UserError, brief
from russet.files.atomic import atomic_write

R2_VARIABLES = ("R2_ACCOUNT_ID", "R2_ACCESS_KEY_ID", "R2_SECRET_ACCESS_KEY", "R2_BUCKET")


class StoreError(UserError):
    """The store did not do what was asked. It may work on another try."""


class Store(Protocol):
    def put(self, key: str, source: IO[bytes]) -> None:
        """Store an object, whole or not at all."""

    def get(self, key: str) -> bytes: ...

    def sizes(self, prefix: str) -> dict[str, int]:
        """The size of each object whose key starts with `prefix`, which ends in a slash."""

    def delete(self, key: str) -> None: ...

    def url(self, key: str) -> str:
        """Where a worker that holds no secret can read the object, for the next 12 hours at least."""


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def __str__(self) -> str:
        return str(self.root)

    def put(self, key: str, source: IO[bytes]) -> None:
        with self._explained("write"):
            (self.root / key).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.root / key) as file:
                shutil.copyfileobj(source, file, 1 << 22)

    def get(self, key: str) -> bytes:
        with self._explained("read"):
            return (self.root / key).read_bytes()

    def sizes(self, prefix: str) -> dict[str, int]:
        with self._explained("list"):
            # `rglob` would read a folder that cannot be opened as an empty one.
            walked = os.walk(self.root / prefix, onerror=_raise_unless_absent)
            paths = (Path(folder, name) for folder, _, names in walked for name in names if not name.startswith("."))
            return {path.relative_to(self.root).as_posix(): path.stat().st_size for path in paths}

    def delete(self, key: str) -> None:
        with self._explained("delete from"):
            (self.root / key).unlink(missing_ok=True)

    def url(self, key: str) -> str:
        return (self.root / key).as_uri()

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot {verb} the store {self.root}: {brief(error)}. Check its path, free space and permissions."
            ) from error


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def default_location(environ: Mapping[str, str] = os.environ) -> str | None:
    """R2 when any of its variables is set, so that a misspelt one is an error and not a silent folder."""
    return "r2://" if any(environ.get(name) for name in R2_VARIABLES) else None


def open_store(location: str, run: str, environ: Mapping[str, str] = os.environ) -> Store:
    """The store of one run. Runs can share a location: each keeps to a folder named by its id."""
    scheme, separator, rest = location.partition("://")
    if not separator or scheme == "file":
        return FolderStore(Path(rest or location).expanduser() / run)
    if scheme not in ("s3", "r2"):
        raise UserError(f"{scheme}:// is not a kind of store. Use s3://BUCKET/PREFIX, r2://BUCKET/PREFIX or a folder.")
    from russet.weights.s3 import open_r2, open_s3  # boto3 is slow to import.

    bucket, _, prefix = rest.partition("/")
    return (open_r2 if scheme == "r2" else open_s3)(bucket, f"{prefix.strip('/')}/{run}/".lstrip("/"), environ)


def check_writable(store: Store) -> None:
    """Prove that the store can be written, listed and cleared."""
    store.put("probe/probe", io.BytesIO(b"russet"))
    store.sizes("probe/")
    store.delete("probe/probe")
