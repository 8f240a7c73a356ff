"""Wires the console."""

from extproc.app.parts import Parts


def attach(parts: Parts) -> None:
    """There is no console yet."""
