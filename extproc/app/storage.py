"""Wires the store, the ledger and batches."""

from extproc.app.parts import Parts


async def attach(parts: Parts) -> None:
    """Nothing is stored yet."""
