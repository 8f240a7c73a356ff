"""The last minutes of usage, in finer steps than the ledger's, for the console."""

import time
from collections import deque
from typing import Literal

from extproc.domain.ledger import Counts, UsageRow
from extproc.domain.values import Outcome
from extproc.usage.labels import Labels
from extproc.usage.ledger import LedgerEntryBuilder

BUCKET_SECONDS = 4
BUCKETS = 45

Dimension = Literal["model", "tenant"]


class RecentUsage:
    """Usage by model and by tenant, in buckets of when requests ended. Names are capped as labels are."""

    def __init__(self, entry_builder: LedgerEntryBuilder, labels: Labels) -> None:
        self._entry_builder = entry_builder
        self._labels = labels
        self._buckets: deque[tuple[int, dict[tuple[Dimension, str], Counts]]] = deque(maxlen=BUCKETS)

    def record(self, outcome: Outcome) -> None:
        if (entry := self._entry_builder.entry(outcome)) is None:
            return
        usage_key, counts = entry
        start = int(time.time()) // BUCKET_SECONDS * BUCKET_SECONDS
        if not self._buckets or self._buckets[-1][0] != start:
            self._buckets.append((start, {}))
        bucket = self._buckets[-1][1]
        model = self._labels.model(usage_key.model, outcome.usage is not None)
        keys: list[tuple[Dimension, str]] = [
            ("model", model),
            ("tenant", self._labels.tenant(usage_key.tenant)),
        ]
        for key in keys:
            bucket[key] = counts.plus(bucket[key]) if key in bucket else counts

    def rows(self, by: str) -> list[UsageRow]:
        return [
            UsageRow(start, {by: name}, counts)
            for start, bucket in self._buckets
            for (dimension, name), counts in bucket.items()
            if dimension == by
        ]
