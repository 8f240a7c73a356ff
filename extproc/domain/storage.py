"""What everything that is stored has in common."""

# Four names make a ledger row's key, and PostgreSQL indexes at most 2,704 bytes.
MAX_NAME_BYTES = 512


class StoreUnavailable(OSError):
    """The database did not answer, or could not do the work. A write may still have been committed."""


def storable(name: str) -> str:
    """A name as both databases take it: PostgreSQL refuses NUL, and both refuse half a surrogate pair."""
    if name.isascii() and "\0" not in name:
        return name[:MAX_NAME_BYTES]
    return name.replace("\0", "\ufffd").encode("utf-8", "replace")[:MAX_NAME_BYTES].decode("utf-8", "ignore")
