"""What the console shows and the ledger lacks: the last minutes in fine steps, and refusals."""

import time
from collections import Counter, deque
from typing import Literal, NamedTuple

from extproc.domain.ledger import DAY, HOUR, MINUTE, Counts, UsageRow
from extproc.domain.values import Outcome
from extproc.usage.labels import Labels
from extproc.usage.ledger import LedgerEntryBuilder

Dimension = Literal["model", "tenant"]


class Span(NamedTuple):
    """A run of buckets, of which the last holds the present."""

    bucket_seconds: int
    buckets: int

    def bucket_at(self, now: float) -> int:
        return int(now) // self.bucket_seconds * self.bucket_seconds

    def bounds(self, now: float) -> tuple[int, int]:
        end = self.bucket_at(now) + self.bucket_seconds
        return end - self.bucket_seconds * self.buckets, end


LIVE = Span(4, 45)
SPANS = {"live": LIVE, "hour": Span(MINUTE, 60), "day": Span(HOUR, 24), "month": Span(DAY, 30)}
# In a live row's group: whether its requests' servers said how much was cached.
CACHE_REPORTED = "cache_reported"


class RecentUsage:
    """Usage by model and by tenant, in buckets of when requests ended. Names are capped as labels are."""

    def __init__(self, entry_builder: LedgerEntryBuilder, labels: Labels) -> None:
        self._entry_builder = entry_builder
        self._labels = labels
        self._buckets: deque[tuple[int, dict[tuple[Dimension, str, bool], Counts]]] = deque(
            maxlen=LIVE.buckets
        )

    def record(self, outcome: Outcome) -> None:
        if (entry := self._entry_builder.entry(outcome)) is None:
            return
        usage_key, counts = entry
        start = LIVE.bucket_at(time.time())
        if not self._buckets or self._buckets[-1][0] != start:
            self._buckets.append((start, {}))
        bucket = self._buckets[-1][1]
        model = self._labels.model(usage_key.model, outcome.usage is not None)
        is_reported = outcome.usage is not None and outcome.usage.cached_input is not None
        keys: list[tuple[Dimension, str, bool]] = [
            ("model", model, is_reported),
            ("tenant", self._labels.tenant(usage_key.tenant), is_reported),
        ]
        for key in keys:
            bucket[key] = counts.plus(bucket[key]) if key in bucket else counts

    def rows(self, by: str) -> list[UsageRow]:
        return [
            UsageRow(start, {by: name, CACHE_REPORTED: is_reported}, counts)
            for start, bucket in self._buckets
            for (dimension, name, is_reported), counts in bucket.items()
            if dimension == by
        ]


class RecentRefusals:
    """Counts the requests that we turned away, in the buckets of every span.

    Batch lines are left out, since one that only waits is turned away every few seconds.
    """

    def __init__(self, labels: Labels) -> None:
        self.since = int(time.time())
        self._labels = labels
        self._buckets: dict[Span, deque[tuple[int, Counter[tuple[Dimension, str]]]]] = {
            span: deque(maxlen=span.buckets) for span in SPANS.values()
        }

    def record(self, outcome: Outcome) -> None:
        if outcome.result != "rejected" or outcome.request.batch:
            return
        model = self._labels.model(outcome.model, was_served=False)
        tenant = self._labels.tenant(outcome.request.tenant)
        now = time.time()
        for span, buckets in self._buckets.items():
            start = span.bucket_at(now)
            if not buckets or buckets[-1][0] != start:
                buckets.append((start, Counter()))
            counts = buckets[-1][1]
            counts["model", model] += 1
            counts["tenant", tenant] += 1

    def totals(self, span: Span, by: str) -> Counter[str]:
        first, _ = span.bounds(time.time())
        totals: Counter[str] = Counter()
        for start, counts in self._buckets[span]:
            if start >= first:
                totals.update({name: count for (dimension, name), count in counts.items() if dimension == by})
        return totals
