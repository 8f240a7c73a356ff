"""How replicas talk to each other."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

# Gives each other replica's answer by its name, or None for one that gave none in time.
AskOthers = Callable[[bytes], Awaitable[Mapping[str, bytes | None]]]


class Broadcast(Protocol):
    """One sender's messages arrive in order, at every replica and at the sender too. Any may be lost."""

    async def publish(self, message: bytes) -> None:
        """Never raises because the others are out of reach."""

    async def listen(self, receive: Callable[[bytes], None]) -> None:
        """Runs until cancelled, through outages."""
