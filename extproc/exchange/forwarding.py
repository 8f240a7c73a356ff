"""The last step of a request's way: what is sent to its server."""

from msgspec import Struct

from extproc.exchange import checks
from extproc.exchange.exchange import Exchange, Mode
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
        if body is not None:
            try:
                body = self.rewrite_body(exchange, body, model, response_is_editable)
            except InvalidJson as error:
                raise checks.unreadable_body(error) from None
            body = self._ask_for_larger_chunks(exchange, body)
            exchange.announce()
        headers = self._rewrite_headers(exchange, target)
        exchange.mark_forwarded()
        return Forward(headers, body)

    def rewrite_body(self, exchange: Exchange, body: bytes, model: str, response_is_editable: bool) -> bytes:
        """Edits the body for the server that knows `model`. Raises InvalidJson if it is too irregular."""
        if lease := exchange.placement.lease:
            model = upstream_name(lease.endpoint, model)
        body, exchange.edits = rewrite_body(
            body,
            exchange.api,
            exchange.parsed,
            model,
            self._engine(exchange),
            exchange.config,
            response_is_editable,
            exchange.screening.dropped_fields,
        )
        return body

    def _rewrite_headers(self, exchange: Exchange, target: RouteTarget | None) -> HeaderChanges:
        if target and target.provider:
            return headers_for_provider(
                target.provider,
                exchange.api,
                exchange.head.path,
                exchange.head.query,
                exchange.head.header_names,
            )
        pick = exchange.placement.lease.pick if exchange.placement.lease else None
        engine = self._engine(exchange)
        return rewrite_headers(
            exchange.principal.tenant,
            pick,
            exchange.screening,
            engine,
            target=respelled_target(exchange.api, exchange.head.path, exchange.head.query, engine)
            if pick
            else None,
            replaces_credentials=exchange.credentials_are_ours,
            api_key=target.api_keys.get(pick.pool) if target and pick else exchange.config.upstream_api_key,
        )

    def _ask_for_larger_chunks(self, exchange: Exchange, body: bytes) -> bytes:
        if not exchange.parsed.stream or exchange.mode is not Mode.STEER:
            return body
        tokens = self._overload.tokens_per_chunk()
        asking = with_tokens_per_chunk(body, exchange.api, exchange.parsed, self._engine(exchange), tokens)
        self._overload.streams_with_larger_chunks += asking is not body
        return asking

    def _engine(self, exchange: Exchange) -> Engine:
        if exchange.placement.provider:
            return HOSTED
        lease = exchange.placement.lease
        return engine_named(
            lease.endpoint.engine if lease else self._catalog.engine_of(exchange.parsed.model)
        )
