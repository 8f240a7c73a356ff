"""The commands over the ledger, files and batches."""

import typer


def register(app: typer.Typer) -> None:
    """Adds no command yet."""
