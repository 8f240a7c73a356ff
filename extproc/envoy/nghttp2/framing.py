"""gRPC's framing, with no I/O: each message follows a flag byte and its length in four more."""

import struct
from enum import IntEnum
from io import BytesIO

from extproc.config.tuning import MIB

# Envoy's buffer bounds a message. This is just over the most that `requests.maxBodyBytes` can be.
MAX_MESSAGE_BYTES = 1025 * MIB

_PREFIX = struct.Struct(">BI")
PREFIX_BYTES = _PREFIX.size


class Status(IntEnum):
    OK = 0
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


class FramingError(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


def prefix_of(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message))


class Deframer:
    """Finds the messages in bytes that are cut anywhere. It holds only what has arrived."""

    __slots__ = ("_message", "_missing", "_prefix")

    def __init__(self) -> None:
        self._prefix = b""  # the start of one that was cut
        self._message = BytesIO()  # likewise. It grows in place, so that no large one is copied at once
        self._missing = 0  # of that message

    @property
    def is_inside_message(self) -> bool:
        return bool(self._prefix or self._missing)

    def feed(self, data: bytes) -> list[bytes]:
        """Gives the messages that this completes. Raises FramingError."""
        size = len(data) - PREFIX_BYTES
        if size >= 0 and not (self._missing or self._prefix) and _PREFIX.unpack_from(data) == (0, size):
            return [data[PREFIX_BYTES:]]  # as nearly every token comes
        if len(data) < self._missing:
            self._missing -= self._message.write(data)
            return []
        return self._feed_any(data)

    def _feed_any(self, data: bytes) -> list[bytes]:
        messages = []
        at = 0
        if self._missing:
            at = self._missing
            self._message.write(data[:at])
            self._missing = 0
            messages.append(self._message.getvalue())
            self._message = BytesIO()
        elif self._prefix:
            data = self._prefix + data
            self._prefix = b""
        size = len(data)
        while size - at >= PREFIX_BYTES:
            flag, length = _PREFIX.unpack_from(data, at)
            if flag:
                raise FramingError(Status.UNIMPLEMENTED, "Compressed messages are not supported.")
            if length > MAX_MESSAGE_BYTES:
                raise FramingError(Status.RESOURCE_EXHAUSTED, f"A message is over {MAX_MESSAGE_BYTES} bytes.")
            start = at + PREFIX_BYTES
            at = start + length
            if at > size:
                self._message.write(data[start:])
                self._missing = at - size
                return messages
            messages.append(data[start:at])
        if at < size:
            self._prefix = data[at:]
        return messages
