"""How replicas talk to each other."""

from collections.abc import Callable
from typing import Protocol


class Broadcast(Protocol):
    """One sender's messages arrive in order, at every replica and at the sender too. Any may be lost."""

    async def publish(self, message: bytes) -> None:
        """Never raises because the others are out of reach."""

    async def listen(self, receive: Callable[[bytes], None]) -> None:
        """Runs until cancelled, through outages."""
