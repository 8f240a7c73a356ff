"""One request's life. Envoy's streams and batch lines both drive it, in this order:

    identify, read, answer, admit, upstream_headers and upstream_body, begin_reply, feed ..., settle

Any step up to `begin_reply` may raise a Refusal, which the driver hands to `refuse`. `settle` must follow on
every path. When only metering, no step refuses and nothing is picked.
"""

import os
import time
from collections.abc import Awaitable, Collection, Mapping

from msgspec.structs import replace

from extproc.domain.values import Body, Outcome, Refusal, Request, Result, Usage
from extproc.exchange import headers as names
from extproc.exchange import resolution
from extproc.exchange.gateway import Gateway
from extproc.exchange.placement import Placement
from extproc.exchange.response_tracker import ResponseTracker
from extproc.exchange.rewriting import rewrite_request
from extproc.formats.apis import Api, canonical_path, find_api
from extproc.formats.errors import error_body, error_type
from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.reply import Edits
from extproc.formats.request import ParsedRequest, read_request
from extproc.routing.lease import Lease
from extproc.routing.stored_responses import ResponseOwner
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import UNIDENTIFIED, Principal
from extproc.usage.prices import cost_of

CLIENT_LEFT = 408
DEADLINE_EXCEEDED = Refusal(504, "deadline_exceeded", "The request ran past the gateway's deadline.")


