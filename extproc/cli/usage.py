"""`extproc usage`."""

import asyncio
import csv
import json
import re
import sys
import time
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import typer

from extproc.cli.common import DEFAULT_ADMIN_URL, AdminToken, AdminUrl, fail, option, plain_errors
from extproc.domain.ledger import DAY, DIMENSIONS, HOUR, MINUTE, UsageQuery
from extproc.domain.values import Refusal
from extproc.usage.report import BUCKETS, COLUMNS, report_row

Row = dict[str, Any]

_UNITS = {"m": MINUTE, "h": HOUR, "d": DAY}
_TIME_HELP = "A UTC date or time (2026-03-01), or an age (90m, 12h, 7d)."
_TABLE_HEADINGS = {
    "requests": "requests",
    "input_tokens": "input",
    "cached_input_tokens": "cached",
    "output_tokens": "output",
}


def usage(
    since: Annotated[str, typer.Option(help=_TIME_HELP, metavar="TIME")] = "30d",
    until: Annotated[str | None, typer.Option(help="The end, itself left out.", metavar="TIME")] = None,
    by: Annotated[str, typer.Option(help=f"Group by any of: {', '.join(DIMENSIONS)}.")] = "tenant,model",
    bucket: Annotated[Literal["minute", "hour", "day"] | None, typer.Option(help="Split by time.")] = None,
    tenant: Annotated[list[str] | None, typer.Option(help="Only this tenant. Repeatable.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Only this served model. Repeatable.")] = None,
    format: Annotated[Literal["table", "json", "csv"], typer.Option(help="How to print it.")] = "table",
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
    data_dir: Annotated[str | None, option("data-dir", "Read this store, not a sidecar.", "DIR")] = None,
    database: Annotated[str | None, option("database", "Read this database, not a sidecar.", "URL")] = None,
) -> None:
    """Show usage and cost from the ledger."""
    groups = tuple(dict.fromkeys(by.replace(",", " ").split()))
    if not set(groups) <= set(DIMENSIONS):
        fail(f"--by takes a comma-separated list of: {', '.join(DIMENSIONS)}")
    query = UsageQuery(
        start=_unix_time("--since", since) // MINUTE * MINUTE,
        end=_unix_time("--until", until) if until else int(time.time()) + MINUTE,
        bucket_seconds=BUCKETS.get(bucket or "", 0),
        group_by=groups,
        only={name: values for name, values in (("tenant", tenant), ("model", model)) if values},
    )
    if query.end <= query.start:
        fail("--since must be before --until, and in the past")
    with plain_errors():
        if database or data_dir:
            rows = asyncio.run(_from_store(query, database, data_dir))
        else:
            rows = asyncio.run(_from_sidecar(query, bucket, admin_url, admin_token))
    if format == "json":
        typer.echo(json.dumps(rows, indent=2))
        return
    for row in rows:
        row["start_time"] = _iso(row["start_time"])
    names = ["start_time", *groups] if bucket else [*groups]
    if format == "csv":
        _print_csv(rows, names)
    else:
        _print_table(rows, names, f"since {_iso(query.start)}")


async def _from_store(query: UsageQuery, database: str | None, data_dir: str | None) -> list[Row]:
    from extproc.store.database import opened
    from extproc.store.drivers import driver_for
    from extproc.store.ledger import SqlLedger
    from extproc.telemetry import configure_logs

    configure_logs("error", sys.stderr.buffer)
    async with opened(driver_for(database, data_dir, create=False)) as store:
        try:
            return [report_row(row) for row in await SqlLedger(store).usage(query)]
        except Refusal as refusal:
            raise OSError(refusal.message) from None


async def _from_sidecar(query: UsageQuery, bucket: str | None, url: str, token: str | None) -> list[Row]:
    from extproc.cli.http_client import call

    asked = {"start_time": query.start, "end_time": query.end, "group_by": query.group_by, **query.only}
    asked |= {"bucket": bucket} if bucket else {}
    async with call("GET", f"{url.rstrip('/')}/usage", token, params=asked) as reply:
        return list((await reply.json())["data"])


def _unix_time(flag: str, text: str) -> int:
    if age := re.fullmatch(r"(\d{1,9})([mhd])", text):
        return max(0, int(time.time()) - int(age[1]) * _UNITS[age[2]])
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        fail(f"cannot read `{text}` for {flag}. {_TIME_HELP}")
    return max(0, int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()))


def _iso(unix_time: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(unix_time))


def _print_csv(rows: list[Row], names: list[str]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow([*names, *COLUMNS])
    for row in rows:
        # A spreadsheet would run a name that starts like a formula.
        texts = [re.sub(r"^(?=\s*[=+\-@]|[\t\r\n])", "'", str(row[name])) for name in names]
        writer.writerow([*texts, *(row[column] for column in COLUMNS)])


def _print_table(rows: list[Row], names: list[str], span: str) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    if not rows:
        typer.echo(f"No usage {span}.")
        return
    table = Table(*names, title=f"Usage {span}", box=box.SIMPLE, show_footer=len(rows) > 1)
    for column, heading in _TABLE_HEADINGS.items():
        table.add_column(heading, f"{sum(row[column] for row in rows):,}", justify="right")
    table.add_column("cost", f"{sum(Decimal(row['cost']) for row in rows):,.6f}", justify="right")
    for row in rows:
        texts = [text if (text := str(row[name])).isprintable() else ascii(text) for name in names]
        numbers = [f"{row[column]:,}" for column in _TABLE_HEADINGS]
        table.add_row(*texts, *numbers, f"{Decimal(row['cost']):,.6f}")
    # Wide enough that no number is ever cut short.
    Console(markup=False, emoji=False, highlight=False, width=4000).print(table)
