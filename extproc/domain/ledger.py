"""The usage ledger, as those who read it and those who write it see it."""

import calendar
import time
from collections.abc import Collection, Mapping, Sequence
from operator import add
from typing import Literal, NamedTuple, Protocol, get_args

from msgspec import Struct

MINUTE = 60
HOUR = 3600
DAY = 86400
MAX_TIME = 253_402_300_799  # the end of the year 9999
MAX_REPORT_ROWS = 50_000

Period = Literal["minute", "hour", "day", "month"]
PERIODS: dict[str, Period] = {name: name for name in get_args(Period)}
PERIOD_SECONDS: dict[Period, int] = {"minute": MINUTE, "hour": HOUR, "day": DAY}  # months differ in length


def window(per: Period, at: float) -> tuple[int, int]:
    """The start and end of the UTC window around a Unix time."""
    if per != "month":
        start = int(at) - int(at) % PERIOD_SECONDS[per]
        return start, start + PERIOD_SECONDS[per]
    year, month = time.gmtime(at)[:2]
    start = calendar.timegm((year, month, 1, 0, 0, 0))
    return start, start + calendar.monthrange(year, month)[1] * DAY


class Totals(NamedTuple):
    """The sums that limits are restored from."""

    requests: int = 0  # those that were admitted
    tokens: int = 0
    cost: int = 0  # nanos


class Item(NamedTuple):
    """As much of a row's key as a limit for a key or a model can depend on."""

    tenant: str
    key_name: str
    requested_model: str
    model: str


class UsageKey(NamedTuple):
    """What one row of the ledger is about."""

    minute: int  # the Unix time at which the request's minute of arrival began
    tenant: str
    key_name: str
    operation: str
    requested_model: str
    model: str  # the served model
    source: str  # reported or estimated
    batch: bool


DIMENSIONS = UsageKey._fields[1:]


class Counts(NamedTuple):
    """The sums in one row of the ledger."""

    requests: int = 0  # those that were admitted
    errors: int = 0  # of those, the ones that ended in a client's or a server's error
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cost: int = 0  # nanos
    first_token_micros: int = 0  # the sum over `first_tokens` streams
    first_tokens: int = 0
    audio_seconds: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(add, self, other))


LedgerEntry = tuple[UsageKey, Counts]


class UsageQuery(Struct, frozen=True, kw_only=True):
    """A report on the minutes that begin from `start` up to, but not at, `end`."""

    start: int
    end: int
    bucket: Period | None = None  # None makes one bucket of the whole span
    group_by: tuple[str, ...] = ()  # of DIMENSIONS
    only: Mapping[str, Sequence[str | bool]] = {}  # the values wanted of a dimension


class UsageRow(NamedTuple):
    """One group in one bucket of a report."""

    start: int  # of the bucket
    group: dict[str, str | bool]
    counts: Counts


class Ledger(Protocol):
    """Reads stored usage. Every method raises OSError if the store is unreachable."""

    async def totals_since(self, start: int, tenants: Collection[str] | None = None) -> Mapping[str, Totals]:
        """Each tenant's stored usage from a Unix time on. `tenants` is a few of them, or None for all."""

    async def itemised_totals_since(
        self, start: int, tenants: Collection[str] | None = None
    ) -> Mapping[Item, Totals]:
        """The same usage, by key and model too."""

    async def last_writes_of_others(self) -> Mapping[str, int]:
        """For each other process that has written usage, a number that changes when it writes more."""

    async def usage(self, query: UsageQuery) -> list[UsageRow]:
        """By bucket, then by group; none for an idle bucket. Raises Refusal past MAX_REPORT_ROWS.

        Cancelling it stops the database's work too.
        """


class WritableLedger(Protocol):
    """Adds and expires stored usage."""

    async def add(self, writer: str, sequence: int, entries: Sequence[LedgerEntry], follows: int = 0) -> bool:
        """Adds entries, unless the writer has used `sequence` already. So it is safe to repeat.

        False, with nothing added, if the ledger lacks the writer's earlier write `follows`.
        """

    async def last_write(self, writer: str) -> int:
        """The highest `sequence` that the ledger has of a writer, or 0."""

    async def forget_before(self, time: int) -> bool:
        """Deletes some of the older rows, and says whether there may be more."""

    async def roll_up(self, limit: int) -> bool:
        """Sums some of the minutes before `limit` by day and month, and says whether there may be more."""
