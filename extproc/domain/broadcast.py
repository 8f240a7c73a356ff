"""How a replica asks the others."""

from collections.abc import Awaitable, Callable, Mapping

# Gives each other replica's answer by its name, or None for one that gave none in time.
AskOthers = Callable[[bytes], Awaitable[Mapping[str, bytes | None]]]


async def ask_nobody(_question: bytes) -> Mapping[str, bytes | None]:
    """The `AskOthers` of a replica that runs alone."""
    return {}
