"""The console's figures: what is unknown or missing is not taken for zero."""

import json
import time
from types import SimpleNamespace

import pytest
from yarl import URL

from extproc.config import LiveConfig, parse_config
from extproc.domain.values import Outcome, Request, Usage
from extproc.fleet.catalog import Catalog
from extproc.fleet.registry import Fleet
from extproc.store.database import opened
from extproc.store.ledger import SqlLedger
from extproc.tenants.directory import TenantDirectory
from extproc.usage.labels import Labels
from extproc.usage.ledger import LedgerEntryBuilder
from extproc.usage.recent import RecentRefusals, RecentUsage
from extproc.web.console_usage import ConsoleUsageApi, RefusalsApi
from testkit.stores import Store


class Replica:
    """`others` maps a name to a replica, or to None for one that does not answer."""

    def __init__(self, ledger=None, **others):
        config = LiveConfig(parse_config(b""))
        tenants = TenantDirectory(config)
        catalog = Catalog(config, Fleet())
        labels = Labels(config, catalog, tenants)
        self._builder = LedgerEntryBuilder(tenants, catalog, labels)
        self._recent = RecentUsage(self._builder, labels)
        self._refusals = RecentRefusals(labels)

        def asking(api):
            async def ask(question):
                return {
                    name: other and await getattr(other, api).answer_replica(question)
                    for name, other in others.items()
                }

            return ask

        self.refusals_api = RefusalsApi(self._refusals, asking("refusals_api"))
        self.api = ConsoleUsageApi(config, tenants, self._recent, self.refusals_api, ledger, asking("api"))

    def settle(self, tenant, model="m", usage=None, batch=False):
        """Without usage it is a refusal. Gives the ledger's entry."""
        request = Request(
            id="r",
            received_at=time.time(),
            method="POST",
            path="/",
            operation="chat",
            dialect="",
            tenant=tenant,
            batch=batch,
        )
        result = "ok" if usage else "rejected"
        outcome = Outcome(request=request, result=result, status=200, model=model, usage=usage)
        self._recent.record(outcome)
        self._refusals.record(outcome)
        return self._builder.entry(outcome)

    async def usage(self, **query):
        request = SimpleNamespace(query=URL().with_query(query).query, transport=object())
        return json.loads((await self.api.usage(request)).body)


@pytest.mark.parametrize("span", ["live", "hour", "day", "month"])
@pytest.mark.parametrize("by", ["model", "tenant"])
async def test_charts_and_totals_agree_and_set_apart_input_of_unknown_caching(tmp_path, span, by):
    async with opened(Store(directory=tmp_path).driver()) as database:
        ledger = SqlLedger(database)
        replica = Replica(ledger)
        entries = [
            replica.settle(f"team-{number}", model, Usage(input=100 + number, cached_input=cached))
            for number in range(7)
            for model, cached in (("tells", 50), ("silent", None))
        ]
        await ledger.add("writer", 1, entries)
        page = await replica.usage(span=span, by=by)
    for part in ("totals", "rows"):
        fields = ("input_tokens", "cached_input_tokens", "cache_unknown_tokens")
        assert [sum(row.get(field, 0) for row in page[part]) for field in fields] == [1442, 350, 721]
    if by == "tenant":
        assert {row["name"] for row in page["rows"]} == {None, *(f"team-{number}" for number in range(2, 7))}


async def test_replicas_add_up_and_a_silent_one_is_named():
    peer = Replica()
    replica = Replica(peer=peer, gone=None)
    for each in (replica, peer):
        each.settle("acme", usage=Usage(input=10))
        each.settle("acme")
    page = await replica.usage(by="tenant")
    [total] = page["totals"]
    assert (total["requests"], total["refusals"]) == (2, 2)
    assert page["replicas_without_usage"] == page["replicas_without_refusals"] == ["gone"]


async def test_the_tries_of_a_batch_line_that_waits_are_no_refusals():
    replica = Replica()
    for is_batch in (True, True, False):
        replica.settle("acme", batch=is_batch)
    assert [total["refusals"] for total in (await replica.usage())["totals"]] == [1]
