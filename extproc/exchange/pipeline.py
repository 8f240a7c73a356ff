"""A request's way to a server. Start reading at `RequestPipeline.run`."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from extproc.config import LiveConfig
from extproc.domain.values import Refusal
from extproc.exchange import checks
from extproc.exchange.billing import Billing
from extproc.exchange.dispatch import Dispatcher
from extproc.exchange.exchange import Exchange, Mode
from extproc.exchange.forwarding import Forward, Forwarder
from extproc.exchange.head import read_head
from extproc.exchange.large_bodies import LARGE_BODY_BYTES
from extproc.exchange.limit_guard import LimitGuard
from extproc.exchange.models import list_models
from extproc.exchange.outcomes import OutcomeBus
from extproc.exchange.overload import OverloadGuard
from extproc.exchange.reading import excuse_unknown_model, read_body
from extproc.exchange.route import RouteTarget
from extproc.exchange.screening import engine_priority, screen
from extproc.exchange.settler import Settler
from extproc.exchange.splitter import Splitter
from extproc.exchange.targets import TargetChooser
from extproc.fleet.catalog import Catalog
from extproc.formats.jsonbytes import InvalidJson
from extproc.telemetry import Faults
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import Principal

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

    def while_wanted(self) -> AbstractContextManager[object]:
        """Breaks off any wait inside it, with an exception, if the client leaves or the deadline passes."""

    async def allowed_addresses(self, target: RouteTarget) -> Collection[str] | None:
        """The endpoints outside which we must not pick. None allows all."""

    def interrupt(self) -> None:
        """Ends the request soon, with the error of its exchange's `stopped_by`."""


class LocalReply(Struct, frozen=True):
    """The request is one that we answer ourselves, with 200 and this JSON."""

    body: bytes


@dataclass(frozen=True, kw_only=True)
class RequestPipeline:
    """Takes requests from their arrival until they are sent. All of their state is in the `Exchange`."""

    config: LiveConfig
    clock: Callable[[], float]
    tenants: TenantDirectory
    catalog: Catalog
    overload: OverloadGuard
    billing: Billing
    limits: LimitGuard
    dispatcher: Dispatcher
    forwarder: Forwarder
    splitter: Splitter
    settler: Settler
    outcomes: OutcomeBus
    faults: Faults

    def open(
        self, method: str, uri: str, headers: Mapping[str, str], mode: Mode, *, batch: bool = False
    ) -> Exchange:
        """Begins an exchange, which the caller must settle on every path."""
        config = self.config.current
        return Exchange(
            read_head(method, uri, headers, config),
            mode=mode,
            batch=batch,
            config=config,
            clock=self.clock,
            placement=self.dispatcher.new_placement(),
            billing=self.billing,
            settler=self.settler,
            outcomes=self.outcomes,
            faults=self.faults,
        )

    async def run(self, exchange: Exchange, source: Source) -> Forward | LocalReply:
        """Takes a request through every step, and says what to do with it.

        Raises Refusal, though only when steering. Most requests pass every `await` without waiting.
        """
        if exchange.api.kind == "health" and exchange.mode is Mode.STEER:
            return self._answer_locally(exchange, _HEALTHY)
        self._identify(exchange, source)
        body = await source.read_body()
        self._parse(exchange, body)
        if exchange.mode is not Mode.STEER:
            return self.forwarder.forward(exchange, body, None, source.shows_whole_response)
        if exchange.api.kind == "models":
            return self._answer_locally(exchange, self._list_models(exchange))
        self._screen(exchange)

        exchange.begin_waiting()
        with source.while_wanted():
            chooser = await self.dispatcher.resolve(exchange)
            while not exchange.placement.is_placed:  # once, unless it has to wait and moves to another target
                self._aim(exchange, chooser)
                subset = await source.allowed_addresses(chooser.target)
                await self.limits.reserve(exchange, source.interrupt)
                await self.dispatcher.admit(exchange, chooser, subset)
        if body and len(body) > LARGE_BODY_BYTES:
            forward = await self.forwarder.forward_large(
                exchange, body, chooser.target, source.shows_whole_response
            )
        else:
            forward = self.forwarder.forward(exchange, body, chooser.target, source.shows_whole_response)
        if self.splitter.applies_to(exchange):
            with source.while_wanted():
                forward = await self.splitter.split(exchange, forward)
        return forward

    def read_late_body(
        self, exchange: Exchange, response_is_editable: bool, body: bytes, may_edit: bool
    ) -> bytes:
        """For a body that comes after its request was sent, too late to refuse it. Gives what to send on."""
        with suppress(Refusal, InvalidJson):
            read_body(exchange, body, self.faults)
            if may_edit and exchange.mode is Mode.STEER:
                exchange.aim_at(self.dispatcher.resolver.served_model(exchange.api, exchange.parsed.model))
            if may_edit:
                body = self.forwarder.rewrite_body(
                    exchange, body, exchange.request.served_model, response_is_editable
                )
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
        checks.check_path(exchange.config, exchange.api, exchange.head.path)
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
        return list_models(
            self.catalog, exchange.principal, exchange.head.path_id, exchange.head.is_from_anthropic_sdk
        )

    def _answer_locally(self, exchange: Exchange, body: bytes) -> LocalReply:
        exchange.answer(body)
        return LocalReply(body)

    def _screen(self, exchange: Exchange) -> None:
        """When enforcing, keeps the client's engine controls from the server."""
        if exchange.config.enforcing:
            exchange.screening = screen(
                (*exchange.head.engine_controls, *exchange.parsed.engine_controls),
                exchange.config.requests.allow_engine_fields,
                engine_priority(exchange.principal.rules.priority, exchange.request.batch),
                self.faults.engine_controls,
            )

    def _aim(self, exchange: Exchange, chooser: TargetChooser) -> None:
        """Points the request at the chooser's target, and gives back what it held for an earlier one."""
        if exchange.reservation:
            exchange.reservation.cancel()
            exchange.reservation = None
        exchange.aim_at(chooser.target.model, chooser.fallback_reason)
        if exchange.request.body_bytes:  # a body that is still to come is announced with its request
            exchange.announce()
