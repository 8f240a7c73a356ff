"""A small file system of the test's own, which can really be filled."""

import errno
import subprocess
import tempfile
from pathlib import Path

import pytest


class SmallDisk:
    def __init__(self, mebibytes):
        self.path = Path(tempfile.mkdtemp(prefix="extproc-test-"))
        self._filler = self.path / "filler"
        mount = ["mount", "-t", "tmpfs", "-o", f"size={mebibytes}m", "tmpfs", self.path]
        mounted = subprocess.run(mount, capture_output=True, text=True)
        if mounted.returncode:
            self.path.rmdir()
            pytest.skip(f"this user may not mount a tmpfs: {mounted.stderr.strip()}")

    def fill(self):
        """Takes every free byte, as another program on the volume might."""
        with self._filler.open("ab", buffering=0) as filler, pytest.raises(OSError) as full:
            while True:
                filler.write(bytes(65536))
        assert full.value.errno == errno.ENOSPC

    def free(self):
        self._filler.unlink()

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
        self.path.rmdir()
