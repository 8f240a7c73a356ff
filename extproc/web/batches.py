"""OpenAI's Batch API."""

import json
import time
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from extproc.batch.reader import ENDPOINTS
from extproc.config import LiveConfig
from extproc.domain.batches import (
    COMPLETION_WINDOW_SECONDS,
    FILE_LIFETIME_SECONDS,
    Batch,
    BatchStore,
    FileStore,
    Page,
    new_id,
)
from extproc.domain.values import Refusal
from extproc.tenants.directory import TenantDirectory
from extproc.web import query
from extproc.web.callers import caller_of
from extproc.web.files import find_file
from extproc.web.replies import Json, list_reply

_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]
_SHOWN = ("id", "endpoint", "model", "status", "deferred", "input_file_id", "output_file_id", "error_file_id")
_TIMES = [name for name in Batch.__struct_fields__ if name.endswith("_at")]


class _Expiry(Struct):
    seconds: Annotated[int, Meta(ge=1, le=FILE_LIFETIME_SECONDS)]
    anchor: Literal["created_at"] = "created_at"


class _CreateBatch(Struct):
    """The body of `POST /batches`."""

    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: _Expiry | None = None
    defer: bool = False


class BatchesApi:
    """The routes under `/batches`. A tenant sees only its own."""

    def __init__(
        self,
        config: LiveConfig,
        directory: TenantDirectory,
        files: FileStore,
        store: BatchStore,
        wake: Callable[[], None],
    ) -> None:
        """`wake` tells this replica's runner that there is something to do."""
        self._config = config
        self._directory = directory
        self._files = files
        self._store = store
        self._wake = wake

    def routes(self, prefix: str) -> list[web.RouteDef]:
        return [
            web.post(f"{prefix}/batches", self.create),
            web.get(f"{prefix}/batches", self.index),
            web.get(f"{prefix}/batches/{{id}}", self.get),
            web.post(f"{prefix}/batches/{{id}}/start", self.start),
            web.post(f"{prefix}/batches/{{id}}/cancel", self.cancel),
        ]

    async def create(self, request: web.Request) -> web.Response:
        caller = caller_of(request, self._directory)
        wanted = _read_creation(await request.read())
        file = await find_file(self._files, caller.tenant, wanted.input_file_id)
        if file.purpose != "batch":
            raise query.invalid(f"The input file's purpose is `{file.purpose}`. It must be `batch`.")
        now = int(time.time())
        expiry = wanted.output_expires_after
        batch = Batch(
            id=new_id("batch_"),
            tenant=caller.tenant,
            key_name=caller.key_name,
            endpoint=wanted.endpoint,
            input_file_id=file.id,
            input_size=file.size,
            deferred=wanted.defer,
            metadata=None if wanted.metadata is None else json.dumps(wanted.metadata),
            output_lifetime=expiry.seconds if expiry else FILE_LIFETIME_SECONDS,
            created_at=now,
            expires_at=None if wanted.defer else now + COMPLETION_WINDOW_SECONDS,
        )
        await self._store.create(batch, self._config.current.batches.quota_bytes)
        return self._changed(batch)

    async def index(self, request: web.Request) -> web.Response:
        return await self._list(request, caller_of(request, self._directory).tenant, _described)

    async def of_all_tenants(self, request: web.Request) -> web.Response:
        """Lists every tenant's batches, for the admin listener."""

        def describe(batch: Batch) -> Json:
            owner = {"tenant": batch.tenant, "tenant_name": self._directory.name_of(batch.tenant)}
            return _described(batch) | owner

        state = query.choice(request, "state", ("unfinished", "ended"))
        has_ended = state == "ended" if state else None
        tenant = request.query.get("tenant")
        return await self._list(request, tenant and self._directory.id_of(tenant), describe, has_ended)

    async def get(self, request: web.Request) -> web.Response:
        return web.json_response(_described(await self._named_in(request)))

    async def start(self, request: web.Request) -> web.Response:
        return self._changed(await self._store.start((await self._named_in(request)).id))

    async def cancel(self, request: web.Request) -> web.Response:
        return self._changed(await self._store.cancel((await self._named_in(request)).id))

    def _changed(self, batch: Batch) -> web.Response:
        self._wake()
        return web.json_response(_described(batch))

    async def _list(
        self,
        request: web.Request,
        tenant: str | None,
        describe: Callable[[Batch], Json],
        has_ended: bool | None = None,
    ) -> web.Response:
        limit = query.integer(request, "limit", 20, 1, 100)
        found = await self._store.newest(tenant, Page(limit + 1, request.query.get("after", "")), has_ended)
        return await list_reply(found, limit, describe)

    async def _named_in(self, request: web.Request) -> Batch:
        if batch := await self._store.find(
            caller_of(request, self._directory).tenant, request.match_info["id"]
        ):
            return batch
        raise Refusal(404, "batch_not_found", "That batch does not exist.")


def _read_creation(body: bytes) -> _CreateBatch:
    try:
        wanted = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=_CreateBatch)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise query.invalid(f"The request body cannot be read: {error}.") from None
    if wanted.endpoint not in ENDPOINTS:
        raise query.invalid(f"`endpoint` must be one of: {', '.join(ENDPOINTS)}.")
    if wanted.completion_window != "24h":
        raise query.invalid("`completion_window` must be 24h.")
    return wanted


def _described(batch: Batch) -> Json:
    return {
        "object": "batch",
        **{name: getattr(batch, name) for name in (*_SHOWN, *_TIMES)},
        "completion_window": "24h",
        "metadata": json.loads(batch.metadata or "null"),
        "errors": {"object": "list", "data": json.loads(batch.errors)} if batch.errors else None,
        "request_counts": {
            name: getattr(batch, name) for name in ("total", "completed", "failed", "cancelled")
        },
        "usage": {
            "input_tokens": batch.input_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_input_tokens},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.input_tokens + batch.output_tokens,
        },
    }
