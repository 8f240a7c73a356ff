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
from extproc.exchange.overload import OverloadGuard
from extproc.exchange.placement import Placement
from extproc.exchange.providers import headers_for_provider
from extproc.exchange.reading import excuse_unknown_model, read_body
from extproc.exchange.resolver import Resolver
from extproc.exchange.rewriting import (
    HeaderChanges,
    respelled_target,
    rewrite_body,
    rewrite_headers,
    with_tokens_per_chunk,
)
from extproc.exchange.route import Route, RouteTarget
from extproc.exchange.screening import engine_priority, screen
from extproc.exchange.targets import TargetChooser
from extproc.fleet.catalog import Catalog
from extproc.fleet.engines import HOSTED, Engine, engine_named
from extproc.fleet.registry import Fleet
from extproc.formats.jsonbytes import InvalidJson
from extproc.routing.admission import Admission
from extproc.routing.pool_demand import PoolDemand
from extproc.routing.provider_health import ProviderHealth
from extproc.routing.request import RoutingRequest
from extproc.routing.router import Router
from extproc.routing.waking import PoolWaker
from extproc.telemetry import Faults
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import Principal
from extproc.usage.limits import Limiter

_HEALTHY = b'{"status":"ok"}'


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
    overload: OverloadGuard
    waker: PoolWaker
    demand: PoolDemand
    providers: ProviderHealth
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
            placement=Placement(
                self.fleet, self.catalog, self.router, self.admission, self.demand, self.providers
            ),
            billing=self.billing,
            outcomes=self.outcomes,
            faults=self.faults,
        )

    async def run(self, exchange: Exchange, source: Source) -> Forward | LocalReply:
        """Raises Refusal, though only when steering. Most requests pass every `await` without waiting."""
        if exchange.api.kind == "health" and exchange.mode is Mode.STEER:
            return self._answer(exchange, _HEALTHY)
        self._identify(exchange, source)
        body = await source.read_body()
        self._parse(exchange, body)
        if exchange.mode is not Mode.STEER:
            return self._forward(exchange, source, body, None)
        if exchange.api.kind == "models":
            return self._answer(exchange, self._list_models(exchange))
        self._screen(exchange)

        exchange.begin_waiting()
        async with source.while_wanted():
            chooser = await self._resolve(exchange)
            while not exchange.placement.is_placed:  # once, unless it has to wait and moves to another target
                self._aim(exchange, chooser)
                subset = await source.allowed_addresses(chooser.target)
                await self._reserve(exchange)
                await self._admit(exchange, chooser, subset)
        return self._forward(exchange, source, body, chooser.target)

    def read_late_body(
        self, exchange: Exchange, response_is_editable: bool, body: bytes, may_edit: bool
    ) -> bytes:
        """For a body that comes after its request was sent, too late to refuse it. Gives what to send on."""
        with suppress(Refusal, InvalidJson):
            read_body(exchange, body, self.faults)
            if may_edit and exchange.mode is Mode.STEER:
                exchange.aim_at(self.resolver.served_model(exchange.api, exchange.parsed.model))
            if may_edit:
                body = self._rewrite_body(exchange, body, exchange.request.served_model, response_is_editable)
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
        self.overload.check(exchange.principal.rules.priority, batch=exchange.request.batch)

    def _parse(self, exchange: Exchange, body: bytes | None) -> None:
        """Reads the body, and refuses what it rules out."""
        if exchange.mode is not Mode.STEER:
            with suppress(Refusal):
                read_body(exchange, body, self.faults)
            return
        if body is None and exchange.config.enforcing:
            raise checks.unusable_body_mode("request")
        read_body(exchange, body, self.faults)
        excuse_unknown_model(exchange, self.catalog)
        try:
            checks.check_model(self.catalog, exchange.principal, exchange.api, exchange.parsed, body)
        except InvalidJson as error:
            raise checks.unreadable_body(error) from None
        checks.check_fields(exchange.config, exchange.api, exchange.parsed)

    def _list_models(self, exchange: Exchange) -> bytes:
        return list_models(self.catalog, exchange.principal, exchange.path_id, exchange.is_from_anthropic_sdk)

    def _answer(self, exchange: Exchange, body: bytes) -> LocalReply:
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

    async def _resolve(self, exchange: Exchange) -> TargetChooser:
        """Finds where the request may go, and the first of those targets that can serve it."""
        api = exchange.api
        parsed = exchange.parsed
        response_id = exchange.path_id if api.kind == "stored_response" else parsed.previous_response_id
        route = await self.resolver.resolve(
            exchange.principal, api, parsed.model, response_id, batch=exchange.request.batch
        )
        exchange.stored_response = self.router.responses.find(response_id)
        exchange.aim_at(route.targets[0].model)  # by whose rates the prompt's size is estimated
        return TargetChooser(exchange, route, self.resolver, self.router, self.waker, self.providers)

    def _aim(self, exchange: Exchange, chooser: TargetChooser) -> None:
        """Points the request at the chooser's target, and gives back what it held for an earlier one."""
        if exchange.reservation:
            exchange.reservation.cancel()
            exchange.reservation = None
        exchange.aim_at(chooser.target.model, chooser.fallback_reason)
        if exchange.request.body_bytes:  # a body that is still to come is announced with its request
            exchange.announce()

    async def _reserve(self, exchange: Exchange) -> None:
        """Holds the most that the request may use against its caller's limits."""
        if not self.limiter.applies_to(exchange.principal):
            return
        usage = exchange.estimate.usage_to_reserve()
        cost = self.billing.cost_to_reserve(usage, exchange.request.served_model)
        exchange.reservation = await self.limiter.reserve(
            exchange.principal,
            exchange.request,
            usage,
            cost,
            open_ended=exchange.estimate.is_open_ended,
            requests=int(exchange.api.counts_as_request),
            margin=exchange.estimate.margin_to_reserve(),
        )

    async def _admit(
        self, exchange: Exchange, chooser: TargetChooser, subset: Collection[str] | None
    ) -> None:
        """Places the request with its target, waiting for room if it must, or else moves the chooser on."""
        placement = exchange.placement
        target = chooser.target
        is_live = not exchange.request.batch
        if is_live:
            placement.show_demand(target.pools, chooser.pools_passed_at_zero())
        if target.provider:
            placement.go_to_provider(target)
            return
        ticket = self.admission.submit(
            self._routing_request(exchange, chooser.route),
            partial(chooser.candidates, target, subset),
            wake_seconds=self.waker.wake_seconds(target.pools) if is_live else 0,
            waited_seconds=placement.queued_seconds,
        )
        await placement.acquire(ticket, chooser.move_on if chooser.can_move_on else None)
        if ticket.refusal and not chooser.move_on(placement.queued_seconds, is_refused=True):
            raise ticket.refusal

    def _routing_request(self, exchange: Exchange, route: Route) -> RoutingRequest:
        api = exchange.api
        parsed = exchange.parsed
        model = exchange.request.served_model
        return RoutingRequest(
            model=model,
            is_adapter=self.catalog.parent_of(model) is not None,
            prompt=parsed.prompt,
            cache_salt=parsed.cache_salt,
            prompt_tokens=exchange.estimate.prompt_tokens,
            max_output_tokens=parsed.max_tokens if api.generates_text else 0,
            stream=parsed.stream,
            generates=api.runs_model or (api.kind == "unknown" and bool(parsed.prompt)),
            body_bytes=exchange.request.body_bytes,
            tenant=exchange.principal.tenant,
            priority=exchange.principal.rules.priority,
            batch=exchange.request.batch,
            pinned_to=route.pinned_to,
        )

    def _forward(
        self, exchange: Exchange, source: Source, body: bytes | None, target: RouteTarget | None
    ) -> Forward:
        """Works out the changes to the request. From here on it counts as sent."""
        model = target.upstream_model if target else exchange.parsed.model
        if body is not None:
            try:
                body = self._rewrite_body(exchange, body, model, source.shows_whole_response)
            except InvalidJson as error:
                raise checks.unreadable_body(error) from None
            body = self._ask_for_larger_chunks(exchange, body)
            exchange.announce()
        headers = self._rewrite_headers(exchange, target)
        exchange.mark_forwarded()
        return Forward(headers, body)

    def _rewrite_headers(self, exchange: Exchange, target: RouteTarget | None) -> HeaderChanges:
        if target and target.provider:
            return headers_for_provider(
                target.provider, exchange.api, exchange.path, exchange.query, exchange.header_names
            )
        pick = exchange.placement.lease.pick if exchange.placement.lease else None
        engine = self._engine(exchange)
        return rewrite_headers(
            exchange.principal.tenant,
            pick,
            exchange.screening,
            engine,
            target=respelled_target(exchange.api, exchange.path, exchange.query, engine) if pick else None,
            replaces_credentials=exchange.credentials_are_ours,
            api_key=target.api_keys.get(pick.pool) if target and pick else exchange.config.upstream_api_key,
        )

    def _rewrite_body(self, exchange: Exchange, body: bytes, model: str, response_is_editable: bool) -> bytes:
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

    def _ask_for_larger_chunks(self, exchange: Exchange, body: bytes) -> bytes:
        if not exchange.parsed.stream or exchange.mode is not Mode.STEER:
            return body
        tokens = self.overload.tokens_per_chunk()
        asking = with_tokens_per_chunk(body, exchange.api, exchange.parsed, self._engine(exchange), tokens)
        self.overload.streams_with_larger_chunks += asking is not body
        return asking

    def _engine(self, exchange: Exchange) -> Engine:
        if exchange.placement.provider:
            return HOSTED
        lease = exchange.placement.lease
        return engine_named(lease.endpoint.engine if lease else self.catalog.engine_of(exchange.parsed.model))
