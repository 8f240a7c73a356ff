"""How commands print lists."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import typer

# Wide enough that nothing is ever cut short.
WIDTH = 10_000

Format = Annotated[Literal["table", "json"], typer.Option(help="How to print it.")]


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str) -> None:
    from rich import box
    from rich.table import Table

    table = Table(*headings, box=box.SIMPLE)
    for row in rows:
        table.add_row(*("" if cell is None else printable(str(cell)) for cell in row))
    print_rich(table if table.rows else if_empty)


def print_rich(table: object) -> None:
    """Every text is printed as it is, never read as markup."""
    from rich.console import Console

    Console(markup=False, emoji=False, highlight=False, width=WIDTH).print(table)


def printable(text: str) -> str:
    """A name must not be able to steer the terminal."""
    return text if text.isprintable() else ascii(text)


def iso_time(unix_time: float | None) -> str:
    return "" if unix_time is None else time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(unix_time))
