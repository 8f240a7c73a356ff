"""Limiters in one process that share their counters through a real Valkey, with the ledger in memory."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from extproc.cluster import limits as valkey_limits
from extproc.cluster.connection import Cluster
from extproc.domain.values import Refusal
from testkit.limits import Limited, MemoryLedger
from testkit.services import Valkey
from testkit.tenants import keyed_tenant

REQUESTS = {"requests": 1000, "per": "month"}


class Replica(Limited):
    """It has no heartbeat of its own, so the test says when it reaches Valkey."""

    def __init__(self, url, ledger, *limits, **settings):
        self.cluster = Cluster(url)
        self.shared = valkey_limits.ValkeyCounters(self.cluster, 2)
        self.ledger = ledger
        super().__init__(*limits, stored=ledger, shared=self.shared, clock=time.time, **settings)

    async def serve(self, requests):
        for _ in range(requests):
            await self.use()
        self.ledger.add(requests=requests)
        await self.caught_up()

    async def connect(self):
        await self.cluster.beat()
        self.shared.publish(self.counters)
        await self.caught_up()

    def cut_off(self):
        self.cluster.is_up = False

    async def caught_up(self):
        """Returns once all that it has counted is in Valkey, or else is old enough to be late."""
        await asyncio.sleep(valkey_limits.PROMPT_REPORT_SECONDS * 1.2)
        await self.used()


@pytest.fixture(scope="module")
def valkey(run_for_module):
    return run_for_module(Valkey())


@pytest.fixture
async def start(valkey, monkeypatch):
    monkeypatch.setattr(valkey_limits, "PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(valkey_limits, "CALL_SECONDS", 10)
    monkeypatch.setattr(valkey_limits, "DEAD_AFTER_SECONDS", 600)
    monkeypatch.setattr(valkey_limits, "PROMPT_REPORT_SECONDS", 0.03)
    ledger = MemoryLedger()
    async with AsyncExitStack() as stack:

        async def start(*limits, connected=True, **settings):
            replica = Replica(valkey.url, ledger, *limits, **settings)
            stack.push_async_callback(replica.cluster.close)
            stack.push_async_callback(replica.cluster.client.flushdb)
            stack.callback(asyncio.create_task(replica.shared.run()).cancel)
            await replica.restorer.restore()
            if connected:
                await replica.connect()
            return replica

        yield start


@pytest.mark.parametrize("is_emptied", [False, True], ids=["Valkey kept its counts", "Valkey is empty"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["old one first", "new one first"])
async def test_a_replica_that_starts_during_an_outage_doubles_nothing(start, is_emptied, order):
    old = await start(REQUESTS)
    await old.serve(50)
    old.cut_off()
    await old.serve(100)
    new = await start(REQUESTS, connected=False)
    if is_emptied:
        await old.cluster.client.flushdb()
    for index in order:
        await (old, new)[index].connect()
    await old.serve(1)
    await new.serve(1)
    assert await old.used() == await new.used() == [152]


async def test_a_replica_that_alone_was_cut_off_doubles_nothing(start):
    first = await start(REQUESTS)
    second = await start(REQUESTS)
    first.cut_off()
    await first.serve(100)
    third = await start(REQUESTS)
    await second.serve(10)
    await first.connect()
    assert [await each.used() for each in (first, second, third)] == [[110]] * 3


async def test_what_replicas_count_in_an_outage_adds_up_after_an_earlier_restoring(start):
    first = await start(REQUESTS)
    first.ledger.add(requests=7)
    second = await start(REQUESTS)
    await first.connect()
    for replica in (first, second):
        replica.cut_off()
        await replica.serve(20)
    await first.cluster.client.flushdb()
    for replica in (first, second):
        await replica.connect()
    assert await first.used() == await second.used() == [47]


async def test_limits_of_a_tenant_a_key_and_a_model_are_taken_together_across_replicas(start):
    team = keyed_tenant(
        "a", {"concurrent": 30}, {"concurrent": 12, "model": "big"}, ci=[{"concurrent": 5}], app=[]
    )
    replicas = [await start(tenants=[team]) for _ in range(2)]

    async def admitted(**fields):
        tries = (replica.reserve(**fields) for replica in replicas * 20)
        outcomes = await asyncio.gather(*tries, return_exceptions=True)
        assert all(isinstance(each, Refusal) or not isinstance(each, Exception) for each in outcomes)
        return [each for each in outcomes if not isinstance(each, Refusal)]

    by_key = await admitted(key="ci", model="big")
    assert len(by_key) == 5
    assert len(await admitted(key="app", model="chat", served="big")) == 7
    assert len(await admitted(key="app", model="small")) == 18
    assert await replicas[0].used(key="ci") == await replicas[1].used(key="ci") == [30, 12, 5]
    for reservation in by_key:
        reservation.cancel()
    await replicas[0].used(key="ci")
    assert await replicas[1].used(key="ci") == [25, 7, 0]


async def test_a_client_that_leaves_while_valkey_is_asked_holds_nothing(start):
    first = await start({"concurrent": 1})
    second = await start({"concurrent": 1})
    for turns in range(1, 12):
        leaving = asyncio.create_task(first.reserve())
        for _ in range(turns):
            await asyncio.sleep(0)
        if not leaving.cancel():
            leaving.result().cancel()
        await asyncio.gather(leaving, return_exceptions=True)
        await first.caught_up()
        assert await second.used() == [0]


async def test_what_open_requests_have_used_on_all_replicas_adds_up_to_an_overrun(start):
    one, other = [await start({"tokens": 10_000, "per": "month"}) for _ in range(2)]
    ours, theirs = [await each.reserve(max_tokens=None) for each in (one, other)]

    async def passed_limit(our_tokens):
        ours.note_running(our_tokens, 0)
        await other.used()
        await one.used()
        return ours.passed_limit()

    theirs.note_running(6000, 0)
    assert await passed_limit(4400) is None
    assert (await passed_limit(5400))[1] == 10_000
    other.settle(theirs, 5000)
    assert await passed_limit(5400) is None
