"""Turns a recorded stream into the one response that its API would have given unstreamed.

This runs only when someone reads a record. A stream may be cut anywhere, and gives what had come by then.
"""

from collections.abc import Iterator
from contextlib import suppress

from extproc.domain.values import Usage
from extproc.formats import sse
from extproc.formats.dialect import Dialect, Json
from extproc.formats.jsonbytes import InvalidJson, decode

# In a delta these are whole values, however often they are repeated. Any other string is a piece.
_LABELS = ("role", "id", "type", "finish_reason", "stop_reason")


def reassemble(stream: bytes, dialect: Dialect, usage: Usage | None) -> Json | None:
    """None if the stream is not in the API's shape. `usage` is what was metered."""
    reported = usage if usage and usage.source == "reported" else None
    try:
        return dialect.reassemble(_events(stream), reported) or None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return None


def grow(whole: Json, delta: Json) -> None:
    """Adds a delta to what has come so far: strings and lists are extended, and other values replaced."""
    for key, piece in delta.items():
        before = whole.get(key)
        if isinstance(before, dict) and isinstance(piece, dict):
            grow(before, piece)
        elif before and piece and isinstance(piece, str | list) and key not in _LABELS:
            whole[key] = before if key == "name" and piece == before else before + piece
        elif piece or before is None:
            whole[key] = piece


def overlay(whole: Json, later: Json) -> None:
    """Replaces members, except that a null erases nothing."""
    whole.update({key: value for key, value in later.items() if value is not None or key not in whole})


def _events(stream: bytes) -> Iterator[Json]:
    for event in sse.split_events(stream):
        with suppress(InvalidJson):
            yield decode(sse.event_data(event), Json)
