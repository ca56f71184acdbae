"""Public data sets, read in place from a folder beside the checkout."""

import os
from pathlib import Path

import pytest

from tests.support.runs import ROOT


def public(name):
    """Return the path of a public data file under TEST_DATA, or skip the test if it is absent."""
    path = Path(os.environ.get("TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is absent. Set TEST_DATA to the folder that has it.")
    return path
