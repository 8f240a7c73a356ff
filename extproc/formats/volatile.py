"""Leaves out of a prompt the bytes that change from turn to turn and never reach the model."""

import re
from collections.abc import Sequence

# Claude Code opens its system prompt with a line that has a hash of the request. vLLM drops the line, and
# llama.cpp blanks the hash. Through a translating proxy, it opens the first message instead.
_ATTRIBUTION = re.compile(rb'"(x-anthropic-billing-header(?:[^"\\]|\\[^n]){0,512}+)(?="|\\n)')
_ATTRIBUTION_WITHIN_BYTES = 128
# A client of Anthropic's API marks its last few blocks, so the marks move on with each turn.
_CACHE_MARK = re.compile(rb'"cache_control"\s*:\s*\{[^{}]{0,128}\}')
_CACHE_MARK_WITHIN_BYTES = 128
_MAX_CACHE_MARKS = 8


def without_volatile_bytes(parts: Sequence[memoryview]) -> list[memoryview]:
    """Takes a prompt's raw JSON values. One that has nothing to drop is read only at its two ends."""
    kept = []
    for part in parts:
        at = part[:_ATTRIBUTION_WITHIN_BYTES].tobytes().find(b'"x-anthropic-billing-header')
        if at >= 0 and (line := _ATTRIBUTION.match(part, at)):
            kept.append(part[: line.start(1)])
            part = part[line.end(1) :]
        if b'"cache_control"' in part[-_CACHE_MARK_WITHIN_BYTES:].tobytes():
            kept += _split_at_cache_marks(part)
        else:
            kept.append(part)
    return kept


def _split_at_cache_marks(part: memoryview) -> list[memoryview]:
    """What is left around the marks, each of which goes with the comma that joins it to its object."""
    text = part.tobytes()
    pieces = []
    end = searched = len(text)
    for _ in range(_MAX_CACHE_MARKS):
        searched = text.rfind(b'"cache_control"', 0, searched)
        if searched < 0:
            break
        if mark := _CACHE_MARK.match(text, searched, end):
            start, stop = mark.span()
            if text.endswith((b",", b", "), 0, start):
                start = text.rindex(b",", 0, start)
            elif text.startswith(b",", stop):
                stop += 2 if text.startswith(b", ", stop) else 1
            pieces.append(part[stop:end])
            end = start
    return [part[:end], *reversed(pieces)]
