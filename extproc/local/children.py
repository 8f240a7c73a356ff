"""Child processes that cannot outlive `up`."""

import asyncio
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL, Popen

# Asks Linux to kill the child when we die, then becomes the command. `preexec_fn` is unsafe beside threads.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
)


def free_address() -> str:
    """A loopback address with a port that the kernel has just found unused."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Child:
    """A child process. It has a session of its own, so Ctrl-C reaches only us and we order the stopping."""

    def __init__(self, command: list[str], environment: Mapping[str, str] | None = None) -> None:
        if sys.platform == "linux":
            command = [sys.executable, "-S", "-c", _DIE_WITH_PARENT, *command]
        self.process = Popen(command, stdin=DEVNULL, env=environment, start_new_session=True)

    async def exited(self) -> int:
        while self.process.poll() is None:
            await asyncio.sleep(0.05)
        return self.process.returncode

    async def stop(self, patience: float) -> None:
        """Asks it to end, and kills it after `patience` seconds."""
        self.process.terminate()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.exited(), patience)
        finally:
            self.process.kill()
            self.process.wait()
