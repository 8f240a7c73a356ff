"""Lets a very large JSON body take any number of edits for the cost of one."""

import secrets
from collections.abc import Collection

from extproc.formats.jsonbytes import MAX_SMALL_VALUE_BYTES, members


class HollowBody:
    """`shell` is the body with a short mark for each large value of these keys. Raises InvalidJson."""

    def __init__(self, body: bytes, keys: Collection[str]) -> None:
        self._body = body
        self._mark = b'"%s"' % secrets.token_hex().encode()  # which no client can have sent
        self._values: list[memoryview] = []
        view = memoryview(body)
        kept = []
        position = 0
        for member in members(body):
            if member.key in keys and member.end - member.start > MAX_SMALL_VALUE_BYTES:
                kept.append(view[position : member.start])
                self._values.append(view[member.start : member.end])
                position = member.end
        self.shell = self._mark.join([*kept, view[position:]]) if kept else body

    def fill(self, edited: bytes) -> bytes:
        """Puts the values back into the edited shell. Gives the very same body if nothing was edited."""
        if edited is self.shell:
            return self._body
        first, *rest = edited.split(self._mark) if self._values else [edited]
        pieces: list[bytes | memoryview] = [first]
        for value, following in zip(self._values, rest, strict=True):
            pieces += (value, following)
        return b"".join(pieces)
