"""The last step of a request's way: what is sent to its server."""

from msgspec import Struct

from extproc.exchange import checks
from extproc.exchange.exchange import Exchange, Mode
from extproc.exchange.large_bodies import let_others_run
from extproc.exchange.overload import OverloadGuard
from extproc.exchange.providers import headers_for_provider
from extproc.exchange.rewriting import (
    HeaderChanges,
    respelled_target,
    rewrite_body,
    rewrite_headers,
    with_tokens_per_chunk,
)
from extproc.exchange.route import RouteTarget
from extproc.fleet.catalog import Catalog, upstream_name
from extproc.fleet.engines import HOSTED, Engine, engine_named
from extproc.formats.hollow_body import HollowBody
from extproc.formats.jsonbytes import InvalidJson


class Forward(Struct, frozen=True):
    """The request goes on to a server, with these changes."""

    headers: HeaderChanges
    body: bytes | None  # the very object that was read, if nothing in it changes


class Forwarder:
    """Fits a request to the engine or the provider that is to get it."""

    def __init__(self, catalog: Catalog, overload: OverloadGuard) -> None:
        self._catalog = catalog
        self._overload = overload

    def forward(
        self, exchange: Exchange, body: bytes | None, target: RouteTarget | None, response_is_editable: bool
    ) -> Forward:
        """Works out the changes, and marks the request as sent. `target` is None if we do not steer."""
        model = target.upstream_model if target else exchange.parsed.model
        engine = self._engine(exchange)
        if body is not None:
            try:
                body = _fit_body(exchange, body, model, engine, response_is_editable)
            except InvalidJson as error:
                raise checks.unreadable_body(error) from None
            if exchange.parsed.stream and exchange.mode is Mode.STEER:
                body = self._ask_for_larger_chunks(exchange, body, engine)
            exchange.announce()
        headers = _fit_headers(exchange, target, engine)
        exchange.mark_forwarded()
        return Forward(headers, body)

    async def forward_large(
        self, exchange: Exchange, body: bytes, target: RouteTarget, response_is_editable: bool
    ) -> Forward:
        """Like `forward`, but the prompt is copied only once, and in a turn of its own."""
        if not exchange.parsed.prompt or exchange.parsed.form_parts:
            return self.forward(exchange, body, target, response_is_editable)
        edited_keys = {path[0] for path in exchange.screening.dropped_fields}
        try:
            hollow = HollowBody(body, set(exchange.api.dialect.prompt_keys) - edited_keys)
        except InvalidJson:  # it may need no edit
            return self.forward(exchange, body, target, response_is_editable)
        forward = self.forward(exchange, hollow.shell, target, response_is_editable)
        assert forward.body is not None
        await let_others_run()
        return Forward(forward.headers, hollow.fill(forward.body))

    def rewrite_body(self, exchange: Exchange, body: bytes, model: str, response_is_editable: bool) -> bytes:
        """Edits the body for the server that knows `model`. Raises InvalidJson if it is too irregular."""
        return _fit_body(exchange, body, model, self._engine(exchange), response_is_editable)

    def _ask_for_larger_chunks(self, exchange: Exchange, body: bytes, engine: Engine) -> bytes:
        tokens = self._overload.tokens_per_chunk()
        asking = with_tokens_per_chunk(body, exchange.api, exchange.parsed, engine, tokens)
        self._overload.streams_with_larger_chunks += asking is not body
        return asking

    def _engine(self, exchange: Exchange) -> Engine:
        if exchange.placement.provider:
            return HOSTED
        lease = exchange.placement.lease
        return engine_named(
            lease.endpoint.engine if lease else self._catalog.engine_of(exchange.parsed.model)
        )


def _fit_body(
    exchange: Exchange, body: bytes, model: str, engine: Engine, response_is_editable: bool
) -> bytes:
    if lease := exchange.placement.lease:
        model = upstream_name(lease.endpoint, model)
    body, exchange.edits = rewrite_body(
        body,
        exchange.api,
        exchange.parsed,
        model,
        engine,
        exchange.config,
        response_is_editable,
        exchange.screening.dropped_fields,
    )
    return body


def _fit_headers(exchange: Exchange, target: RouteTarget | None, engine: Engine) -> HeaderChanges:
    head = exchange.head
    if target and target.provider:
        return headers_for_provider(target.provider, exchange.api, head.path, head.query, head.header_names)
    pick = exchange.placement.pick
    return rewrite_headers(
        exchange.principal.tenant,
        pick,
        exchange.screening,
        engine,
        target=respelled_target(exchange.api, head.path, head.query, engine) if pick else None,
        replaces_credentials=exchange.credentials_are_ours,
        api_key=target.api_keys.get(pick.pool) if target and pick else exchange.config.upstream_api_key,
    )
