"""`extproc usage`."""

import asyncio
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from extproc.cli.common import (
    DEFAULT_ADMIN_URL,
    DEFAULT_GATEWAY_URL,
    AdminToken,
    AdminUrl,
    ApiKey,
    GatewayUrl,
    fail,
    option,
    plain_errors,
    repeatable,
)
from extproc.cli.limit_text import print_use_of_limits
from extproc.cli.tables import printable
from extproc.cli.usage_formats import Report, print_csv, print_json, print_table, scope_of
from extproc.config import LiveConfig, parse_config
from extproc.config.loading import read_file
from extproc.domain.ledger import MINUTE, Period, UsageQuery
from extproc.domain.times import span_seconds, unix_time
from extproc.domain.values import Refusal
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.stored import StoredTenants
from extproc.usage.report import GROUPS_HELP, Reports, are_groups, period_of

_TIME_HELP = "A UTC date or time (2026-03-01), or an age (90m, 12h, 7d)."
_CONFIG_HELP = "When reading a store: the config file, for the currency and its tenants' labels."
_PRINTERS = {"table": print_table, "json": print_json, "csv": print_csv}


def usage(
    context: typer.Context,
    since: Annotated[str, typer.Option(help=_TIME_HELP, metavar="TIME")] = "30d",
    until: Annotated[str | None, typer.Option(help="The end, itself left out.", metavar="TIME")] = None,
    by: Annotated[str, typer.Option(help=f"Group by any of: {GROUPS_HELP}.")] = "tenant,model",
    bucket: Annotated[Period | None, typer.Option(help="Split by time.")] = None,
    tenant: Annotated[list[str] | None, repeatable("--tenant", "Only this tenant, by name or id.")] = None,
    model: Annotated[list[str] | None, repeatable("--model", "Only this served model.")] = None,
    format: Annotated[Literal["table", "json", "csv"], typer.Option(help="How to print it.")] = "table",
    url: GatewayUrl = DEFAULT_GATEWAY_URL,
    api_key: ApiKey = None,
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
    data_dir: Annotated[str | None, option("data-dir", "Read this store, not a sidecar.", "DIR")] = None,
    database: Annotated[str | None, option("database", "Read this database, not a sidecar.", "URL")] = None,
    config: Annotated[Path | None, option("config", _CONFIG_HELP, "FILE")] = None,
) -> None:
    """Show usage and cost from the ledger. With a tenant's key, show its own, and its limits."""
    groups = tuple(dict.fromkeys(by.replace(",", " ").split()))
    if not are_groups(groups):
        fail(f"--by takes a comma-separated list of: {GROUPS_HELP}")
    query = UsageQuery(
        start=_unix_time("--since", since) // MINUTE * MINUTE,
        end=_unix_time("--until", until) if until else int(time.time()) + MINUTE,
        bucket=bucket,
        group_by=groups,
        only={name: values for name, values in (("tenant", tenant), ("model", model)) if values},
    )
    if query.end <= query.start:
        fail("--since must be before --until, and in the past")
    # A key that is only in the environment must not narrow an operator's report.
    is_operator = database or data_dir or admin_token or _source_of(context, "admin_url") != "DEFAULT"
    with plain_errors():
        if api_key and (_source_of(context, "api_key") == "COMMANDLINE" or not is_operator):
            _show_own_usage(query, format, url, api_key)
            return
        if database or data_dir:
            report = asyncio.run(_from_store(query, database, data_dir, config))
        else:
            report = asyncio.run(_from_sidecar(query, f"{admin_url.rstrip('/')}/usage", admin_token))
    _print(report, format)


def _print(report: Report, format: str) -> None:
    """An export of nothing must not pass for an invoice, so it says so as the table does."""
    _PRINTERS[format](report)
    if not report.rows:
        typer.echo(f"No usage {scope_of(report.query)}.", err=format != "table")


def _source_of(context: typer.Context, parameter: str) -> str:
    source = context.get_parameter_source(parameter)
    return source.name if source else ""


def _show_own_usage(query: UsageQuery, format: str, gateway_url: str, key: str) -> None:
    from extproc.cli.http_client import call_for_json

    me_url = gateway_url.rstrip("/").removesuffix("/v1") + "/v1/me"
    me = asyncio.run(call_for_json("GET", me_url, key))
    typer.echo(f"Only the tenant {printable(me['tenant_name'])}, whose key this is.", err=True)
    _print(asyncio.run(_from_sidecar(query, f"{me_url}/usage", key)), format)
    if format == "table":
        print_use_of_limits(me["limits"])


async def _from_store(
    query: UsageQuery, database: str | None, data_dir: str | None, config_file: Path | None
) -> Report:
    from extproc.store.database import opened
    from extproc.store.drivers import driver_for
    from extproc.store.ledger import SqlLedger
    from extproc.store.tenants import SqlTenants
    from extproc.telemetry import configure_logs

    configure_logs("error", sys.stderr.buffer)
    config = parse_config(read_file(config_file) if config_file else b"", source=str(config_file))
    async with opened(driver_for(database, data_dir, only_to_read=True)) as store:
        stored = StoredTenants(SqlTenants(store))
        await stored.refresh()
        reports = Reports(SqlLedger(store), TenantDirectory(LiveConfig(config), stored))
        try:
            rows = list(await reports.rows(reports.resolved(query)))
        except Refusal as refusal:
            raise OSError(refusal.message) from None
    return Report(query, config.currency if config_file else None, rows)


async def _from_sidecar(query: UsageQuery, url: str, token: str | None) -> Report:
    from extproc.cli.http_client import call

    asked = {"start_time": query.start, "end_time": query.end, "group_by": query.group_by, **query.only}
    asked |= {"bucket": query.bucket} if query.bucket else {}
    async with call("GET", url, token, params=asked) as reply:
        answer = await reply.json()
    # A sidecar of release 1 gives neither seconds of audio nor the period.
    rows = [row | period_of(query, row["start_time"]) for row in answer["data"]]
    for row in rows:
        row.setdefault("audio_seconds", 0)
    return Report(query, answer["currency"], rows)


def _unix_time(flag: str, text: str) -> int:
    age = span_seconds(text)
    try:
        return max(0, unix_time(text) if age is None else int(time.time()) - age)
    except ValueError:
        fail(f"cannot read `{text}` for {flag}. {_TIME_HELP}")
