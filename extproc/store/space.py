"""Keeps the end of SQLite's volume for the ledger: files and batches stop before they can fill it."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from extproc.config.tuning import MIB
from extproc.domain.values import Refusal
from extproc.store.rows import is_unfinished
from extproc.store.schema import batches

MAX_RESERVE_BYTES = 256 * MIB
# A batch's lines are a second copy of its input, and to change them SQLite writes a third to its log.
COPIES_OF_AN_INPUT = 2


class Space(NamedTuple):
    """The volume that a store is on, in bytes."""

    total: int
    free: int  # what the store can still grow by, its own unused pages included

    @property
    def reserve(self) -> int:
        return min(self.total // 4, MAX_RESERVE_BYTES)

    @property
    def is_too_low_for_results(self) -> bool:
        """Batches that were accepted may use half of the reserve."""
        return self.free < self.reserve // 2


def check_space(db: Connection, space: Space | None) -> None:
    """Raises Refusal if the transaction's writes and the batches yet to be read reach the reserve."""
    if space is None:
        return
    unread = db.scalar(select(func.sum(batches.c.input_size)).where(is_unfinished, batches.c.total == 0))
    if space.free - COPIES_OF_AN_INPUT * (unread or 0) < space.reserve:
        message = "The gateway's storage is full. Delete some files, or ask its operator for more."
        raise Refusal(507, "storage_full", message)
