"""Finding a server program, or installing it for this user from conda-forge."""

import asyncio
import logging
import shutil
from pathlib import Path

from filelock import FileLock

from russet.errors import UserError, brief
from russet.files.cache import cache_folder

log = logging.getLogger(__name__)


def install(package: str, versions: str, program: str) -> Path:
    """The path of `program`, from a package that is installed once into the user's cache."""
    prefix = cache_folder() / "programs" / "".join(each if each.isalnum() else "-" for each in package + versions)
    finished = prefix / "installed"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not finished.exists():
                log.info("Installing %s from conda-forge into %s.", package, prefix)
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(_install(package + versions, prefix))
                finished.touch()
    except Exception as error:
        raise UserError(
            f"Cannot install {package}: {brief(error)}. Install it yourself, with {program} on PATH."
        ) from error
    return prefix / "bin" / program


async def _install(spec: str, prefix: Path) -> None:
    import rattler  # Needed once on a machine.

    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
