"""Server-sent events, framed on bytes: lines end in LF, CRLF or CR and nothing else."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator

MAX_EVENT_BYTES = 8 * 1024 * 1024

# A blank line, in each kind of line ending.
_EVENT_ENDS = (b"\n\n", b"\n\r\n", b"\r\r")
_EVENT = re.compile(rb"[\r\n]*+(?:[^\r\n]++(?:\r\n|\r|\n)?+)*+(?:\r\n|\r|\n)?+")
_DATA_LINE = re.compile(rb"(?<![^\r\n])data: ?([^\r\n]*)")
_NAME_LINE = re.compile(rb"(?<![^\r\n])event: ?([^\r\n]*)")


class Framer:
    """Cuts a byte stream at the end of its last whole event, and keeps the rest for the next chunk."""

    def __init__(self) -> None:
        self._tail = bytearray()
        self._oversize = False

    def feed(self, chunk: bytes) -> bytes:
        """The events that this chunk completes."""
        tail = self._tail
        if not tail and chunk.endswith(b"\n\n"):
            self._oversize = False
            return chunk
        searched = max(0, len(tail) - 2)
        tail += chunk
        ends = (at + len(mark) for mark in _EVENT_ENDS if (at := tail.rfind(mark, searched)) >= 0)
        if end := max(ends, default=0):
            self._oversize = False
        whole = bytes(tail[:end])
        del tail[:end]
        return whole

    def spill(self) -> bytes:
        """Gives up on an event past the size limit: its bytes come out here, unread, until it ends."""
        if len(self._tail) > MAX_EVENT_BYTES:
            self._oversize = True
        return self.flush() if self._oversize else b""

    def flush(self) -> bytes:
        rest = bytes(self._tail)
        self._tail.clear()
        return rest


def split_events(whole: bytes) -> Iterator[bytes]:
    """Each event with its ending and any blank lines before it, so that joining them gives the same bytes."""
    return (match[0] for match in _EVENT.finditer(whole) if match[0])


def without_event(event: bytes) -> bytes:
    """What stays when an event is taken out: the blank lines before it."""
    return event[: len(event) - len(event.lstrip(b"\r\n"))]


def event_data(event: bytes) -> bytes:
    if event.startswith(b"data: ") and event.find(b"\n") == len(event) - 2 and b"\r" not in event:
        return event[6:-2]
    return b"\n".join(_DATA_LINE.findall(event.removeprefix(BOM_UTF8)))


def event_name(event: bytes) -> bytes:
    match = _NAME_LINE.search(event.removeprefix(BOM_UTF8))
    return match[1] if match else b""


def with_data(event: bytes, old: bytes, new: bytes) -> bytes:
    """The event with its data `old` replaced, and its other fields and line endings as they were."""
    if b"\n" not in old:
        return event.replace(old, new, 1)
    lines = iter(new.split(b"\n"))
    return _DATA_LINE.sub(lambda line: line[0][: line.start(1) - line.start()] + next(lines, b""), event)


def encode_event(data: bytes, name: str = "") -> bytes:
    return (b"event: %s\n" % name.encode() if name else b"") + b"data: %s\n\n" % data