class Exchange:
    def __init__(
        self,
        gateway: Gateway,
        method: str,
        target: str,
        headers: Mapping[str, str],
        *,
        observing: bool = False,
        batch: bool = False,
    ) -> None:
        """`observing` means that nothing we say is applied, as in Envoy's observability mode."""
        self._gateway = gateway
        self._config = config = gateway.config.current
        self._started = time.monotonic()
        self.steering = not (observing or config.meter_only) or batch
        seconds = config.requests.deadline_seconds
        self.deadline = self._started + seconds if seconds and self.steering and not batch else None
        self._path = canonical_path(target)
        self.api, self._path_id = find_api(method, self._path)
        self._may_be_opaque = "content-encoding" in headers or "multipart/" in headers.get("content-type", "")
        self.request = _describe(method, self._path, self.api, headers, batch)
        self.watch: ResponseTracker | None = None
        self._placement = Placement(gateway)
        self._ask = ParsedRequest()
        self._refusal: Refusal | None = None
        self._edits = Edits()
        self._prompt: Body | None = None
        self._first_token: float | None = None
        self._announced = self._forwarded = False
        self._stores_response = self.api.operation == "responses"
        self._outcome: Outcome | None = None
        gateway.outcomes.expect()

    @property
    def lease(self) -> Lease | None:
        return self._placement.lease

    @property
    def model(self) -> str:
        return self.request.served_model or (self.watch.reading.model if self.watch else "")

    def identify(self, headers: Mapping[str, str]) -> None:
        try:
            self.act_for(TenantDirectory(self._gateway.config).identify(headers))
        except Refusal:
            if self.steering:
                raise

    def act_for(self, principal: Principal) -> None:
        """In place of `identify`, for a request whose tenant is already known."""
        self.request = replace(self.request, tenant=principal.tenant, key_name=principal.key_name)
        if self.steering:
            principal.check_not_suspended()
            resolution.check_path(self._config, self.api, self._path)

    def read(self, body: bytes | None) -> None:
        """None is a body that Envoy does not show us before the pick. It may be read later."""
        guarding = self.steering and not self._forwarded
        if body is None and guarding and self._config.enforcing:
            raise resolution.unusable_body_mode("request")
        try:
            readable = self._parse(body, guarding)
            if guarding:
                tenant = self.request.tenant
                resolution.check_ask(self._gateway, tenant, self.api, self._ask, body if readable else None)
        finally:
            if body is not None:
                self._announce(body)

    def answer(self) -> bytes | None:
        """The JSON reply, if the request is one that we answer ourselves."""
        if not self.steering or self.api.kind != "models":
            return None
        body = resolution.list_models(self._gateway, self.request.tenant, self._path_id)
        self.begin_reply(200, {}, may_edit=False)
        self.feed(body, end=True)
        return body

    def admit(self, subset: Collection[str] | None = None) -> Awaitable[None] | None:
        """Reserves against limits, then places. Gives something to await only if that takes waiting."""
        if not self.steering:
            return None
        stored = self._path_id if self.api.kind == "stored_response" else self._ask.previous_response_id
        # We keep no view of the body, which must not live as long as the stream.
        ask, self._ask = self._ask, replace(self._ask, prompt=())
        return self._placement.admit(self.request, self.api, ask, stored, subset)

    def upstream_headers(self) -> tuple[dict[str, str], list[str]]:
        """The headers to set and those to remove. From here on the request counts as sent."""
        self._forwarded = True
        config = self._config
        setting = {names.TENANT: names.header_text(self.request.tenant)}
        if self.lease:
            pick = self.lease.pick
            setting |= {names.DESTINATION: ",".join((pick.endpoint, *pick.fallbacks)), names.POOL: pick.pool}
        removing = [*names.OWNED, "accept-encoding"]
        if self.request.key_name or (config.tenant_header and self.steering):
            removing += names.CREDENTIALS
            if config.upstream_api_key:
                setting["authorization"] = f"Bearer {config.upstream_api_key}"
        return setting, [name for name in removing if name not in setting]

    def upstream_body(self, body: bytes, reply_is_editable: bool = True) -> bytes:
        """The very same object if nothing changes."""
        engine = (
            self.lease.endpoint.engine if self.lease else self._gateway.catalog.engine_of(self._ask.model)
        )
        body, self._edits = rewrite_request(
            body, self.api, self._ask, self.request.served_model, engine, self._config, reply_is_editable
        )
        return body

    def begin_reply(
        self, status: int, headers: Mapping[str, str], served_by: str = "", *, may_edit: bool = True
    ) -> None:
        self._announce(None)
        if served_by:
            self._placement.answered_by(served_by, self.request, status)
        config = self._config
        keep = config.recorder.max_body_bytes if config.record_bodies or config.log.text else 0
        self.watch = ResponseTracker(
            self.api, self._ask, status, headers, self._edits if may_edit else None, keep
        )

    def reply_headers(self) -> dict[str, str]:
        headers = {names.REQUEST_ID: self.request.id}
        if self.request.served_model:
            headers[names.MODEL] = names.header_text(self.request.served_model)
        if reservation := self._placement.reservation:
            headers |= reservation.headers
        if self._config.debug_headers:
            headers[names.WENT_INTO_RESPONSE_HEADERS] = "true"
            if endpoint := self._placement.address:
                headers[names.ENDPOINT] = endpoint
        return headers

    def feed(self, chunk: bytes, end: bool) -> bytes:
        """Takes a chunk of the reply and gives what to send on: the very same object if nothing changes."""
        watch = self.watch
        assert watch is not None
        out = watch.feed(chunk, end)
        if self._first_token is None and watch.has_text:
            self._first_token = time.monotonic() - self._started
            if self.lease:
                self._gateway.faults.contain(self.lease.first_token)
        if self._stores_response and watch.reading.response_id and self.lease:
            self._stores_response = False
            home = ResponseOwner(self.request.tenant, self.lease.endpoint.key, self.lease.endpoint.pool)
            self._gateway.router.responses.remember(watch.reading.response_id, home)
        if self.deadline and time.monotonic() > self.deadline and not (watch.ended or watch.reading.finished):
            out += watch.interrupt(DEADLINE_EXCEEDED) or b""
        return out

    def end_reply(self) -> None:
        """The reply has no body, or no more of it that Envoy will show us."""
        assert self.watch is not None
        self.watch.ended = True

    def refuse(self, refusal: Refusal) -> bytes:
        """Notes an error of ours, or of Envoy's, as the reply, and gives its body."""
        # Its traceback leads back here through frames that hold the body, a cycle that would keep both.
        refusal.__traceback__ = refusal.__context__ = None
        self._refusal = refusal
        return self._refusal_body(refusal)

    def abandon(self, reason: Refusal) -> None:
        """Settles without billing any part of a reply. Does nothing to an exchange that has settled."""
        self.watch = None
        self.refuse(reason)
        self.settle()

    def settle(self) -> Outcome:
        """Safe to call again: only the first call counts."""
        if self._outcome is None:
            gateway = self._gateway
            self._placement.leave_queue()
            self._announce(None)
            self._outcome = outcome = self._conclude()
            if self.watch and self.watch.problem:
                gateway.faults.parse_failures[self.watch.problem] += 1
            self._placement.release(outcome)
            gateway.outcomes.publish(outcome)
        return self._outcome

    def _parse(self, body: bytes | None, guarding: bool) -> bool:
        if not body:
            return False
        if self._config.log.text:
            self._prompt = Body(body[: self._config.recorder.max_body_bytes], len(body))
        self.request = replace(self.request, body_bytes=len(body))
        try:
            self._ask = ask = read_request(body, self.api.dialect)
        except InvalidJson as error:
            if not self.api.takes_json or (self._may_be_opaque and not self._config.enforcing):
                return False
            self._gateway.faults.parse_failures["request"] += 1
            if guarding:
                raise Refusal(400, "invalid_json", f"The request body is not valid JSON: {error}.") from None
            return False
        aliased = self.steering and self.api.takes_json
        served = self._gateway.catalog.served_name(ask.model) if aliased else ask.model
        self.request = replace(
            self.request, model=ask.model, served_model=served, stream=ask.stream, parameters=ask.parameters
        )
        if not guarding:
            ask.prompt = ()  # nothing is left to pick
        return True

    def _announce(self, body: bytes | None) -> None:
        if not self._announced:
            self._announced = True
            self._gateway.outcomes.announce(self.request, body if self._config.record_bodies else None)

    def _refusal_body(self, refusal: Refusal) -> bytes:
        return error_body(refusal, self.api.dialect if self.request.method else None)

    def _conclude(self) -> Outcome:
        watch, refusal = self.watch, self._refusal
        usage, reply = (watch.usage(), watch.body()) if watch else (None, None)
        result: Result
        if refusal:
            status, kind, code = refusal.status, error_type(refusal.status), refusal.code
            result = "server_error" if self._forwarded and status >= 500 else "rejected"
            if not watch and self._config.record_bodies:
                body = self._refusal_body(refusal)
                reply = Body(body, len(body))
        elif watch:
            status, (result, kind, code) = watch.status, watch.verdict()
        else:
            status, result, kind, code = CLIENT_LEFT, "aborted", "aborted", "connection_closed"
            if self._forwarded and self.api.kind == "inference":
                usage = Usage(self._ask.prompt_tokens, source="estimated")
        reading = watch.reading if watch else None
        return Outcome(
            request=self.request,
            result=result,
            status=status,
            model=self.model,
            usage=usage,
            cost=cost_of(usage, self.model, self._gateway.config.current, self._gateway.catalog)
            if usage
            else 0,
            pick=self.lease.pick if self.lease else None,
            pool=self.lease.endpoint.pool if self.lease else "",
            endpoint=self._placement.address,
            response_id=reading.response_id if reading else "",
            response_model=reading.model if reading else "",
            finish_reasons=tuple(r for _, r in sorted(reading.finish_reasons.items())) if reading else (),
            error_type=kind,
            error_code=code,
            duration=time.monotonic() - self._started,
            queued=self._placement.queued_seconds,
            first_token=self._first_token,
            prompt=self._prompt,
            reply=reply,
        )


def _describe(method: str, path: str, api: Api, headers: Mapping[str, str], batch: bool) -> Request:
    return Request(
        id="req_" + os.urandom(12).hex(),
        received_at=time.time(),
        method=method[:16],
        path=path[:256],
        operation=api.operation,
        dialect=api.dialect,
        tenant=UNIDENTIFIED.tenant,
        batch=batch,
        user_agent=headers.get("user-agent", "")[:256],
        client_request_id=headers.get(names.REQUEST_ID, "")[:128],
        traceparent=headers.get("traceparent", "")[:128],
        tracestate=headers.get("tracestate", "")[:512],
    )
