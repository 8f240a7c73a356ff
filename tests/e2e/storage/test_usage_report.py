"""Invoices: months, names, labels, the period and the currency, from the API and from the command."""

import asyncio
import csv
import io
import json
from calendar import timegm
from decimal import Decimal

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from typer.testing import CliRunner

from extproc.cli import app
from extproc.config import LiveConfig, parse_config
from extproc.domain.ledger import DAY, Counts, UsageKey
from extproc.store.database import opened
from extproc.store.drivers import Sqlite
from extproc.store.ledger import SqlLedger
from extproc.store.tenants import SqlTenants
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.records import AuditEvent, TenantRecord
from extproc.tenants.stored import StoredTenants
from extproc.web.errors import refusals_as_json
from extproc.web.usage import UsageApi
from testkit.tenants import tenant

JANUARY, FEBRUARY, MARCH = (timegm((2024, month, 1, 0, 0, 0)) for month in (1, 2, 3))
CONFIG = {
    "currency": "eur",
    "tenants": [
        tenant("ads", labels={"costCentre": "4711", "owner": "=1+1"}),
        tenant("maps", labels={"costCentre": "0815"}),
    ],
}
SEARCH = TenantRecord(id="proj_1", name="Search", labels={"costCentre": "4711"}, archived_at=MARCH)
# The minute, the tenant, and the cost in euros.
USAGE = [
    (FEBRUARY - 60, "ads", 1),
    (FEBRUARY, "ads", 2),
    (MARCH - 60, "ads", 4),
    (FEBRUARY, "maps", 8),
    (FEBRUARY, "proj_1", 16),
    (FEBRUARY, "gone", 32),
]
RELEASE_1_COLUMNS = (
    "tenant,model,requests,errors,input_tokens,cached_input_tokens,output_tokens,reasoning_tokens,cost,"
    "first_token_seconds,first_tokens"
)


@pytest.fixture
async def api(tmp_path):
    config_file = tmp_path / "config.yaml"
    config_file.write_text(yaml.safe_dump(CONFIG))
    config = LiveConfig(parse_config(config_file.read_bytes()))
    async with opened(Sqlite(str(tmp_path))) as database:
        ledger = SqlLedger(database)
        entries = [
            (UsageKey(minute, name, "", "chat", "m", "m", "reported", False), Counts(1, cost=euros * 10**9))
            for minute, name, euros in USAGE
        ]
        await ledger.add("w", 1, entries)
        made = AuditEvent(
            id="1",
            type="project.created",
            effective_at=0,
            tenant=SEARCH.id,
            tenant_name=SEARCH.name,
            resource=SEARCH.id,
            address="",
            details={},
        )
        await SqlTenants(database).append(0, [made], [SEARCH])
        stored = StoredTenants(SqlTenants(database))
        await stored.refresh()
        usage = UsageApi(config, ledger, TenantDirectory(config, stored))

        async def own_usage(request):
            return await usage.report_of(request, "ads")

        admin = web.Application(middlewares=[refusals_as_json])
        admin.add_routes([*usage.routes(), web.get("/own", own_usage)])
        async with TestClient(TestServer(admin)) as client:
            yield client


async def rows_of(api, url):
    async with api.get(url) as reply:
        assert reply.status == 200, await reply.text()
        return (await reply.json())["data"]


async def command(*flags):
    month = ("--since", "2024-02-01", "--until", "2024-03-01")
    return (await asyncio.to_thread(CliRunner().invoke, app, ["usage", *month, *map(str, flags)])).output


async def test_month_bucket_follows_the_calendar_and_its_period_is_what_was_asked_for(api):
    rows = await rows_of(api, f"/usage?bucket=month&tenant=ads&start_time={JANUARY + DAY}")
    assert [(row["start_time"], row["period_start"], row["period_end"], row["cost"]) for row in rows] == [
        (JANUARY, JANUARY + DAY, FEBRUARY, "1"),
        (FEBRUARY, FEBRUARY, FEBRUARY + 29 * DAY, "6"),
    ]


async def test_each_tenant_comes_with_its_name_and_labels_even_if_archived_or_gone(api):
    rows = await rows_of(api, "/usage?group_by=tenant")
    assert {row["tenant"]: (row["tenant_name"], row["labels"].get("costCentre")) for row in rows} == {
        "ads": ("ads", "4711"),
        "gone": ("gone", None),
        "maps": ("maps", "0815"),
        "proj_1": ("Search", "4711"),
    }


