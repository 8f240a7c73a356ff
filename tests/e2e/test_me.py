"""What a tenant's key reads of its own tenant, and never of another."""

import asyncio
import time

import pytest

from extproc.domain.ledger import DIMENSIONS, Counts, UsageKey
from extproc.store.database import opened
from extproc.store.ledger import SqlLedger
from testkit.in_process import InProcess
from testkit.stores import sdk, submit
from testkit.tenants import bearer, onboard, signed, tenant

CONFIG = {"auth": "keys", "tenants": [tenant("filed", {"tokens": 50, "per": "day"})]}


@pytest.fixture(scope="module")
def store(new_store):
    return new_store()


@pytest.fixture(scope="module")
def gateway(run_for_module, store):
    return run_for_module(InProcess(CONFIG, store))


def add_usage(store, tenant_id, key_id, requests):
    key = UsageKey(int(time.time()) // 60 * 60, tenant_id, key_id, "chat", "m", "m", "reported", False)

    async def write():
        async with opened(store.driver()) as database:
            await SqlLedger(database).add(key_id, 1, [(key, Counts(requests=requests))])

    asyncio.run(write())


def test_me_names_the_caller_and_its_limits(gateway):
    reply = gateway.api.get("/v1/me", headers=signed("filed"))
    me = reply.json()
    assert (me["tenant"], me["currency"], reply.headers["cache-control"]) == ("filed", "usd", "no-store")
    [limit] = me["limits"]
    assert (limit["kind"], limit["per"], limit["size"], limit["used"]) == ("tokens", "day", 50, 0)
    assert 0 <= limit["resets_at"] - time.time() <= 86400


@pytest.mark.parametrize("path", ["/v1/me", "/v1/me/usage"])
@pytest.mark.parametrize("headers", [{}, bearer("sk-wrong"), {"x-extproc-tenant": "filed"}])
def test_without_a_key_there_is_nothing_to_read(gateway, path, headers):
    assert gateway.api.get(path, headers=headers).status_code == 401


def test_no_filter_or_group_shows_another_tenants_usage(gateway, store):
    (mine, key), (theirs, their_key) = (onboard(gateway.organization) for _ in range(2))
    add_usage(store, mine.id, key.id, requests=3)
    add_usage(store, theirs.id, their_key.id, requests=500)

    def ask(**query):
        return gateway.api.get("/v1/me/usage", params=query, headers=bearer(key.value))

    for query in ({}, {"tenant": mine.id}, {"group_by": list(DIMENSIONS)}):
        reply = ask(**query)
        assert [row["requests"] for row in reply.json()["data"]] == [3] and theirs.id not in reply.text
    assert sum(row["requests"] for row in ask(key_name=their_key.id).json()["data"]) == 0
    assert theirs.id not in ask(tenant=[mine.id, theirs.id], group_by="tenant").text
    for query in ({"tenant": theirs.id}, {"tenant[]": theirs.id}, {"tenant": ""}):
        assert sum(row["requests"] for row in ask(**query).json()["data"]) == 0


def test_a_renamed_tenant_keeps_its_files_and_usage_and_a_namesake_inherits_nothing(gateway, store):
    old, old_key = onboard(gateway.organization, "namesake")
    add_usage(store, old.id, old_key.id, requests=3)
    batch = submit(sdk(gateway.api_address, old_key.value), b"{}\n")
    gateway.organization.projects.update(old.id, name="renamed")
    _, new_key = onboard(gateway.organization, "namesake")

    def seen_by(key):
        usage = gateway.api.get("/v1/me/usage", headers=bearer(key.value)).json()["data"]
        paths = (f"/v1/files/{batch.input_file_id}/content", f"/v1/batches/{batch.id}")
        replies = [gateway.api.get(path, headers=bearer(key.value)) for path in paths]
        return sum(row["requests"] for row in usage), *(reply.status_code for reply in replies)

    assert seen_by(old_key) == (3, 200, 200)
    assert seen_by(new_key) == (0, 404, 404)
