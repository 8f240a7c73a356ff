"""The usage ledger, as those who read it see it."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class Totals(NamedTuple):
    requests: int = 0  # those that were admitted
    tokens: int = 0
    cost: int = 0  # nanos


class Ledger(Protocol):
    async def totals_since(self, start: int) -> Mapping[str, Totals]:
        """Each tenant's stored usage from a Unix time on. Raises OSError if the store is unreachable."""
