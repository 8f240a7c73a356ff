"""Follows the nesting of JSON that arrives in chunks, without decoding or keeping it."""

import re

MAX_COUNTS_BYTES = 2048
# A reply can echo any number of such keys from its request. Past this many, it is read no further.
MAX_KEYS = 10_000

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_COUNTS_KEY = re.compile(rb'"(?:usage|timings)"\s*+:\s*+\{')
_COUNTS = re.compile(rb'"(usage|timings)"\s*:\s*\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}')


class ObjectEnd:
    """Finds the end of a JSON object that arrives in chunks, by counting the braces outside its strings."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._open_escape = b""

    def is_reached_by(self, chunk: bytes) -> bool:
        unescaped = _ESCAPE.sub(b"", self._open_escape + chunk)
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        pieces = unescaped.split(b'"')
        outside_strings = b"".join(pieces[self.in_string :: 2])
        self.in_string ^= len(pieces) % 2 == 0
        self.depth += outside_strings.count(b"{") - outside_strings.count(b"}")
        return self.depth <= 0


class PassingCounts:
    """Finds the members with a server's counts. Those at another depth may be the client's own, echoed."""

    def __init__(self, depth: int) -> None:
        self.members: dict[bytes, bytes] = {}  # by name; the latest of each
        self._depth = depth
        self._place = ObjectEnd()
        self._unread = b""
        self._keys_left = MAX_KEYS

    def feed(self, chunk: bytes, end: bool = False) -> None:
        if not self._keys_left:
            return
        data = self._unread + chunk
        stop = len(data) if end else max(0, len(data) - MAX_COUNTS_BYTES)
        at = 0
        for key in _COUNTS_KEY.finditer(data):
            if key.start() >= stop or not self._keys_left:
                break
            self._keys_left -= 1
            self._place.is_reached_by(data[at : key.start()])
            at = key.start()
            is_in_place = self._place.depth == self._depth and not self._place.in_string
            if is_in_place and (member := _COUNTS.match(data, at, at + MAX_COUNTS_BYTES)):
                self.members[member[1]] = member[0]
        self._place.is_reached_by(data[at:stop])
        self._unread = data[stop:]

    def as_object(self) -> bytes:
        return b"{%s}" % b",".join(self.members.values())
