"""A request's way to a server. Start reading at `RequestPipeline.run`."""

from collections.abc import Collection, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from msgspec import Struct

from extproc.config import LiveConfig
from extproc.domain.values import Refusal
from extproc.exchange import checks
from extproc.exchange.billing import Billing
from extproc.exchange.exchange import Exchange, Mode
from extproc.exchange.models import list_models
from extproc.exchange.outcomes import OutcomeBus
from extproc.exchange.placement import Placement
from extproc.exchange.resolver import Resolver
from extproc.exchange.rewriting import HeaderChanges, rewrite_body, rewrite_headers
from extproc.exchange.route import Route, RouteTarget
from extproc.exchange.screening import engine_priority, screen
from extproc.fleet.catalog import Catalog
from extproc.fleet.engines import Engine, engine_named
from extproc.fleet.registry import Fleet
from extproc.formats.engine_controls import drop_fields
from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.request import read_request
from extproc.routing.admission import Admission
from extproc.routing.request import RoutingRequest
from extproc.routing.router import Router
from extproc.telemetry import Faults
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import Principal
from extproc.usage.limits import Limiter


class Source(Protocol):
    """Where a request comes from: one of Envoy's streams, or a line of a batch."""

    @property
    def shows_whole_response(self) -> bool:
        """Whether we will see all of the response's body, and so can count and edit it."""

    def identify(self, tenants: TenantDirectory) -> Principal:
        """Raises Refusal."""

    async def read_body(self) -> bytes | None:
        """None if the body cannot be seen before the request is sent."""

    def while_wanted(self) -> AbstractAsyncContextManager[object]:
        """Breaks off any wait inside it, with an exception, if the client leaves or the deadline passes."""

    async def allowed_addresses(self, target: RouteTarget) -> Collection[str] | None:
        """The endpoints outside which we must not pick. None allows all."""


class Forward(Struct, frozen=True):
    """The request goes on to a server, with these changes."""

    headers: HeaderChanges
    body: bytes | None  # the very object that was read, if nothing in it changes


class LocalReply(Struct, frozen=True):
    """The request is one that we answer ourselves, with 200 and this JSON."""

    body: bytes


