"""`extproc store`."""

import asyncio
import sys
from typing import Annotated

import typer

from extproc.cli.common import option, plain_errors
from extproc.telemetry import configure_logs

app = typer.Typer(help="Look after the stored ledger, files and batches.", no_args_is_help=True)


@app.command()
def move(
    data_dir: Annotated[str, option("data-dir", "The SQLite store. Stop its sidecar first.", "DIR")],
    database: Annotated[str, option("database", "The PostgreSQL database.", "URL")],
) -> None:
    """Copy an SQLite store into PostgreSQL, whole or not at all."""
    from extproc.store import drivers, sqlite_to_postgres

    configure_logs("error", sys.stderr.buffer)
    with plain_errors():
        source = drivers.Sqlite(data_dir, create=False)
        rows = asyncio.run(sqlite_to_postgres.move(source, drivers.Postgres(database)))
    typer.echo(f"Copied {rows['usage']} rows of usage, {rows['files']} files and {rows['batches']} batches.")
    typer.echo(f"{data_dir} is as it was. Start the sidecar with --database, and then delete it.")
