"""Restoring limits from the ledger, and what requests get meanwhile."""

import asyncio

import pytest

from extproc.usage.limits import restorer
from testkit.limits import Limited, MemoryLedger, config_of, unix
from testkit.tenants import keyed_tenant, tenant

TOKENS = {"tokens": 100, "per": "month"}


@pytest.fixture
def ledger():
    ledger = MemoryLedger()
    ledger.add(tokens=50, requests=3)
    return ledger


async def test_reading_the_ledger_twice_counts_it_once(ledger):
    limited = Limited(TOKENS, stored=ledger)
    await limited.restorer.restore()
    await limited.use(20)
    ledger.add(tokens=20)
    limited.now += restorer.REREAD_SECONDS
    await limited.restorer.restore()
    assert ledger.asked == [(unix("2028-02-01T00:00:00"), None)] * 2
    assert await limited.used() == [70]


async def test_a_request_waits_for_its_limit_to_be_restored(ledger):
    limited = Limited(TOKENS, stored=ledger)
    waiting = asyncio.create_task(limited.refusal(30, 30))
    await asyncio.sleep(0)
    assert not waiting.done()
    await limited.restorer.restore()
    assert (await waiting).headers["x-ratelimit-remaining-tokens"] == "50"


async def test_a_request_waits_only_so_long(ledger, monkeypatch):
    monkeypatch.setattr(restorer, "WAIT_SECONDS", 0)
    assert (await Limited(TOKENS, stored=ledger).refusal(status=503)).code == "limits_not_restored"


async def test_while_the_ledger_is_down_only_limits_that_need_it_are_closed(ledger):
    needing_nothing = [{"concurrent": 1}, TOKENS | {"reportOnly": True}, TOKENS | {"model": "other"}]
    tenants = [tenant("a", TOKENS), tenant("b", *needing_nothing), tenant("c", {"spend": 1, "per": "day"})]
    limited = Limited(tenants=tenants, stored=ledger)
    ledger.is_up = False
    await limited.restorer.restore()
    assert (await limited.refusal(status=503)).headers == {"retry-after": "2"}
    await limited.reserve(tenant="b")
    await limited.reserve(tenant="c", cost=0)
    ledger.is_up = True
    await limited.restorer.restore()
    assert (await limited.reserve()).headers["x-ratelimit-remaining-tokens"] == "30"
    assert not limited.restorer.is_behind


async def test_a_window_that_began_after_the_start_needs_no_ledger(ledger):
    limited = Limited({"requests": 1, "per": "minute"}, stored=ledger)
    ledger.is_up = False
    await limited.restorer.restore()
    await limited.refusal(status=503)
    limited.now += 30
    await limited.use()
    await limited.refusal()


async def test_the_setting_opens_limits_that_are_not_restored(ledger):
    limited = Limited(TOKENS, stored=ledger, ledger={"unrestoredLimits": "admit"})
    assert (await limited.reserve()).headers["x-ratelimit-remaining-tokens"] == "80"


async def test_a_reload_closes_only_new_limits_and_asks_only_about_their_tenants(ledger):
    limited = Limited(tenants=[tenant("a"), tenant("b", TOKENS)], stored=ledger)
    await limited.restorer.restore()
    ledger.is_up = False
    limited.config.replace(config_of(tenants=[tenant("a", TOKENS), tenant("b", TOKENS | {"tokens": 200})]))
    await limited.restorer.restore()
    await limited.refusal(status=503)
    await limited.reserve(tenant="b")
    ledger.is_up = True
    await limited.restorer.restore()
    assert ledger.asked[-1][1] == ["a"]
    assert await limited.used() == [50]


async def test_a_limit_that_comes_back_takes_in_what_was_used_without_it(ledger):
    limited = Limited(tenants=[tenant("a", TOKENS)], stored=ledger)
    await limited.restorer.restore()
    for limits in ((), (TOKENS,)):
        ledger.add(tokens=10)
        limited.config.replace(config_of(tenants=[tenant("a", *limits)]))
        await limited.restorer.restore()
    assert await limited.used() == [70]


async def test_a_change_during_a_reading_is_not_lost(ledger):
    limited = Limited(tenants=[tenant("b", TOKENS)], stored=ledger)
    read = ledger.totals_since

    async def read_and_reload(start, tenants):
        ledger.totals_since = read
        limited.config.replace(config_of(tenants=[tenant("a", TOKENS)]))
        return await read(start, tenants)

    ledger.totals_since = read_and_reload
    await limited.restorer.restore()
    assert limited.restorer.is_behind
    await limited.restorer.restore()
    assert await limited.used() == [50]


async def test_limits_of_keys_and_models_are_restored_by_either_name():
    ledger = MemoryLedger()
    ledger.add(key="ci", model="chat", served="big", tokens=1)
    ledger.add(key="ci", model="chat", served="small", tokens=2)
    ledger.add(key="app", model="big", tokens=4)
    ledger.add("b", key="ci", model="big", tokens=8)
    chat, big = (TOKENS | {"model": model} for model in ("chat", "big"))
    limited = Limited(tenants=[keyed_tenant("a", TOKENS, chat, big, ci=[TOKENS, big], app=[])], stored=ledger)
    await limited.restorer.restore()
    assert await limited.used(key="ci") == [7, 3, 5, 3, 1]
