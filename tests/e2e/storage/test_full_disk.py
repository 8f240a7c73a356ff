"""A volume that is really full. The sidecar never restarts; pods are simulated."""

import asyncio
import os
import shutil

import openai
import pytest

from extproc.config.tuning import MIB
from extproc.domain.batches import Batch, Line
from extproc.domain.storage import StoreUnavailable
from extproc.domain.values import Refusal
from extproc.store.batches import SqlBatches
from extproc.store.database import opened
from extproc.store.drivers import Sqlite
from testkit.disks import SmallDisk
from testkit.ledgers import writer_of
from testkit.pods import Pod
from testkit.product import Up, pool
from testkit.services import Postgres
from testkit.stores import Store, infer, sdk, usage_of, wait_until_written
from testkit.waiting import wait_for


@pytest.fixture
def disk(run):
    return run(SmallDisk(64))


def test_uploads_stop_at_the_reserve_deleting_frees_and_a_full_volume_loses_no_usage(run, disk):
    gateway = run(Up({"pools": [pool(run(Pod()))]}, "--data-dir", str(disk.path / "data")))
    client = sdk(gateway.address)
    infer(gateway, 2)
    wait_until_written(gateway)

    disk.fill()
    infer(gateway, 3)
    wait_for(
        lambda: gateway.metric("extproc_database_up") == 0 == gateway.metric("extproc_database_free_bytes")
    )
    assert gateway.metric("extproc_ledger_stalled_seconds") > 0
    assert usage_of(gateway)["requests"] == 2  # it can still be read
    disk.free()

    files = []
    with pytest.raises(openai.APIStatusError) as refused:
        while True:
            files.append(client.files.create(file=("big", os.urandom(4 * MIB)), purpose="user_data"))
    assert (refused.value.status_code, refused.value.code) == (507, "storage_full")
    assert len(files) >= 9 and gateway.metric("extproc_database_reserve_bytes") == 16 * MIB
    infer(gateway, 4)
    wait_until_written(gateway)
    assert usage_of(gateway)["requests"] == 9

    for file in files:
        client.files.delete(file.id)
    wait_for(lambda: shutil.disk_usage(disk.path).free > 48 * MIB, 40)
    assert client.files.create(file=("big", os.urandom(4 * MIB)), purpose="user_data").bytes == 4 * MIB


async def test_batch_needs_room_for_its_lines_and_pauses_before_the_ledger_s_room_is_gone(disk):
    def batch(name, size):
        names = {"tenant": "t", "key_name": "", "endpoint": "", "input_file_id": "f"}
        return Batch(id=name, input_size=size, created_at=0, **names)

    async with opened(Sqlite(str(disk.path))) as database:
        batches = SqlBatches(database, keeps_ledger=True)
        await batches.create(batch("first", 15 * MIB), quota=2**40)
        with pytest.raises(Refusal, match="storage is full"):
            await batches.create(batch("second", 15 * MIB), quota=2**40)
        await batches.add_lines("first", [Line(1, "pending", b"1", b"null", b"{}")])
        await batches.accept("first")
        assert len(await batches.pending("first", b"")) == 1
        (disk.path / "results").write_bytes(bytes(58 * MIB))
        with pytest.raises(StoreUnavailable, match="kept for the ledger"):
            await batches.pending("first", b"")
        await batches.cancel("first")
        assert len(await batches.pending("first", b"")) == 1


async def test_postgres_whose_tables_disk_is_full_takes_no_writes_and_then_takes_them_all(run, disk):
    store = Store(url=run(Postgres()).new_database(disk.path / "tables"))
    async with opened(store.driver()) as database:
        writer, use = writer_of(database)
        disk.fill()
        use(range(600))
        await writer.flush()
        await database.check()
        assert (database.is_up, database.takes_writes, writer.unwritten) == (True, False, 600)
        disk.free()
        await writer.flush()
        assert store.sql("SELECT sum(requests) FROM usage") == [(600,)]
        await asyncio.to_thread(wait_for, lambda: database.takes_writes)
