"""What users take away from a run: folders that transformers, mlx-lm and peft load, and the report."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from russet.errors import UserError, brief
from russet.files.atomic import atomic_folder, atomic_write
from russet.weights.anchors import open_anchor
from russet.weights.chain import BaseWeights, StoredObject
from russet.weights.downloads import download, download_model_files
from russet.weights.exports import Kind, write_adapter, write_model
from russet.weights.planes import INT8, Bits, Mismatch, WeightFormat, digest_of
from russet.weights.rebuild import rebuild

VERSION = "version"


def save_report(page: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {brief(error)}. Check its free space and permissions.") from error


@dataclass(frozen=True)
class Versions:
    """A run's retained weights, and where to read them."""

    links: Sequence[StoredObject]
    base: BaseWeights | None
    files: Mapping[str, str]
    url: Callable[[str], str]
    form: WeightFormat
    model: str
    revision: str

    @property
    def last(self) -> int:
        return max((link.version for link in self.links), default=0)

    def fetch(self, version: int, scratch: Path, description: Path | None) -> dict[str, Bits]:
        """The version's tensors, mapped from files in `scratch`. With no `description` to fill, no base either."""
        try:
            rebuild(self.links, version, self.url, scratch / VERSION)
            tensors = open_anchor(scratch / VERSION)
            if description:
                download_model_files(self.files, lambda key, path: download(self.url(key), path), description)
            if description and self.form.lora_rank:
                if not self.base:
                    raise Mismatch("the store lacks the base that its adapters go on")
                download(self.url(self.base.key), scratch / "base")
                if digest_of(base := open_anchor(scratch / "base")) != self.base.digest:
                    raise Mismatch("the base does not match its digest")
                tensors = base | tensors
        except Mismatch as error:
            raise UserError(f"Version {version} cannot be read: {error}. Try another --version.") from error
        return tensors

    def export(self, version: int, out: Path, kind: Kind) -> None:
        if kind == "adapter" and not self.form.lora_rank:
            raise UserError("This run trains every weight, so it has no adapter. Leave out --adapter.")
        if kind == "int8" and (self.form.plane != INT8 or self.form.lora_rank):
            raise UserError("--int8 is for a run on the int8g64 plane with no LoRA. Leave it out.")
        with atomic_folder(out) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
            if kind == "adapter":
                write_adapter(folder, self.fetch(version, Path(scratch), None), self.form, self.model, self.revision)
            elif self.form == WeightFormat():
                self.fetch(version, Path(scratch), folder)
                Path(scratch, VERSION).replace(folder / "model.safetensors")  # An anchor is such a model as it is.
            else:
                write_model(folder, self.fetch(version, Path(scratch), folder), self.form, kind)
