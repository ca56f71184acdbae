"""Saving and loading checkpoints. Each is a numbered folder of tensor shards, complete once it has a manifest."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field

from russet.errors import UserError, brief
from russet.files.atomic import atomic_write, fsync_path
from russet.queues.messages import Message, Unreadable
from russet.queues.summary import Score
from russet.weights.downloads import file_digest

if TYPE_CHECKING:  # A run reads the manifest, and starts its workers, before it spends seconds importing torch.
    from torch import Tensor

MANIFEST = "manifest.json"
SHARD_BYTES = 1 << 30
"""The size limit of a shard, which bounds the host memory that saving from a GPU takes."""


class Manifest(Message):
    """All of a checkpoint but its tensors: the run's progress, its prompt ledger, its scores and its list of shards."""

    step: int = 0
    version: int = -1
    ledger: dict[str, Any] = Field(default_factory=dict)
    scores: list[Score] = Field(default_factory=list)
    shards: dict[str, str] = Field(default_factory=dict)
    """Each shard's digest, by file name."""


@dataclass(frozen=True)
class Checkpoint:
    """One complete checkpoint on disk."""

    folder: Path
    manifest: Manifest

    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        """Yield each saved tensor with its name. Raises UserError if a shard is missing or fails its digest."""
        return self._read("pt")

    def arrays(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Like `tensors`, but yield numpy arrays, and so need no torch."""
        return self._read("np")

    def _read(self, framework: str) -> Iterator[tuple[str, Any]]:
        for name, digest in self.manifest.shards.items():
            path = self.folder / name
            if not path.exists() or file_digest(path) != digest:
                raise UserError(
                    f"{path} is missing or damaged. Restore it from a copy, or start again in another --dir."
                )
            with safetensors.safe_open(path, framework) as shard:
                for key in shard.keys():  # noqa: SIM118 (it is not a dict)
                    yield key, shard.get_tensor(key)


class CheckpointFailed(UserError):
    """A new checkpoint could not be written. The previous one is intact."""


class Checkpoints:
    """The folder of a run's checkpoints, which keeps only the newest. Only the training thread saves to it."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def latest(self) -> Checkpoint | None:
        """Return the newest complete checkpoint, or None if there is none."""
        for folder in reversed(self._folders()):
            if (folder / MANIFEST).exists():
                try:
                    return Checkpoint(folder, Manifest.decode((folder / MANIFEST).read_bytes()))
                except Unreadable as error:
                    raise UserError(f"{folder}: {error}. Use the russet that wrote it, or restore a copy.") from error
        return None

    def save(self, manifest: Manifest, write: Callable[[Path], list[dict[str, str] | str]]) -> Checkpoint:
        """Write a new checkpoint, and only then remove the earlier ones. Raises CheckpointFailed.

        `write` is given the new folder. It must call `write_shards` on every rank, and return the results.
        """
        earlier = self._folders()
        for unfinished in (folder for folder in earlier if not (folder / MANIFEST).exists()):
            shutil.rmtree(unfinished)
        number = int(earlier[-1].name) + 1 if earlier else 1
        folder = self._root / f"{number:06d}"
        shards: dict[str, str] = {}
        try:
            folder.mkdir(parents=True)
            for written in write(folder):
                if isinstance(written, str):
                    raise OSError(written)
                shards |= written
            manifest = manifest.model_copy(update={"shards": shards})
            with atomic_write(folder / MANIFEST) as file:
                file.write(manifest.encode())
            fsync_path(self._root)
        except OSError as error:
            _remove(folder)
            raise CheckpointFailed(
                f"The checkpoint at step {manifest.step} could not be written: {brief(error)}. "
                f"The one before is intact. Free some space for {self._root}."
            ) from error
        for old in earlier:
            _remove(old)
        return Checkpoint(folder, manifest)

    def clear(self) -> None:
        """Delete every checkpoint, and their folder."""
        for folder in self._folders():
            _remove(folder)
        shutil.rmtree(self._root, ignore_errors=True)

    def _folders(self) -> list[Path]:
        """Return the numbered folders, complete or not, oldest first."""
        return sorted((path for path in self._root.glob("*") if path.name.isdigit()), key=lambda path: int(path.name))


def _remove(folder: Path) -> None:
    """Delete a checkpoint if the disk allows. Its manifest goes first, so that no part of one can pass for a whole."""
    with suppress(OSError):
        (folder / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)


def write_shards(folder: Path, tensors: Mapping[str, "Tensor"], rank: int = 0) -> dict[str, str] | str:
    """Write one rank's tensors to safetensors files in `folder`, and return each file's digest by name.

    On failure it returns the error's text, since raising would leave the other ranks waiting in a collective.
    """
    from safetensors.torch import save_file

    return _write_files(folder, _split_into_shards(tensors), save_file, rank)


def write_arrays(folder: Path, arrays: dict[str, NDArray[Any]]) -> dict[str, str] | str:
    """Like `write_shards`, for a few numpy arrays that make one shard."""
    return _write_files(folder, [arrays], safetensors.numpy.save_file, rank=0)


def _write_files(
    folder: Path, shards: Iterable[dict[str, Any]], save_file: Callable[[Any, Path], None], rank: int
) -> dict[str, str] | str:
    """Write and sync each shard. Returns their digests by file name, or else the text of the error."""
    digests = {}
    try:
        for index, shard in enumerate(shards):
            path = folder / f"shard-{rank:03d}-{index:04d}.safetensors"
            save_file(shard, path)
            fsync_path(path)
            digests[path.name] = file_digest(path)
    except (OSError, safetensors.SafetensorError) as error:
        return brief(error)
    return digests


def _split_into_shards(tensors: Mapping[str, "Tensor"]) -> Iterator[dict[str, "Tensor"]]:
    """Copy the tensors to the CPU, in groups of at most SHARD_BYTES. A larger tensor gets a group to itself."""
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors.items():
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[key] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield shard
