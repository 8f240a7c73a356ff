"""The ledger on the admin listener: OpenAI's usage and costs API, and a plain report."""

import time
from collections.abc import Callable, Mapping, Sequence

from aiohttp import web

from extproc.config import LiveConfig
from extproc.domain.ledger import DAY, DIMENSIONS, HOUR, MINUTE, Counts, Ledger, UsageQuery, UsageRow
from extproc.domain.values import NANOS_PER_UNIT
from extproc.usage.report import BUCKETS, report_row
from extproc.web import query
from extproc.web.replies import Json, encoded, json_reply

# Each width's seconds, and its default and greatest number of buckets on a page.
_WIDTHS = {"1m": (MINUTE, 60, 1440), "1h": (HOUR, 24, 168), "1d": (DAY, 7, 31)}
_COST_WIDTHS = {"1d": (DAY, 7, 180)}
# OpenAI's names for our dimensions. We have nothing for those with None, so they are always null.
_FIELDS = {"project_id": "tenant", "api_key_id": "key_name", "user_id": None}
_USAGE_FIELDS = _FIELDS | {"model": "model", "batch": "batch", "service_tier": None}
_COST_FIELDS = _FIELDS | {"line_item": "model"}
_EMBEDDINGS = ("embeddings", "rerank")
_COMPLETIONS = ("chat", "text_completion", "responses", "other")


class UsageApi:
    """Reports from the ledger."""

    def __init__(self, config: LiveConfig, ledger: Ledger) -> None:
        self._config = config
        self._ledger = ledger

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/usage", self.report),
            web.get("/v1/organization/usage/completions", self.completions),
            web.get("/v1/organization/usage/embeddings", self.embeddings),
            web.get("/v1/organization/costs", self.costs),
        ]

    async def report(self, request: web.Request) -> web.Response:
        only = {name: _wanted(request, name) for name in DIMENSIONS}
        asked = UsageQuery(
            start=query.integer(request, "start_time", 0),
            end=query.integer(request, "end_time", query.MAX_TIME),
            bucket_seconds=BUCKETS.get(query.choice(request, "bucket", BUCKETS), 0),
            group_by=tuple(query.several(request, "group_by", DIMENSIONS)),
            only={name: values for name, values in only.items() if values},
        )
        rows = await self._ledger.usage(asked)
        currency = self._config.current.currency
        return await json_reply(
            lambda: {"currency": currency, "data": [encoded(report_row(row)) for row in rows]}
        )

    async def completions(self, request: web.Request) -> web.Response:
        def result(counts: Counts) -> Json:
            return {
                "object": "organization.usage.completions.result",
                "num_model_requests": counts.requests,
                "input_tokens": counts.input_tokens,
                "input_cached_tokens": counts.cached_input_tokens,
                "output_tokens": counts.output_tokens,
            }

        return await self._page(request, _WIDTHS, _USAGE_FIELDS, _COMPLETIONS, result)

    async def embeddings(self, request: web.Request) -> web.Response:
        def result(counts: Counts) -> Json:
            return {
                "object": "organization.usage.embeddings.result",
                "num_model_requests": counts.requests,
                "input_tokens": counts.input_tokens,
            }

        return await self._page(request, _WIDTHS, _USAGE_FIELDS, _EMBEDDINGS, result)

    async def costs(self, request: web.Request) -> web.Response:
        def result(counts: Counts) -> Json:
            amount = {"value": counts.cost / NANOS_PER_UNIT, "currency": self._config.current.currency}
            return {"object": "organization.costs.result", "amount": amount}

        return await self._page(request, _COST_WIDTHS, _COST_FIELDS, _COMPLETIONS + _EMBEDDINGS, result)

    async def _page(
        self,
        request: web.Request,
        widths: Mapping[str, tuple[int, int, int]],
        fields: Mapping[str, str | None],
        operations: Sequence[str],
        result: Callable[[Counts], Json],
    ) -> web.Response:
        """One page of buckets in OpenAI's shape. `result` words a group's counts."""
        width, default_limit, max_limit = widths[query.choice(request, "bucket_width", widths, "1d")]
        limit = query.integer(request, "limit", default_limit, 1, max_limit)
        first = query.integer(request, "start_time", None)
        last = query.integer(request, "end_time", max(first, int(time.time())) + 1, low=first + 1)
        start = query.integer(request, "page", first, low=first) // MINUTE * MINUTE
        end = min(last, start - start % width + limit * width)
        only: dict[str, Sequence[str | bool]] = {"operation": operations}
        for field, dimension in fields.items():
            if values := _wanted(request, field if field == "batch" else f"{field}s"):
                only |= {dimension: values} if dimension else {"operation": ()}
        groups = tuple(filter(None, map(fields.get, query.several(request, "group_by", fields))))
        rows = await self._ledger.usage(
            UsageQuery(start=start, end=end, bucket_seconds=width, group_by=groups, only=only)
        )

        def described(row: UsageRow) -> Json:
            return result(row.counts) | {field: row.group.get(name or "") for field, name in fields.items()}

        def page() -> Json:
            buckets: dict[int, Json] = {
                at: {"object": "bucket", "start_time": at, "end_time": at + width, "results": []}
                for at in range(start - start % width, end, width)
            }
            for row in rows:
                buckets[row.start]["results"].append(encoded(described(row)))
            cursor = str(end) if end < last else None
            return {
                "object": "page",
                "data": [*buckets.values()],
                "has_more": end < last,
                "next_page": cursor,
            }

        return await json_reply(page)


def _wanted(request: web.Request, name: str) -> Sequence[str | bool]:
    if name == "batch":
        return [value == "true" for value in query.several(request, name, ("true", "false"))]
    return query.several(request, name)
