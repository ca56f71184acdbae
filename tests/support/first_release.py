"""Release 0.1.0's source, taken from the repository's history, so that tests can run its trainer and workers."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT

COMMIT = "13dc6ef"


def unpack(folder):
    """Unpack the release into `folder`, and return the variables that make `russet` and `rq` import it.

    Skips the test outside a git checkout that has the commit.
    """
    if not shutil.which("git"):
        pytest.skip("Release 0.1.0 is taken from the repository's history, and git is not on PATH.")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"Release 0.1.0 is commit {COMMIT}, which this checkout lacks. Test a full git clone.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tree:
        tree.extractall(folder, filter="data")

    variables = {"PYTHONPATH": str(folder)}
    code = "import russet.queues; print(russet.queues.__file__)"
    imported = subprocess.check_output([sys.executable, "-P", "-c", code], env=os.environ | variables, text=True)
    assert Path(imported.strip()).is_relative_to(folder), f"{imported} shadows the release in {folder}"
    return variables
