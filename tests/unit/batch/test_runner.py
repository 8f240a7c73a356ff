"""Which batches a replica runs, on a real SQLite store, with a simulated sender."""

import asyncio
import json
import time

import pytest

from extproc.batch import job, results, runner
from extproc.batch.sending import AdmittedLine, Attempt
from extproc.config import LiveConfig
from extproc.config.schema import Config
from extproc.domain.batches import Batch, File, new_id
from extproc.store.batches import SqlBatches
from extproc.store.database import opened
from extproc.store.drivers import Sqlite
from extproc.store.files import SqlFiles
from extproc.telemetry import Faults

ENDPOINT = "/v1/embeddings"
LINE = json.dumps({"custom_id": "1", "method": "POST", "url": ENDPOINT, "body": {"input": "Hi"}}).encode()
QUOTA = 10**6


class Replica:
    """Stands in for the sender too: it turns away the lines of the batches in `spent`."""

    def __init__(self, database):
        self.spent = set()
        self.busy_tries = 0
        self.faults = Faults()
        self.files = SqlFiles(database)
        self.store = SqlBatches(database, keeps_ledger=False)
        self.runner = runner.Runner(LiveConfig(Config()), self.faults, self.files, self.store, self)

    async def place(self, batch, line, avoid):
        if batch.id in self.spent:
            return Attempt(None, retryable=True, retry_after=0.02)
        return AdmittedLine(None, None, None)

    async def send(self, line, admitted, is_cancelled):
        if self.busy_tries:
            self.busy_tries -= 1
            return Attempt(None, retryable=True)
        return Attempt(results.replied(line, 200, "r", b"{}"))

    async def submit(self, tenant, is_spent=False):
        file = File(id=new_id("file-"), tenant=tenant, created_at=0)
        await self.files.append(file, 0, LINE, QUOTA)
        batch = Batch(
            id=new_id("batch_"),
            tenant=tenant,
            key_name="",
            endpoint=ENDPOINT,
            input_file_id=file.id,
            input_size=len(LINE),
            created_at=int(time.time()),
        )
        if is_spent:
            self.spent.add(batch.id)
        await self.store.create(batch, QUOTA)
        return batch

    async def wait_until(self, batch, status):
        async with asyncio.timeout(20):
            while (found := await self.store.find(batch.tenant, batch.id)).status != status:
                await asyncio.sleep(0.01)
        return found


@pytest.fixture
async def replica(tmp_path, monkeypatch):
    for name, value in {"MAX_JOBS": 4, "MAX_JOBS_OF_A_TENANT": 2, "POLL_SECONDS": 0.01}.items():
        monkeypatch.setattr(runner, name, value)
    monkeypatch.setattr(job, "BLOCKED_SECONDS", 0)
    monkeypatch.setattr(job, "FIRST_BACKOFF_SECONDS", 0)
    async with opened(Sqlite(str(tmp_path))) as database:
        replica = Replica(database)
        task = asyncio.create_task(replica.runner.run(lambda: False))
        yield replica
        task.cancel()
        await replica.runner.close()
        assert not replica.faults.internal


@pytest.mark.parametrize("waiting", ["aabbccdd", "zzz"], ids=["of other tenants", "of its own tenant"])
async def test_batches_that_wait_for_a_limit_give_way(replica, waiting):
    for tenant in waiting:
        await replica.submit(tenant, is_spent=True)
    assert (await replica.wait_until(await replica.submit("z"), "completed")).completed == 1
    assert len(replica.runner.jobs) <= runner.MAX_JOBS + 1


async def test_batches_that_gave_way_come_back_and_finish(replica, monkeypatch):
    monkeypatch.setattr(runner, "PAUSE_SECONDS", 1)
    waiting = [await replica.submit("a", is_spent=True) for _ in range(2)]
    await replica.wait_until(await replica.submit("a"), "completed")
    replica.spent.clear()
    for batch in waiting:
        assert (await replica.wait_until(batch, "completed")).completed == 1


async def test_a_batch_that_gave_way_is_cancelled_without_its_pause(replica):
    waiting = [await replica.submit("a", is_spent=True) for _ in range(2)]
    await replica.wait_until(await replica.submit("a"), "completed")
    for batch in waiting:
        await replica.store.cancel(batch.id)
        assert (await replica.wait_until(batch, "cancelled")).cancelled == 1


async def test_a_line_outlasts_more_busy_answers_than_it_has_tries(replica):
    replica.busy_tries = 3 * job.ATTEMPTS
    batch = await replica.wait_until(await replica.submit("a"), "completed")
    assert (batch.completed, batch.failed) == (1, 0)
