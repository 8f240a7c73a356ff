"""Runs an earlier commit's `extproc` as a process, from the repository's history and in this virtualenv.

Up(config, command=release_1())
"""

import atexit
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from testkit.product import EXTPROC
from testkit.programs import ROOT, missing

RELEASE_1 = "8bfd844f31808cb5e057ee454bab98cd155fd711"


class NoSuchCommit(Exception):
    pass


@cache
def tree_at(commit):
    """A folder with that commit's package and chart, which lasts as long as this process."""
    archive = subprocess.run(["git", "archive", commit, "extproc", "deploy"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise NoSuchCommit(f"git cannot read commit {commit}: {archive.stderr.decode().strip()}")
    tree = Path(tempfile.mkdtemp(prefix="extproc-release-"))
    atexit.register(shutil.rmtree, tree)
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    return tree


def command_at(commit):
    # Without PYTHONSAFEPATH, the package in the working directory would come first.
    return ("env", "PYTHONSAFEPATH=1", f"PYTHONPATH={tree_at(commit)}", *EXTPROC)


def release_1():
    """The command that runs release 1, for a test."""
    try:
        return command_at(RELEASE_1)
    except (NoSuchCommit, FileNotFoundError) as error:
        missing(f"release 1 needs the repository's history (`git fetch --unshallow`): {error}")
