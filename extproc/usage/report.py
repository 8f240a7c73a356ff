"""The ledger's rows as `GET /usage` and `extproc usage` give them."""

from decimal import Decimal
from typing import Any

from extproc.domain.ledger import DAY, HOUR, MINUTE, Counts, UsageRow
from extproc.domain.values import NANOS_PER_UNIT

BUCKETS = {"minute": MINUTE, "hour": HOUR, "day": DAY}
COLUMNS = [name.replace("micros", "seconds") for name in Counts._fields]


def report_row(row: UsageRow) -> dict[str, Any]:
    return {
        "start_time": row.start,
        **row.group,
        **dict(zip(COLUMNS, row.counts, strict=True)),
        "cost": f"{Decimal(row.counts.cost) / NANOS_PER_UNIT:f}",  # as text, which no reader rounds
        "first_token_seconds": row.counts.first_token_micros / 1e6,
    }
