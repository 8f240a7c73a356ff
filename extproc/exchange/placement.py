"""What one request holds while it runs: a reservation against limits, and an endpoint or a place in line."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from extproc.domain.values import Outcome, Refusal, Request, Usage
from extproc.exchange import resolution
from extproc.exchange.gateway import Gateway
from extproc.formats.apis import Api
from extproc.formats.request import ParsedRequest
from extproc.routing.admission import Ticket
from extproc.routing.lease import Lease
from extproc.routing.request import RoutingRequest
from extproc.tenants.principal import Principal
from extproc.usage.limits import LimitReservation
from extproc.usage.prices import cost_of

# A client's follow-up can outrun another replica's news of its stored response. Half a second in all.
NEWS_WAITS_SECONDS = [0.002 * 2**doubling for doubling in range(8)]


class Placement:
    def __init__(self, gateway: Gateway) -> None:
        self.lease: Lease | None = None
        self.reservation: LimitReservation | None = None
        self.queued_seconds = 0.0
        self._gateway = gateway
        self._ticket: Ticket | None = None
        self._served_by = ""

    @property
    def address(self) -> str:
        return self._served_by or (self.lease.endpoint.address if self.lease else "")

    def admit(
        self,
        request: Request,
        api: Api,
        ask: ParsedRequest,
        stored_response: str,
        subset: Collection[str] | None,
    ) -> Awaitable[None] | None:
        """Gives something to await only if there is waiting to do, which for most requests there is not."""
        admit = partial(self._admit, request, api, ask, stored_response, subset)
        if stored_response and self._gateway.router.responses.may_be_replicating(
            stored_response, request.tenant
        ):
            return self._await_news_then(admit, stored_response, request.tenant)
        return admit()

    def answered_by(self, address: str, request: Request, status: int) -> None:
        """Counts the request against the endpoint that answered, which after a retry is not the pick."""
        gateway, lease = self._gateway, self.lease
        self._served_by = address
        if lease and lease.endpoint.address == address:
            return
        endpoint = gateway.fleet.at(address)
        if lease is None:
            self.lease = gateway.router.track(endpoint) if endpoint else None
            return
        if endpoint:
            lease.served_by(endpoint)
        confined = gateway.config.current.rules_for(request.tenant).models is not None
        expected = address in lease.pick.fallbacks or endpoint in gateway.catalog.serving(
            request.served_model
        )
        if confined and request.served_model and status < 500 and not expected:
            raise Refusal(502, "wrong_endpoint", "A server that does not serve this model answered.")

    def leave_queue(self) -> None:
        if self._ticket:  # it may have been granted a lease while the client was leaving
            self._ticket.cancel()
            self.lease, self._ticket = self.lease or self._ticket.lease, None

    def release(self, outcome: Outcome) -> None:
        if self.lease:
            self._gateway.faults.contain(self.lease.release, outcome)
        if self.reservation:
            self._gateway.faults.contain(self.reservation.settle, outcome)

    def _admit(
        self,
        request: Request,
        api: Api,
        ask: ParsedRequest,
        stored_response: str,
        subset: Collection[str] | None,
    ) -> Awaitable[None] | None:
        gateway = self._gateway
        home = resolution.find_home(gateway, request.tenant, stored_response) if stored_response else None
        rules = gateway.config.current.rules_for(request.tenant)
        demand = RoutingRequest(
            model=request.served_model,
            is_adapter=gateway.catalog.parent_of(request.served_model) is not None,
            prompt=ask.prompt,
            cache_salt=ask.cache_salt,
            prompt_tokens=ask.prompt_tokens,
            max_output_tokens=ask.max_tokens if api.generates_text else 0,
            stream=ask.stream,
            generates=api.kind == "inference" or (api.kind == "unknown" and bool(ask.prompt)),
            body_bytes=request.body_bytes,
            tenant=request.tenant,
            priority=rules.priority,
            batch=request.batch,
            pinned_to=home,
        )
        candidates = partial(resolution.candidates, gateway, api, request.served_model, subset, home)
        submit = partial(gateway.admission.submit, demand, candidates)
        if rules.limits:
            return self._reserve_then(submit, request, api, ask)
        self._ticket = submit()
        return None if self._take_decision() else self._wait()

    async def _await_news_then(
        self, admit: Callable[[], Awaitable[None] | None], response_id: str, tenant: str
    ) -> None:
        for seconds in NEWS_WAITS_SECONDS:
            await asyncio.sleep(seconds)
            if not self._gateway.router.responses.may_be_replicating(response_id, tenant):
                break
        if waiting := admit():
            await waiting

    async def _reserve_then(
        self, submit: Callable[[], Ticket], request: Request, api: Api, ask: ParsedRequest
    ) -> None:
        gateway, config = self._gateway, self._gateway.config.current
        assert gateway.limiter is not None
        output = (
            (ask.max_tokens or config.requests.default_max_tokens) * ask.choices if api.generates_text else 0
        )
        estimate = Usage(ask.prompt_tokens if api.billed else 0, output, source="estimated")
        # A request that names no model is billed for the one that answers, which may be the dearest.
        models = [request.served_model] if request.served_model else config.prices_by_model
        cost = max((cost_of(estimate, model, config, gateway.catalog) for model in models), default=0)
        open_ended = api.generates_text and not ask.max_tokens
        principal = Principal(request.tenant, request.key_name, config.rules_for(request.tenant))
        self.reservation = await gateway.limiter.reserve(
            principal, request, estimate, cost, open_ended=open_ended
        )
        self._ticket = submit()
        if not self._take_decision():
            await self._wait()

    async def _wait(self) -> None:
        assert self._ticket is not None
        decided, since = asyncio.Event(), time.monotonic()
        self._ticket.on_decided = decided.set
        try:
            while not self._take_decision():
                await decided.wait()
        finally:
            self.queued_seconds = time.monotonic() - since

    def _take_decision(self) -> bool:
        assert self._ticket is not None
        if self._ticket.refusal:
            raise self._ticket.refusal
        self.lease = self._ticket.lease
        if self.lease:
            self._ticket = None  # it leads to the prompt, which must not live as long as the stream
        return self.lease is not None
