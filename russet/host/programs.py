"""Installing a server program from conda-forge into the user's cache, without root."""

import asyncio
import logging
import shutil
from pathlib import Path

from filelock import FileLock

from russet.errors import UserError, brief
from russet.files.cache import cache_folder

log = logging.getLogger(__name__)


def install(package: str, versions: str, program: str) -> Path:
    """Install a conda-forge package unless it is already cached, and return the path of its executable `program`.

    `versions` is a conda constraint such as `>=7`. Several processes may call this at once.
    """
    spec = package + versions
    prefix = cache_folder() / "programs" / "".join(each if each.isalnum() else "-" for each in spec)
    installed_marker = prefix / "installed"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not installed_marker.exists():
                log.info("Installing %s from conda-forge into %s.", package, prefix)
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(_solve_and_install(spec, prefix))
                installed_marker.touch()
    except Exception as error:
        raise UserError(
            f"Cannot install {package}: {brief(error)}. Install it yourself, with {program} on PATH."
        ) from error
    return prefix / "bin" / program


async def _solve_and_install(spec: str, prefix: Path) -> None:
    """Install the package that `spec` names, and its dependencies, as a conda environment at `prefix`."""
    import rattler  # Imported here because a machine needs it only once.

    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
