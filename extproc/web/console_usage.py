"""`/console/usage`: every model's or tenant's totals over a span, and the largest few over time."""

import asyncio
import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence

import msgspec
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from extproc.config import LiveConfig
from extproc.domain.broadcast import AskOthers
from extproc.domain.ledger import PERIOD_SECONDS, Counts, Ledger, UsageQuery, UsageRow
from extproc.domain.values import Refusal
from extproc.tenants.directory import TenantDirectory
from extproc.usage.recent import CACHE_REPORTED, LIVE, SPANS, RecentRefusals, RecentUsage, Span
from extproc.web import query
from extproc.web.availability import while_caller_waits
from extproc.web.replies import encoded, json_reply

CHARTED = 5
_BUCKETS = {seconds: period for period, seconds in PERIOD_SECONDS.items()}
_NO_LEDGER = "Longer spans need the ledger. Start with --data-dir or --database, and leave ledger.enabled on."

# The fields of `Counts`, and `cache_unknown_tokens`: input of which nobody said how much was cached.
Figures = Counter[str]
# By a bucket's start and a name. None is for no buckets, and for all names together.
Sums = dict[tuple[int | None, str | None], Figures]
# Takes whether to split by bucket, whether by name, and the only names wanted.
ReadSums = Callable[[bool, bool, Sequence[str] | None], Awaitable[Sums]]


class Refusals(Struct):
    """The refusals in a span, by name. The fields are the wire format between replicas."""

    since: int  # when counting began
    counts: dict[str, int]
    unreachable_replicas: list[str] = []


class RefusalsApi:
    """Adds up every replica's refusals."""

    def __init__(self, refusals: RecentRefusals, ask_others: AskOthers) -> None:
        self._refusals = refusals
        self._ask_others = ask_others

    async def answer_replica(self, question: bytes) -> bytes:
        span, by = msgspec.json.decode(question, type=tuple[Span, str])
        return msgspec.json.encode(Refusals(self._refusals.since, self._refusals.totals(span, by)))

    async def of_all(self, span: Span, by: str) -> Refusals:
        others = await self._ask_others(msgspec.json.encode((span, by)))
        since = self._refusals.since
        counts = self._refusals.totals(span, by)
        for answer in filter(None, others.values()):
            theirs = msgspec.json.decode(answer, type=Refusals)
            since = max(since, theirs.since)
            counts.update(theirs.counts)
        return Refusals(since, counts, [name for name in others if not others[name]])


