"""What a stream needs of its transport, and what the server needs of it."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"

# Serialised ProcessingResponse messages, in order.
Replies = list[bytes]
# Takes a message, or None at the call's end. Gives its replies, and whether it takes the next one too.
Answer = Callable[[bytes | None], tuple[Replies, bool]]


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

    async def relay(self, replies: Replies, answer: Answer) -> Replies:
        """Writes, and then has `answer` take each message until it stops. Gives its last replies, unwritten.

        `answer` may be called from outside the call's task, which spares a message the switch to it.
        """

    async def close(self, replies: Replies, *, failed: bool = False) -> None:
        """Writes the last replies and ends the call. Only clean-up may follow it."""

    async def abort(self) -> None:
        """Fails the call from outside its task, whose read then ends."""


Serve = Callable[[Call], Coroutine[Any, Any, None]]


class Transport(Protocol):
    """A gRPC server of ext_proc and of the health service."""

    async def start(self, host: str, port: int) -> int:
        """Gives the port that was bound. Raises OSError."""

    async def set_health(self, service: str, is_serving: bool) -> None: ...

    async def measure_wait(self) -> float:
        """The seconds that a message now waits inside the transport, where no timer of the loop shows it."""

    def hand_over(self) -> float:
        """Has clients move to new connections, which may lead to another replica.

        Gives the seconds after which the last of them will have been told.
        """

    async def stop(self) -> None:
        """Ends the calls that are left."""
