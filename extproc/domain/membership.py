"""Which replicas are alive."""

from collections.abc import Sequence
from typing import Protocol

HEARTBEAT_SECONDS = 0.5
DEAD_AFTER_SECONDS = 3


class Membership(Protocol):
    @property
    def replica(self) -> str:
        """This replica's name."""

    @property
    def peers(self) -> Sequence[str]:
        """The other live replicas. There are none while we have no way to reach them."""
