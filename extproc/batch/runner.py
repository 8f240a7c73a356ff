"""Leases batches from the store and keeps a job running for each.

A lease only saves work. If two replicas ever run the same line, the store keeps one result and one usage.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from extproc.batch.job import Job
from extproc.batch.sending import Sender
from extproc.config import LiveConfig
from extproc.domain.batches import STOPPING, BatchStore, FileStore
from extproc.domain.storage import StoreUnavailable
from extproc.telemetry import Faults

POLL_SECONDS = 1
MAX_JOBS = 32
MAX_JOBS_OF_A_TENANT = 4
# On top of those, for batches that only need closing.
MAX_STOPPING_JOBS = 8
# How long a blocked batch rests after it has given its place to another.
PAUSE_SECONDS = 30
# At shutdown: for lines in flight to finish, and then for their results to be stored.
FINISH_SECONDS = 2
SAVE_SECONDS = 2


class Runner:
    """Keeps this replica's leases, and takes more while it has room."""

    def __init__(
        self, config: LiveConfig, faults: Faults, files: FileStore, store: BatchStore, sender: Sender
    ) -> None:
        self.jobs: dict[Job, asyncio.Task[None]] = {}
        self._config = config
        self._faults = faults
        self._files = files
        self._store = store
        self._sender = sender
        self._id = os.urandom(12).hex()
        self._woken = asyncio.Event()
        self._giving_way: set[Job] = set()

    def wake(self) -> None:
        self._woken.set()

    async def run(self, is_draining: Callable[[], bool]) -> None:
        while True:
            self._woken.clear()
            if is_draining():
                for job in self.jobs:
                    job.leave(at_once=False)
            with suppress(StoreUnavailable):
                if self.jobs:
                    await self._renew()
                if not is_draining() and len(self.jobs) < MAX_JOBS + MAX_STOPPING_JOBS:
                    await self._claim()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._woken.wait()

    async def close(self) -> None:
        """Stops every job: first gently, then at once. Results in hand are stored if there is time."""
        for at_once, seconds in ((False, FINISH_SECONDS), (True, SAVE_SECONDS)):
            for job in self.jobs:
                job.leave(at_once=at_once)
            if self.jobs:
                await asyncio.wait(self.jobs.values(), timeout=seconds)
        for task in self.jobs.values():
            task.cancel()
        await asyncio.gather(*self.jobs.values(), return_exceptions=True)

    async def _renew(self) -> None:
        jobs = {job.batch.id: job for job in self.jobs}
        for batch in await self._store.renew(self._id, list(jobs)):
            jobs.pop(batch.id).update(batch)
        for taken_over in jobs.values():
            taken_over.leave(at_once=True)

    async def _claim(self) -> None:
        """Leases one more batch if there is room, or if a blocked job can make some."""
        running = Counter(job.batch.tenant for job in self._placed_jobs() if not job.is_blocked)
        busy = [tenant for tenant, count in running.items() if count >= MAX_JOBS_OF_A_TENANT]
        held = [job.batch.id for job in self.jobs]
        if batch := await self._store.claim(self._id, held, busy if running.total() < MAX_JOBS else None):
            job = Job(batch, self._files, self._store, self._sender)
            self.jobs[job] = asyncio.create_task(self._work(job))
            if batch.status not in STOPPING:
                self._make_room_for(batch.tenant)
            self.wake()

    def _placed_jobs(self) -> list[Job]:
        """The jobs that take up one of the replica's places."""
        return [job for job in self.jobs if job not in self._giving_way]

    def _make_room_for(self, tenant: str) -> None:
        """Sends a blocked job away, if the tenant's new one is one too many."""
        crowd = [job for job in self._placed_jobs() if job.batch.tenant == tenant]
        if len(crowd) <= MAX_JOBS_OF_A_TENANT:
            crowd = self._placed_jobs()
            if len(crowd) <= MAX_JOBS:
                return
        blocked = [job for job in crowd if job.is_blocked]
        if blocked:
            newest = max(blocked, key=lambda job: job.batch.id)
            self._giving_way.add(newest)
            newest.leave(at_once=False)

    async def _work(self, job: Job) -> None:
        try:
            await job.run(self._config.current.requests.max_body_bytes)
            pause_seconds = PAUSE_SECONDS if job in self._giving_way else 0
            with suppress(StoreUnavailable):
                await self._store.release(self._id, job.batch.id, pause_seconds)
        except Exception:  # the lease runs out, and the batch is tried again
            self._faults.report("batch")
        finally:
            del self.jobs[job]
            self._giving_way.discard(job)
            self.wake()
