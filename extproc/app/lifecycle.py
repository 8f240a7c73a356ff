"""What the sidecar's parts do at start-up, while it runs and at shutdown."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import structlog

from extproc.telemetry import Faults

RESTART_SECONDS = 1

Step = Callable[[], Awaitable[object]]

log = structlog.get_logger()


class Lifecycle:
    """Collects work while the object graph is built. None of it runs before `start`.

    Jobs and shutdown steps end in the reverse of the order in which they were added, so a part outlives
    every part that was built on it.
    """

    def __init__(self, stack: AsyncExitStack, faults: Faults) -> None:
        self.draining = asyncio.Event()  # set on SIGTERM, while open requests finish
        self._stack = stack
        self._faults = faults
        self._start_steps: list[Step] = []
        self._readiness_checks: list[Callable[[], str]] = []
        self._started = asyncio.Event()

    def at_start(self, step: Step) -> None:
        """Adds a step that ends before any job begins. Its exception stops the start."""
        self._start_steps.append(step)

    def at_stop(self, step: Step) -> None:
        self._stack.push_async_callback(step)

    def spawn(self, job: Step) -> None:
        """Adds a job that runs from the start until shutdown, and is begun again if it fails."""
        task = asyncio.create_task(self._supervise(job))

        async def stop() -> None:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        self.at_stop(stop)

    def every(self, seconds: float, action: Callable[[], None]) -> None:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(seconds)
                action()

        self.spawn(repeat)

    def add_readiness_check(self, check: Callable[[], str]) -> None:
        """`check` says why the sidecar is not ready yet, or gives an empty string."""
        self._readiness_checks.append(check)

    def why_unready(self) -> str:
        return next(filter(None, (check() for check in self._readiness_checks)), "")

    async def start(self) -> None:
        for step in self._start_steps:
            await step()
        self._started.set()

    async def _supervise(self, job: Step) -> None:
        await self._started.wait()
        while True:
            try:
                await job()
                return
            except Exception:
                log.exception("a background job failed", job=getattr(job, "__qualname__", job))
                self._faults.internal["background"] += 1
                await asyncio.sleep(RESTART_SECONDS)
