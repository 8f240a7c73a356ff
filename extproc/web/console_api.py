"""The console's files, and the JSON that only it reads. These routes may change with the console."""

import asyncio
import time
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from extproc.config import LiveConfig
from extproc.domain.broadcast import AskOthers
from extproc.domain.ledger import PERIOD_SECONDS, Ledger, Period, UsageQuery, UsageRow
from extproc.domain.values import Refusal
from extproc.usage import recent
from extproc.web.availability import while_caller_waits
from extproc.web.replies import json_page

# The ledger's bucket for each span, and how many there are. The live span comes from memory.
_SPANS: dict[str, tuple[Period | None, int]] = {
    "live": (None, recent.BUCKETS),
    "hour": ("minute", 60),
    "day": ("hour", 24),
    "month": ("day", 30),
}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_NO_LEDGER = "Longer spans need the ledger. Start with --data-dir or --database, and leave ledger.enabled on."


def file_routes() -> list[web.RouteDef]:
    def serve(file: Path) -> Handler:
        body = file.read_bytes()

        async def handle(_request: web.Request) -> web.Response:
            headers = {
                "content-security-policy": _POLICY,
                "x-content-type-options": "nosniff",
                "cache-control": "no-cache",
            }
            return web.Response(body=body, content_type=_TYPES[file.suffix], charset="utf-8", headers=headers)

        return handle

    files = [file for file in Path(__file__).with_name("console").iterdir() if file.suffix in _TYPES]
    return [
        web.get("/" if file.name == "index.html" else f"/console/{file.name}", serve(file)) for file in files
    ]


class ConsoleApi:
    """Usage over time, for the console's charts."""

    def __init__(
        self, config: LiveConfig, usage: recent.RecentUsage, ledger: Ledger | None, ask_others: AskOthers
    ) -> None:
        self._ask_others = ask_others
        self._config = config
        self._recent = usage
        self._ledger = ledger

    async def answer_replica(self, by: bytes) -> bytes:
        return msgspec.json.encode(self._recent.rows(by.decode()))

    async def usage(self, request: web.Request) -> web.Response:
        span = request.query.get("span", "")
        by = request.query.get("by", "")
        if span not in _SPANS or by not in ("model", "tenant"):
            raise Refusal(
                400, "invalid_parameter", f"`by` is model or tenant, and `span` one of {list(_SPANS)}."
            )
        bucket, buckets = _SPANS[span]
        step = PERIOD_SECONDS[bucket] if bucket else recent.BUCKET_SECONDS
        end = (int(time.time()) // step + 1) * step
        start = end - step * buckets
        if span == "live":
            rows = await self._live_rows(by)
        elif self._ledger:
            asked = UsageQuery(start=start, end=end, bucket=bucket, group_by=(by,))
            rows = await while_caller_waits(request, self._ledger.usage(asked))
        else:
            raise Refusal(404, "ledger_disabled", _NO_LEDGER)

        def flatten() -> list[dict[str, Any]]:
            shown = sorted((row for row in rows if start <= row.start < end), key=lambda row: row.start)
            return [{"start": row.start, "name": row.group[by], **row.counts._asdict()} for row in shown]

        config = self._config.current
        page = {"start": start, "end": end, "bucket_seconds": step, "rows": await asyncio.to_thread(flatten)}
        return json_page(page | {"currency": config.currency, "priced": bool(config.prices)})

    async def _live_rows(self, by: str) -> list[UsageRow]:
        rows = self._recent.rows(by)
        others = await self._ask_others(by.encode())
        for answer in filter(None, others.values()):
            rows += msgspec.json.decode(answer, type=list[UsageRow])
        return rows
