"""How `extproc usage` prints a report. Release 1's columns come first, where its readers look for them."""

import csv
import json
import re
import sys
from decimal import Decimal
from typing import NamedTuple

import typer

from extproc.cli.tables import iso_time, print_rich, printable
from extproc.domain.ledger import UsageQuery
from extproc.usage.report import COLUMNS, LABEL_PREFIX, Row

_TIMES = ("start_time", "period_start", "period_end")
_TABLE_HEADINGS = {
    "requests": "requests",
    "input_tokens": "input",
    "cached_input_tokens": "cached",
    "output_tokens": "output",
}


class Report(NamedTuple):
    query: UsageQuery
    currency: str | None  # unknown if a store is read without its config
    rows: list[Row]


def scope_of(query: UsageQuery) -> str:
    """Such as `since 2026-03-01T00:00Z until 2026-04-01T00:00Z, of the tenant search`."""
    filters = (f", of the {name} {' or '.join(map(str, values))}" for name, values in query.only.items())
    return printable(f"since {iso_time(query.start)} until {iso_time(query.end)}{''.join(filters)}")


def print_json(report: Report) -> None:
    typer.echo(json.dumps([row | {"currency": report.currency} for row in report.rows], indent=2))


def print_csv(report: Report) -> None:
    groups = _group_columns(report.query)
    rows = _flattened(report)
    added = ["period_start", "period_end", "currency", *_tenant_columns(report.query, rows)]
    writer = csv.writer(sys.stdout)
    writer.writerow([*groups, *COLUMNS, *added])
    for row in rows:
        writer.writerow([*_cells(row, groups), *(row[column] for column in COLUMNS), *_cells(row, added)])


def print_table(report: Report) -> None:
    from rich import box
    from rich.table import Table

    rows = _flattened(report)
    if not rows:
        return
    groups = _group_columns(report.query)
    added = _tenant_columns(report.query, rows)
    if "tenant_name" in added and all(row.get("tenant_name") in (None, row["tenant"]) for row in rows):
        added.remove("tenant_name")
    title = f"Usage {scope_of(report.query)}" + (f", in {report.currency.upper()}" if report.currency else "")
    table = Table(*groups, title=title, min_width=len(title), box=box.SIMPLE, show_footer=len(rows) > 1)
    has_audio = any(row["audio_seconds"] for row in rows)
    headings = _TABLE_HEADINGS | ({"audio_seconds": "audio s"} if has_audio else {})
    for column, heading in headings.items():
        table.add_column(heading, f"{sum(row[column] for row in rows):,}", justify="right")
    table.add_column("cost", f"{sum(Decimal(row['cost']) for row in rows):,.6f}", justify="right")
    for column in added:
        table.add_column(column)
    for row in rows:
        numbers = [f"{row[column]:,}" for column in headings]
        cost = f"{Decimal(row['cost']):,.6f}"
        table.add_row(*_printable(row, groups), *numbers, cost, *_printable(row, added))
    print_rich(table)


def _group_columns(query: UsageQuery) -> list[str]:
    return ["start_time", *query.group_by] if query.bucket else [*query.group_by]


def _tenant_columns(query: UsageQuery, rows: list[Row]) -> list[str]:
    """The name and the labels of each row's tenant, except those that are groups already."""
    if "tenant" not in query.group_by:
        return []
    labels = {column for row in rows for column in row if column.startswith(LABEL_PREFIX)}
    return [column for column in ("tenant_name", *sorted(labels)) if column not in query.group_by]


def _flattened(report: Report) -> list[Row]:
    """The rows with times as text, and a column for each label."""
    return [
        row
        | {name: iso_time(row[name]) for name in _TIMES}
        | {LABEL_PREFIX + name: value for name, value in row.get("labels", {}).items()}
        | {"currency": report.currency or ""}
        for row in report.rows
    ]


def _cells(row: Row, columns: list[str]) -> list[str]:
    """A spreadsheet would run a text that starts like a formula."""
    return [re.sub(r"^(?=\s*[=+\-@]|[\t\r\n])", "'", str(row.get(column, ""))) for column in columns]


def _printable(row: Row, columns: list[str]) -> list[str]:
    return [printable(str(row.get(column, ""))) for column in columns]
