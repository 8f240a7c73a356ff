"""What every section of the file is made of: its base class, and the types and checks that several share."""

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated

from msgspec import Meta, Struct

DEFAULT_NAME = "default"
MAX_AMOUNT = 10**6

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=30 * 86400)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
# Pool names become Envoy cluster names, file names and header values.
PoolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}\Z")]

# Marks a setting that is read once, at start-up. See `restart.py`.
NEEDS_RESTART = Meta(extra={"needs_restart": True})


class Section(Struct, frozen=True, forbid_unknown_fields=True, rename="camel", dict=True):
    """A mapping of the file. `dict=True` makes room for cached properties."""


def require_unique(what: str, values: Iterable[str]) -> None:
    for value, times in Counter(values).items():
        if times > 1:
            raise ValueError(f"the {what} `{value}` appears {times} times")


def require_one_of(**choices: object) -> None:
    if sum(value is not None for value in choices.values()) != 1:
        raise ValueError("set exactly one of " + ", ".join(f"`{name}`" for name in choices))


def require_amounts(*amounts: Decimal | None) -> None:
    if any(
        amount is not None and not (amount.is_finite() and 0 <= amount <= MAX_AMOUNT) for amount in amounts
    ):
        raise ValueError(f"an amount of money must be between 0 and {MAX_AMOUNT}")
