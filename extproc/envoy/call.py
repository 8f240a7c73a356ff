"""What a stream needs of its transport."""

from typing import Protocol

# Serialised ProcessingResponse messages, in order.
Replies = list[bytes]


class Call(Protocol):
    """One gRPC call, as bytes. A write to a call that Envoy has reset does nothing.

    A method that takes replies empties the list as it writes, so that a large one is freed when it has gone.
    """

    async def read(self) -> bytes | None:
        """The next message, or None at the call's end. It may be cancelled, after which none is read."""

    async def write(self, replies: Replies) -> None:
        """It must not be cancelled: that would break the call."""

    async def write_and_read(self, replies: Replies) -> bytes | None:
        """Both, at less cost than one after the other. It must not be cancelled either."""

    async def close(self, replies: Replies, *, failed: bool = False) -> None:
        """Writes the last replies and ends the call. Only clean-up may follow it."""