async def test_an_invoice_is_asked_for_by_the_name_that_the_team_was_given(api, tmp_path):
    for source in (("--admin-url", api.make_url("")), ("--data-dir", tmp_path)):
        rows = json.loads(
            await command(*source, "--tenant", "Search", "--tenant", "gone", "--format", "json")
        )
        assert [(row["tenant"], row["cost"]) for row in rows] == [("gone", "32"), ("proj_1", "16")]


@pytest.mark.parametrize("format", ["table", "csv", "json"])
async def test_a_report_of_nothing_says_so_and_names_its_filter(api, format):
    text = await command("--admin-url", api.make_url(""), "--tenant", "serch", "--format", format)
    assert "No usage since 2024-02-01T00:00Z until 2024-03-01T00:00Z, of the tenant serch." in text


async def test_groups_by_a_label_add_up_to_the_whole(api):
    rows = await rows_of(api, "/usage?group_by=labels.costCentre&group_by=model")
    assert [(row["labels.costCentre"], row["model"], row["cost"]) for row in rows] == [
        ("", "m", "32"),
        ("0815", "m", "8"),
        ("4711", "m", "23"),
    ]
    named = await rows_of(api, "/usage?group_by=tenant_name")
    assert [row["tenant_name"] for row in named] == ["Search", "ads", "gone", "maps"]


@pytest.mark.parametrize(
    "query, cause",
    [
        ("group_by=labels.costCenter", "No tenant has the label `costCenter`"),
        ("group_by=labels", "`group_by`"),
        ("&".join(f"group_by=labels.{number}" for number in range(33)), "up to 32"),
        ("bucket=week", "minute, hour, day, month"),
    ],
)
async def test_bad_group_or_bucket_is_refused_with_the_cause(api, query, cause):
    async with api.get(f"/usage?{query}") as reply:
        assert reply.status == 400 and cause in (await reply.json())["error"]["message"]


@pytest.mark.parametrize(
    "query, cost",
    [
        ("", 7),
        ("tenant=maps", 0),
        ("tenant=Search", 0),
        ("tenant=ads&tenant[]=maps", 7),
        ("group_by=labels.costCentre", 7),
    ],
)
async def test_tenant_reads_only_its_own_usage(api, query, cost):
    assert sum(Decimal(row["cost"]) for row in await rows_of(api, f"/own?{query}")) == cost


async def test_every_format_has_the_period_and_the_currency_after_what_release_1_printed(api):
    sidecar = ("--admin-url", api.make_url(""))
    text = await command(*sidecar, "--format", "csv")
    added = "period_start,period_end,currency,tenant_name,labels.costCentre,labels.owner"
    assert text.splitlines()[0] == f"{RELEASE_1_COLUMNS},audio_seconds,{added}"
    ads, gone, *_ = (list(line.values())[-6:] for line in csv.DictReader(io.StringIO(text)))
    assert ads == ["2024-02-01T00:00Z", "2024-03-01T00:00Z", "eur", "ads", "4711", "'=1+1"]
    assert gone[-3:] == ["gone", "", ""]

    first, *_ = json.loads(await command(*sidecar, "--format", "json"))
    assert ",".join(first).startswith(f"start_time,{RELEASE_1_COLUMNS}")
    assert (first["period_start"], first["period_end"], first["currency"]) == (FEBRUARY, MARCH, "eur")

    table = await command(*sidecar)
    assert "Usage since 2024-02-01T00:00Z until 2024-03-01T00:00Z, in EUR" in table
    assert table.splitlines()[-4].split()[-3:] == ["16.000000", "Search", "4711"]


async def test_store_gives_the_sidecar_s_report_with_the_config_and_guesses_no_currency_without(
    api, tmp_path
):
    flags = ("--by", "labels.costCentre,tenant", "--bucket", "month", "--format", "json")
    direct = await command(*flags, "--data-dir", tmp_path, "--config", tmp_path / "config.yaml")
    assert json.loads(direct) == json.loads(await command(*flags, "--admin-url", api.make_url("")))
    *_, search = json.loads(await command(*flags, "--data-dir", tmp_path))
    assert (search["tenant_name"], search["currency"]) == ("Search", None)
