"""The ledger on the admin listener: OpenAI's usage and costs API, and a plain report."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from aiohttp import web
from msgspec.structs import replace

from extproc.config import LiveConfig
from extproc.domain.ledger import (
    DIMENSIONS,
    MAX_TIME,
    MINUTE,
    PERIOD_SECONDS,
    PERIODS,
    Counts,
    Ledger,
    Period,
    UsageQuery,
    UsageRow,
)
from extproc.domain.values import NANOS_PER_UNIT
from extproc.formats.apis import BILLED_APIS
from extproc.tenants.directory import TenantDirectory
from extproc.usage.report import GROUPS_HELP, MAX_GROUPS, Reports, are_groups
from extproc.web import query
from extproc.web.availability import while_caller_waits
from extproc.web.replies import Json, encoded, json_reply

# Each width's period, and its default and greatest number of buckets on a page.
Widths = Mapping[str, tuple[Period, int, int]]
_WIDTHS: Widths = {"1m": ("minute", 60, 1440), "1h": ("hour", 24, 168), "1d": ("day", 7, 31)}
_COST_WIDTHS: Widths = {"1d": ("day", 7, 180)}
# OpenAI's names for our dimensions. We have nothing for those with None, so they are always null.
_FIELDS = {"project_id": "tenant", "api_key_id": "key_name", "user_id": None}
_USAGE_FIELDS = _FIELDS | {"model": "model", "batch": "batch", "service_tier": None}
_COST_FIELDS = _FIELDS | {"line_item": "model"}
_PAGING = ("start_time", "end_time", "bucket_width", "limit", "page", "group_by")
# Each operation is on one of OpenAI's usage routes.
_TRANSCRIPTIONS = sorted({api.operation for api in BILLED_APIS if api.dialect.takes_audio})
_EMBEDDINGS = sorted(
    {api.operation for api in BILLED_APIS if not (api.generates_text or api.may_go_uncounted)}
)
_COMPLETIONS = sorted({api.operation for api in BILLED_APIS}.difference(_TRANSCRIPTIONS, _EMBEDDINGS))


class UsageApi:
    """Reports from the ledger."""

    def __init__(self, config: LiveConfig, ledger: Ledger, tenants: TenantDirectory) -> None:
        self._config = config
        self._ledger = ledger
        self._tenants = tenants
        self._reports = Reports(ledger, tenants)
        self._tenants_turn = asyncio.Lock()  # leaves the store's other report thread to the operator

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/usage", self.report),
            web.get("/v1/organization/usage/completions", self.completions),
            web.get("/v1/organization/usage/embeddings", self.embeddings),
            web.get("/v1/organization/usage/audio_transcriptions", self.transcriptions),
            web.get("/v1/organization/costs", self.costs),
        ]

    async def report(self, request: web.Request) -> web.Response:
        asked = self._reports.resolved(_usage_query(request))
        return await while_caller_waits(request, self._report_reply(asked))

    async def report_of(self, request: web.Request, tenant_id: str) -> web.Response:
        """The same report for a tenant's own key. No filter reaches another tenant's usage."""
        asked = _usage_query(request)
        wanted = asked.only.get("tenant", [tenant_id])
        own = [tenant_id] if tenant_id in wanted or self._tenants.name_of(tenant_id) in wanted else []

        async def in_turn() -> web.Response:
            async with self._tenants_turn:
                return await self._report_reply(replace(asked, only={**asked.only, "tenant": own}))

        return await while_caller_waits(request, in_turn())

    async def _report_reply(self, asked: UsageQuery) -> web.Response:
        rows = await self._reports.rows(asked)
        heading = {
            "currency": self._config.current.currency,
            "period_start": asked.start,
            "period_end": asked.end,
        }
        return await json_reply(lambda: heading | {"data": [encoded(row) for row in rows]})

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

    async def transcriptions(self, request: web.Request) -> web.Response:
        def result(counts: Counts) -> Json:
            return {
                "object": "organization.usage.audio_transcriptions.result",
                "num_model_requests": counts.requests,
                "seconds": counts.audio_seconds,
            }

        return await self._page(request, _WIDTHS, _USAGE_FIELDS, _TRANSCRIPTIONS, result)

    async def costs(self, request: web.Request) -> web.Response:
        def result(counts: Counts) -> Json:
            amount = {"value": counts.cost / NANOS_PER_UNIT, "currency": self._config.current.currency}
            return {"object": "organization.costs.result", "amount": amount}

        return await self._page(request, _COST_WIDTHS, _COST_FIELDS, None, result)

    async def _page(
        self,
        request: web.Request,
        widths: Widths,
        fields: Mapping[str, str | None],
        operations: Sequence[str] | None,
        result: Callable[[Counts], Json],
    ) -> web.Response:
        """One page of buckets in OpenAI's shape. `result` words a group's counts."""
        filters = {field if field == "batch" else f"{field}s": name for field, name in fields.items()}
        _refuse_unknown_parameters(request, (*_PAGING, *filters, "api_source"))
        query.choice(request, "api_source", ("unlabeled",))  # which all of our usage is
        bucket, default_limit, max_limit = widths[query.choice(request, "bucket_width", widths, "1d")]
        width = PERIOD_SECONDS[bucket]
        limit = query.integer(request, "limit", default_limit, 1, max_limit)
        first = query.integer(request, "start_time", None)
        last = query.integer(request, "end_time", max(first, int(time.time())) + 1, low=first + 1)
        start = query.integer(request, "page", first, low=first) // MINUTE * MINUTE
        end = min(last, start - start % width + limit * width)
        only: dict[str, Sequence[str | bool]] = {"operation": operations} if operations else {}
        for parameter, dimension in filters.items():
            if values := _wanted(request, parameter):
                only |= {dimension: values} if dimension else {"operation": ()}
        groups = tuple(filter(None, map(fields.get, query.several(request, "group_by", fields))))
        asked = UsageQuery(start=start, end=end, bucket=bucket, group_by=groups, only=only)
        rows = await while_caller_waits(request, self._ledger.usage(asked))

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


def _usage_query(request: web.Request) -> UsageQuery:
    _refuse_unknown_parameters(request, ("start_time", "end_time", "bucket", "group_by", *DIMENSIONS))
    groups = query.several(request, "group_by")
    if not are_groups(groups):
        raise query.invalid(f"`group_by` must be up to {MAX_GROUPS} of: {GROUPS_HELP}.")
    only = {name: _wanted(request, name) for name in DIMENSIONS}
    return UsageQuery(
        start=query.integer(request, "start_time", 0),
        end=query.integer(request, "end_time", MAX_TIME),
        bucket=PERIODS.get(query.choice(request, "bucket", PERIODS)),
        group_by=tuple(groups),
        only={name: values for name, values in only.items() if values},
    )


def _refuse_unknown_parameters(request: web.Request, known: Collection[str]) -> None:
    """Raises Refusal, since a filter that was ignored would pass everyone's usage off as a part of it."""
    for name in request.query:
        if name.removesuffix("[]") not in known:
            raise query.invalid(f"This route has no parameter `{name[:100]}`. It takes: {', '.join(known)}.")


def _wanted(request: web.Request, name: str) -> Sequence[str | bool]:
    if name == "batch":
        return [value == "true" for value in query.several(request, name, ("true", "false"))]
    return query.several(request, name)
