"""One attempt at one line, down the same path as a live request."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp

from extproc.batch.results import failed, replied
from extproc.batch.throttle import BatchThrottle, RunningLine
from extproc.config.schema import MIB
from extproc.domain.batches import Batch, Line, LineResult
from extproc.domain.values import Refusal
from extproc.exchange.exchange import Exchange
from extproc.exchange.gateway import Gateway
from extproc.fleet.endpoint import Endpoint
from extproc.formats.jsonbytes import fields, remove_member, set_member, small_value, text
from extproc.tenants.principal import Principal
from extproc.usage.ledger import LedgerEntryBuilder

ATTEMPT_SECONDS = 3600
MAX_REPLY_BYTES = 64 * MIB
_CONNECTING = aiohttp.ClientTimeout(sock_connect=5)
_JSON = {"content-type": "application/json"}
# Settles as `rejected`, so it is neither billed nor held against the server.
_INTERRUPTED = Refusal(409, "batch_line_interrupted", "The line was stopped before it finished.")


class AdmittedLine(NamedTuple):
    exchange: Exchange
    body: bytes


class Attempt(NamedTuple):
    result: LineResult | None  # None if the line got no fair try, which must not count against it
    retryable: bool = False  # another attempt could do better
    endpoint: str = ""
    retry_after: float = 0


class Sender:
    def __init__(
        self,
        gateway: Gateway,
        http: aiohttp.ClientSession,
        throttle: BatchThrottle,
        entry_builder: LedgerEntryBuilder,
    ) -> None:
        self._gateway, self._http, self._throttle, self._entry_builder = (
            gateway,
            http,
            throttle,
            entry_builder,
        )

    async def place(self, batch: Batch, line: Line, avoid: str) -> AdmittedLine | Attempt:
        """Waits for an endpoint with room. Gives an Attempt if the gateway itself refuses the line."""
        gateway = self._gateway
        body, model, has_a_home = self._prepare(batch, line.data)
        # The long wait comes first, so that the request is timed and booked from when it can run.
        await self._throttle.room(lambda: self._serving(model, avoid))
        config = gateway.config.current
        was_removed = config.keys and batch.tenant not in config.tenants_by_name
        if was_removed or config.rules_for(batch.tenant).suspended or not gateway.fleet.endpoints:
            return Attempt(None, retryable=True, retry_after=1)
        exchange = Exchange(gateway, "POST", batch.endpoint, _JSON | {"x-request-id": batch.id}, batch=True)
        try:
            exchange.act_for(Principal(batch.tenant, batch.key_name))
            exchange.read(body)
            roomy = await self._throttle.room(lambda: self._serving(exchange.model, avoid))
            if waiting := exchange.admit(None if has_a_home else roomy or None):
                await waiting
            return AdmittedLine(exchange, exchange.upstream_body(body))
        except Refusal as refusal:
            error = exchange.refuse(refusal)
            exchange.settle()
            retryable = refusal.status == 503 or "retry-after" in refusal.headers
            if retryable and refusal.headers.get("x-should-retry") != "false":
                return Attempt(None, retryable=True, retry_after=float(refusal.headers.get("retry-after", 1)))
            return Attempt(replied(line, refusal.status, exchange.request.id, error))
        except BaseException:
            exchange.abandon(_INTERRUPTED)
            raise

    async def send(self, line: Line, placed: AdmittedLine) -> Attempt:
        exchange, failure = placed.exchange, _INTERRUPTED
        assert exchange.lease is not None
        endpoint, limit = exchange.lease.endpoint, asyncio.timeout(ATTEMPT_SECONDS)

        def stop() -> None:
            if not limit.expired():
                limit.reschedule(0)

        flight = RunningLine(len(placed.body), exchange.lease.pick, stop)
        try:
            async with limit:
                with self._throttle.flying(endpoint, flight):
                    return await self._post(line, placed, endpoint.address)
        except (aiohttp.ClientError, OSError) as error:
            if flight.preempted:
                return Attempt(None, retryable=True)
            failure = Refusal(
                502, "upstream_lost", f"The model server did not answer ({type(error).__name__})."
            )
            never_sent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            return Attempt(
                None if never_sent else failed(line, failure.code, failure.message), True, endpoint.address
            )
        finally:
            exchange.abandon(failure)

    async def _post(self, line: Line, placed: AdmittedLine, address: str) -> Attempt:
        exchange = placed.exchange
        headers = _JSON | exchange.upstream_headers()[0]
        if key := self._gateway.config.current.upstream_api_key:
            headers["authorization"] = f"Bearer {key}"
        url, body = f"http://{address}{exchange.request.path}", bytearray()
        async with self._http.post(
            url, data=placed.body, headers=headers, timeout=_CONNECTING, allow_redirects=False
        ) as reply:
            seen = {name.lower(): value for name, value in reply.headers.items()}
            exchange.begin_reply(reply.status, seen)
            async for chunk in reply.content.iter_any():
                body += exchange.feed(chunk, end=False)[: MAX_REPLY_BYTES + 1 - len(body)]
            body += exchange.feed(b"", end=True)
        entry = self._entry_builder.entry(exchange.settle())
        if len(body) > MAX_REPLY_BYTES:
            return Attempt(
                failed(line, "reply_too_large", f"The reply is over {MAX_REPLY_BYTES} bytes.", entry)
            )
        result = replied(line, reply.status, exchange.request.id, bytes(body), entry)
        retry_after = float(seen["retry-after"]) if seen.get("retry-after", "").isdecimal() else 0
        return Attempt(result, reply.status in (408, 429) or reply.status >= 500, address, retry_after)

    def _prepare(self, batch: Batch, body: bytes) -> tuple[bytes, str, bool]:
        """The body to send, its model, and whether it follows a response that one endpoint stores."""
        found = fields(body)
        for name in found.keys() & {"stream", "stream_options", "background"}:
            body = set_member(remove_member(body, name), name, b"null", add=False)  # it may be repeated
        if batch.endpoint == "/v1/responses" and self._gateway.config.current.batches.store_responses:
            body = set_member(body, "store", b"true")
        return (
            body,
            text(small_value(found.get("model")), 512),
            bool(small_value(found.get("previous_response_id"))),
        )

    def _serving(self, model: str, avoid: str) -> Sequence[Endpoint]:
        catalog, alias = self._gateway.catalog, self._gateway.config.current.aliases.get(model)
        names = [target.model for target in alias.targets if target.weight] if alias else [model]
        endpoints = (
            [each for name in names for each in catalog.serving(name)] if model else catalog.any_endpoints()
        )
        return [endpoint for endpoint in endpoints if endpoint.address != avoid] or endpoints