@dataclass(frozen=True, kw_only=True)
class RequestPipeline:
    """Takes requests from their arrival until they are sent. All of their state is in the `Exchange`."""

    config: LiveConfig
    tenants: TenantDirectory
    fleet: Fleet
    catalog: Catalog
    resolver: Resolver
    billing: Billing
    limiter: Limiter
    router: Router
    admission: Admission
    outcomes: OutcomeBus
    faults: Faults

    def open(
        self, method: str, target: str, headers: Mapping[str, str], mode: Mode, *, batch: bool = False
    ) -> Exchange:
        """Begins an exchange, which the caller must settle on every path."""
        return Exchange(
            method,
            target,
            headers,
            mode=mode,
            batch=batch,
            config=self.config.current,
            clock=self.router.clock,
            placement=Placement(self.fleet, self.catalog, self.router, self.admission),
            billing=self.billing,
            outcomes=self.outcomes,
            faults=self.faults,
        )

    async def run(self, exchange: Exchange, source: Source) -> Forward | LocalReply:
        """Raises Refusal, though only when steering. Most requests pass every `await` without waiting."""
        self._identify(exchange, source)
        body = await source.read_body()
        self._parse(exchange, body)
        if exchange.mode is not Mode.STEER:
            return self._forward(exchange, source, body, None)
        if exchange.api.kind == "models":
            return self._answer(exchange)
        self._screen(exchange)

        exchange.begin_waiting()
        async with source.while_wanted():
            route = await self._resolve(exchange)
            target = route.targets[0]
            exchange.aim_at(target.model)
            subset = await source.allowed_addresses(target)
            await self._reserve(exchange)
            await self._admit(exchange, route, target, subset)
        return self._forward(exchange, source, body, target)

    def read_late_body(
        self, exchange: Exchange, response_is_editable: bool, body: bytes, may_edit: bool
    ) -> bytes:
        """For a body that comes after its request was sent, too late to refuse it. Gives what to send on."""
        with suppress(InvalidJson):
            self._read(exchange, body)
            if may_edit and exchange.mode is Mode.STEER:
                exchange.aim_at(self.resolver.served_models(exchange.api, exchange.parsed.model)[0])
            if may_edit:
                body = self._rewrite_body(exchange, body, response_is_editable)
        exchange.announce()
        exchange.forget_prompt()
        return body

    def _identify(self, exchange: Exchange, source: Source) -> None:
        """Finds who is calling, and refuses what the headers alone rule out."""
        if exchange.mode is not Mode.STEER:
            with suppress(Refusal):
                exchange.act_for(source.identify(self.tenants))
            return
        exchange.act_for(source.identify(self.tenants))
        exchange.principal.check_not_suspended()
        checks.check_path(exchange.config, exchange.api, exchange.path)
        if exchange.config.enforcing and not source.shows_whole_response:
            raise checks.unusable_body_mode("response")

    def _parse(self, exchange: Exchange, body: bytes | None) -> None:
        """Reads the body, and refuses what it rules out."""
        if exchange.mode is not Mode.STEER:
            with suppress(InvalidJson):
                self._read(exchange, body)
            return
        if body is None and exchange.config.enforcing:
            raise checks.unusable_body_mode("request")
        try:
            self._read(exchange, body)
            checks.check_model(self.catalog, exchange.principal, exchange.api, exchange.parsed.model, body)
        except InvalidJson as error:
            raise _invalid_json(error) from None
        checks.check_fields(exchange.config, exchange.api, exchange.parsed)

    def _read(self, exchange: Exchange, body: bytes | None) -> None:
        """Raises InvalidJson if a body that must be JSON is not."""
        if not body:
            return
        exchange.note_body(body)
        try:
            exchange.note_parsed(read_request(body, exchange.api.dialect))
        except InvalidJson:
            if exchange.needs_json:
                self.faults.parse_failures["request"] += 1
                raise

    def _answer(self, exchange: Exchange) -> LocalReply:
        body = list_models(self.catalog, exchange.principal, exchange.path_id)
        exchange.answer(body)
        return LocalReply(body)

    def _screen(self, exchange: Exchange) -> None:
        """When enforcing, keeps the client's engine controls from the server."""
        if exchange.config.enforcing:
            exchange.screening = screen(
                (*exchange.engine_controls, *exchange.parsed.engine_controls),
                exchange.config.requests.allow_engine_fields,
                engine_priority(exchange.principal.rules.priority, exchange.request.batch),
                self.faults.engine_controls,
            )

    async def _resolve(self, exchange: Exchange) -> Route:
        """Finds where the request may go."""
        api = exchange.api
        parsed = exchange.parsed
        response_id = exchange.path_id if api.kind == "stored_response" else parsed.previous_response_id
        route = await self.resolver.resolve(exchange.principal, api, parsed.model, response_id)
        exchange.stored_response = self.router.responses.find(response_id)
        return route

    async def _reserve(self, exchange: Exchange) -> None:
        """Holds the most that the request may use against its caller's limits."""
        if not self.limiter.applies_to(exchange.principal):
            return
        usage = exchange.estimate.usage_to_reserve()
        cost = self.billing.cost_to_reserve(usage, exchange.request.served_model)
        open_ended = exchange.api.generates_text and not exchange.parsed.max_tokens
        exchange.reservation = await self.limiter.reserve(
            exchange.principal,
            exchange.request,
            usage,
            cost,
            open_ended=open_ended,
            requests=int(exchange.api.counts_as_request),
        )

    async def _admit(
        self, exchange: Exchange, route: Route, target: RouteTarget, subset: Collection[str] | None
    ) -> None:
        """Waits until an endpoint of the target has room, and takes a lease on the best one."""
        api = exchange.api
        parsed = exchange.parsed
        request = RoutingRequest(
            model=target.model,
            is_adapter=self.catalog.parent_of(target.model) is not None,
            prompt=parsed.prompt,
            cache_salt=parsed.cache_salt,
            prompt_tokens=exchange.estimate.prompt_tokens,
            max_output_tokens=parsed.max_tokens if api.generates_text else 0,
            stream=parsed.stream,
            generates=api.kind == "inference" or (api.kind == "unknown" and bool(parsed.prompt)),
            body_bytes=exchange.request.body_bytes,
            tenant=exchange.principal.tenant,
            priority=exchange.principal.rules.priority,
            batch=exchange.request.batch,
            pinned_to=route.pinned_to,
        )
        candidates = partial(self.resolver.candidates, api, target.model, subset, route.pinned_to)
        await exchange.placement.acquire(request, candidates)

    def _forward(
        self, exchange: Exchange, source: Source, body: bytes | None, target: RouteTarget | None
    ) -> Forward:
        """Works out the changes to the request. From here on it counts as sent."""
        if body is not None:
            try:
                body = self._rewrite_body(exchange, body, source.shows_whole_response)
            except InvalidJson as error:
                raise _invalid_json(error) from None
            exchange.announce()
        pick = exchange.placement.lease.pick if exchange.placement.lease else None
        headers = rewrite_headers(
            exchange.principal.tenant,
            pick,
            exchange.screening,
            self._engine(exchange),
            replaces_credentials=exchange.credentials_are_ours,
            api_key=target.api_keys.get(pick.pool) if target and pick else exchange.config.upstream_api_key,
        )
        exchange.mark_forwarded()
        return Forward(headers, body)

    def _rewrite_body(self, exchange: Exchange, body: bytes, response_is_editable: bool) -> bytes:
        body, exchange.edits = rewrite_body(
            drop_fields(body, exchange.screening.dropped_fields),
            exchange.api,
            exchange.parsed,
            exchange.request.served_model,
            self._engine(exchange),
            exchange.config,
            response_is_editable,
        )
        return body

    def _engine(self, exchange: Exchange) -> Engine:
        lease = exchange.placement.lease
        return engine_named(lease.endpoint.engine if lease else self.catalog.engine_of(exchange.parsed.model))


def _invalid_json(error: InvalidJson) -> Refusal:
    return Refusal(400, "invalid_json", f"The request body is not valid JSON: {error}.")
