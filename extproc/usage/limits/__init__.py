"""Limits on requests, tokens, spend and concurrency, for a tenant, one of its keys, or one model.

Every limit reads a counter, which has what was used in the current window and what open requests hold. A
request is admitted if what it is known to need fits beside both, on all of its counters at once. It then
holds its estimate, and at its end the hold gives way to what it really used.

Counters live in memory. Replicas share them through Valkey, and the ledger restores what neither remembers.
"""

from extproc.usage.limits.limiter import Limiter, LimitStatus
from extproc.usage.limits.reservation import LimitReservation

__all__ = ["LimitReservation", "LimitStatus", "Limiter"]