class ConsoleUsageApi:
    """Reads the live span from the replicas' memory, and the others from the ledger."""

    def __init__(
        self,
        config: LiveConfig,
        tenants: TenantDirectory,
        recent: RecentUsage,
        refusals: RefusalsApi,
        ledger: Ledger | None,
        ask_others: AskOthers,
    ) -> None:
        self._config = config
        self._tenants = tenants
        self._recent = recent
        self._refusals = refusals
        self._ledger = ledger
        self._ask_others = ask_others

    async def answer_replica(self, by: bytes) -> bytes:
        return msgspec.json.encode(self._recent.rows(by.decode()))

    async def usage(self, request: web.Request) -> web.Response:
        span = SPANS[query.choice(request, "span", SPANS, "live")]
        by = query.choice(request, "by", ("model", "tenant"), "model")
        return await while_caller_waits(request, self._report(span, by))

    async def _report(self, span: Span, by: str) -> web.Response:
        start, end = span.bounds(time.time())
        (read, unreachable), refusals = await asyncio.gather(
            self._live_source(by, start) if span is LIVE else self._ledger_source(by, span, start, end),
            self._refusals.of_all(span, by),
        )
        totals = {str(name): figures for (_, name), figures in (await read(False, True, None)).items()}
        charted = heapq.nlargest(CHARTED, totals, key=lambda name: _tokens(totals[name]))
        series = await read(True, True, charted) if charted else {}
        if len(totals) > len(charted):
            series |= _rest_of(await read(True, False, None), series)
        for name, count in refusals.counts.items():
            totals.setdefault(name, Counter())["refusals"] = count

        config = self._config.current

        def title_of(name: str) -> str:
            return self._tenants.name_of(name) if by == "tenant" else name

        return await json_reply(
            lambda: {
                "start": start,
                "end": end,
                "bucket_seconds": span.bucket_seconds,
                "totals": [
                    encoded({"name": name, "title": title_of(name), **totals[name]}) for name in totals
                ],
                "charted": charted,
                "rows": [{"start": at, "name": name, **figures} for (at, name), figures in series.items()],
                "counting_since": refusals.since,
                "replicas_without_usage": unreachable,
                "replicas_without_refusals": refusals.unreachable_replicas,
                "retention_days": config.ledger.retention_days,
                "currency": config.currency,
                "priced": bool(config.prices),
            }
        )

    async def _live_source(self, by: str, start: int) -> tuple[ReadSums, list[str]]:
        """Also names the replicas whose usage is missing."""
        rows = self._recent.rows(by)
        others = await self._ask_others(by.encode())
        for answer in filter(None, others.values()):
            rows += msgspec.json.decode(answer, type=list[UsageRow])

        def sum_up(by_bucket: bool, by_name: bool, names: Sequence[str] | None) -> Sums:
            wanted = [row for row in rows if row.start >= start and (names is None or row.group[by] in names)]
            unknown = (row for row in wanted if not row.group.get(CACHE_REPORTED, True))
            return _summed(wanted, unknown, by_bucket, by if by_name else None)

        async def read(by_bucket: bool, by_name: bool, names: Sequence[str] | None) -> Sums:
            return await asyncio.to_thread(sum_up, by_bucket, by_name, names)

        return read, [name for name in others if not others[name]]

    async def _ledger_source(self, by: str, span: Span, start: int, end: int) -> tuple[ReadSums, list[str]]:
        """The ledger has 0 for "not reported", so a model with no cached token at all counts as unknown."""
        ledger = self._ledger
        if ledger is None:
            raise Refusal(404, "ledger_disabled", _NO_LEDGER)
        whole = UsageQuery(start=start, end=end, group_by=("model",))
        models = await ledger.usage(whole)
        unreported = [row.group["model"] for row in models if _lacks_cached_tokens(row.counts)]

        async def sums(by_bucket: bool, by_name: bool, names: Sequence[str] | None) -> Sums:
            asked = replace(
                whole,
                bucket=_BUCKETS[span.bucket_seconds] if by_bucket else None,
                group_by=(by,) if by_name else (),
                only={} if names is None else {by: names},
            )
            rows = models if asked == whole else await ledger.usage(asked)
            silent = [model for model in unreported if model in asked.only.get("model", (model,))]
            unknown = (
                await ledger.usage(replace(asked, only={**asked.only, "model": silent})) if silent else []
            )
            return await asyncio.to_thread(_summed, rows, unknown, by_bucket, by if by_name else None)

        return sums, []


def _summed(
    rows: Iterable[UsageRow], cache_unknown: Iterable[UsageRow], by_bucket: bool, by: str | None
) -> Sums:
    """`cache_unknown` is a part of the usage in `rows`."""

    def key_of(row: UsageRow) -> tuple[int | None, str | None]:
        return row.start if by_bucket else None, str(row.group[by]) if by else None

    counts: dict[tuple[int | None, str | None], Counts] = defaultdict(Counts)
    for row in rows:
        key = key_of(row)
        counts[key] = counts[key].plus(row.counts)
    sums: Sums = defaultdict(Counter, {key: Counter(each._asdict()) for key, each in counts.items()})
    for row in cache_unknown:
        sums[key_of(row)]["cache_unknown_tokens"] += row.counts.input_tokens
    return sums


def _rest_of(everyone: Sums, named: Sums) -> Sums:
    for (start, _), figures in named.items():
        if (start, None) in everyone:
            everyone[start, None] -= figures
    return everyone


def _tokens(figures: Figures) -> int:
    return figures["input_tokens"] + figures["output_tokens"]


def _lacks_cached_tokens(counts: Counts) -> bool:
    return counts.input_tokens > 0 and counts.cached_input_tokens == 0
