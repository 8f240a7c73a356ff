"""The commands over the ledger, files and batches."""

import typer

from extproc.cli import usage


def register(app: typer.Typer) -> None:
    app.command()(usage.usage)
