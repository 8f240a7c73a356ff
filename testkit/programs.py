"""Finds what a test needs. Something missing is a skip on a user's machine and a failure under CI."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    folders = (str(ROOT / ".tools/bin"), os.environ["PATH"], "/usr/sbin")
    path = shutil.which(name, path=os.pathsep.join(folders))
    return path or missing(f"{name} is not installed (see `make tools`)")


def outside_data(relative, optional=False):
    """Third-party data that the repository does not hold, under the folder that TEST_DATA_DIR names.

    The absence of `optional` data is a skip even under CI.
    """
    path = Path(os.environ.get("TEST_DATA_DIR", ROOT.parent / "shared/data")) / relative
    if not path.exists():
        (pytest.skip if optional else missing)(f"{path} does not exist (see docs/contributing.md)")
    return path
