"""The process itself: its event loop and its signals."""

import asyncio
import ctypes
import gc
import signal
import sys
from collections.abc import Awaitable, Coroutine
from typing import Any

import uvloop

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MIB = 1024 * 1024


def run(main: Coroutine[Any, Any, None]) -> None:
    # A busy thread holds the interpreter for this long at a time, and the loop waits.
    sys.setswitchinterval(0.001)
    # Requests free their objects by reference count, so frequent collections find next to nothing.
    gc.set_threshold(10_000, 10, 20)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # Or glibc hands each long prompt's buffers back to the kernel, and faults them in again for the next.
        mallopt(_M_MMAP_THRESHOLD, 4 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 32 * _MIB)
        # gRPC's threads allocate what the loop frees, which costs less from one heap than from one each.
        mallopt(_M_ARENA_MAX, 1)
    uvloop.run(main)


class StopSignals:
    """SIGTERM and SIGINT. The first starts the drain, and another cuts it short."""

    def __init__(self) -> None:
        self._received: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._received.put_nowait, None)

    async def wait(self) -> None:
        await self._received.get()

    async def unless_stopped(self, *work: Awaitable[None]) -> bool:
        """Runs until any of the work ends or a signal comes, and says whether it was the work."""
        stopping = asyncio.ensure_future(self.wait())
        tasks = [stopping, *map(asyncio.ensure_future, work)]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for task in done:
            task.result()
        return stopping not in done
