"""`extproc doctor`."""

import typer


def register(app: typer.Typer) -> None:
    """Adds no command yet."""
