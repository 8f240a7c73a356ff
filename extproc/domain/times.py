"""Times and spans as people write them."""

import re
from datetime import UTC, datetime

from extproc.domain.ledger import DAY, HOUR, MINUTE

_UNITS = {"m": MINUTE, "h": HOUR, "d": DAY}


def unix_time(text: str) -> int:
    """An ISO date or time, in UTC unless it has an offset. Raises ValueError."""
    moment = datetime.fromisoformat(text)
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def span_seconds(text: str) -> int | None:
    """A span such as 90m, 12h or 7d. None for anything else."""
    span = re.fullmatch(r"(\d{1,9})([mhd])", text)
    return int(span[1]) * _UNITS[span[2]] if span else None
