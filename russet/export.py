"""What users take away from a run: a folder that transformers and mlx-lm load, and the report."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from russet.errors import UserError, brief
from russet.files import replacing
from russet.weights.chain import Link
from russet.weights.downloads import download, download_model_files
from russet.weights.planes import Mismatch
from russet.weights.rebuild import rebuild


@contextmanager
def new_folder(path: Path, replace: bool = False) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only once it is whole."""
    path = path.expanduser().resolve()
    partial = path.with_name(f".{path.name}.partial")
    try:
        if not replace and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} already exists. Give a new or empty folder.")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        if replace:
            shutil.rmtree(path, ignore_errors=True)
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {brief(error)}. Check its free space and permissions.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def save_report(page: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {brief(error)}. Check its free space and permissions.") from error


def export(
    links: Sequence[Link], files: Mapping[str, str], url: Callable[[str], str], version: int | None, out: Path
) -> int:
    """Returns the version written: the one asked for, or the last."""
    if version is None:
        version = max((link.version for link in links), default=0)
    try:
        with new_folder(out) as folder:
            rebuild(links, version, url, folder / "model.safetensors")
            download_model_files(files, lambda key, path: download(url(key), path), folder)
    except Mismatch as error:
        raise UserError(f"Version {version} cannot be exported: {error}. Try another --version.") from error
    return version
