"""One attempt at one line, down the same path as a live request."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import aiohttp

from extproc.batch.results import cancelled, failed, replied
from extproc.batch.throttle import BatchThrottle, RunningLine
from extproc.config.tuning import MIB
from extproc.domain.batches import Batch, Line, LineResult
from extproc.domain.values import Refusal
from extproc.exchange.exchange import Exchange, Mode
from extproc.exchange.forwarding import Forward
from extproc.exchange.pipeline import RequestPipeline
from extproc.exchange.route import RouteTarget
from extproc.fleet.endpoint import Endpoint
from extproc.formats.jsonbytes import fields, remove_members, set_member, small_value, text
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import Principal
from extproc.usage.ledger import LedgerEntryBuilder
from extproc.usage.limits.checks import NEVER_FITS

ATTEMPT_SECONDS = 3600
MAX_REPLY_BYTES = 64 * MIB
# A server that answers one of these is busy or away, which says nothing of the line.
BUSY_STATUSES = (429, 502, 503, 529)
_CONNECTING = aiohttp.ClientTimeout(sock_connect=5)
_JSON = {"content-type": "application/json"}
# Settles as `rejected`, so it is neither billed nor held against the server.
_INTERRUPTED = Refusal(409, "batch_line_interrupted", "The line was stopped before it finished.")


class AdmittedLine(NamedTuple):
    """A line that has its lease, and is ready to be sent."""

    exchange: Exchange
    forward: Forward
    interrupted: asyncio.Future[None]  # done once its exchange is stopped


class Attempt(NamedTuple):
    """How one try at a line ended."""

    result: LineResult | None  # None if the line got no fair try, which must not count against it
    retryable: bool = False  # another attempt could do better
    endpoint: str = ""
    retry_after: float = 0


@dataclass(frozen=True)
class _LineSource:
    """A line, as the pipeline's `Source`."""

    principal: Principal
    body: bytes
    follows_stored_response: bool
    wait_for_room: Callable[[Sequence[str]], Awaitable[list[str]]]
    interrupted: asyncio.Future[None]
    shows_whole_response = True

    def identify(self, tenants: TenantDirectory) -> Principal:
        return self.principal

    async def read_body(self) -> bytes:
        return self.body

    def while_wanted(self) -> AbstractContextManager[object]:
        return nullcontext()  # a line that is no longer wanted is cancelled

    async def allowed_addresses(self, target: RouteTarget) -> Collection[str] | None:
        with_room = await self.wait_for_room([target.model])
        return None if self.follows_stored_response else with_room or None

    def interrupt(self) -> None:
        self.interrupted.set_result(None)


class Sender:
    """Admits lines through the pipeline, and posts them straight to their endpoints."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        http: aiohttp.ClientSession,
        throttle: BatchThrottle,
        entry_builder: LedgerEntryBuilder,
    ) -> None:
        self._pipeline = pipeline
        self._http = http
        self._throttle = throttle
        self._entry_builder = entry_builder

    async def place(self, batch: Batch, line: Line, avoid: str) -> AdmittedLine | Attempt:
        """Waits for an endpoint with room. Gives an Attempt if the gateway itself refuses the line."""
        pipeline = self._pipeline
        body, model, follows_stored_response = self._prepare(batch, line.data)
        # The long wait comes first, so that the request is timed and booked from when it can run.
        wait_for_room = partial(self._wait_for_room, avoid)
        await wait_for_room([target.model for target in pipeline.catalog.expand(model) if target.weight])
        principal = pipeline.tenants.find(batch.tenant, batch.key_name)
        if principal is None or principal.rules.suspended or not pipeline.dispatcher.fleet.endpoints:
            return Attempt(None, retryable=True, retry_after=1)
        interrupted = asyncio.get_running_loop().create_future()
        source = _LineSource(principal, body, follows_stored_response, wait_for_room, interrupted)
        headers = _JSON | {"x-request-id": batch.id}
        exchange = pipeline.open("POST", batch.endpoint, headers, Mode.STEER, batch=True)
        try:
            forward = await pipeline.run(exchange, source)
            assert isinstance(forward, Forward)
            return AdmittedLine(exchange, forward, interrupted)
        except Refusal as refusal:
            error = exchange.refuse(refusal)
            exchange.settle()
            is_passing = refusal.status == 503 or "retry-after" in refusal.headers
            if is_passing and refusal.code != NEVER_FITS:
                return Attempt(None, retryable=True, retry_after=float(refusal.headers.get("retry-after", 1)))
            return Attempt(replied(line, refusal.status, exchange.request.id, error))
        except BaseException:
            exchange.abandon(_INTERRUPTED)
            raise

    async def send(
        self, line: Line, admitted: AdmittedLine, is_batch_cancelled: Callable[[], bool]
    ) -> Attempt:
        """A line that its tenant cancels is billed as a hang-up. One that we interrupt is free."""
        exchange = admitted.exchange
        lease = exchange.placement.lease
        assert lease is not None
        address = lease.endpoint.address
        failure = _INTERRUPTED
        limit = asyncio.timeout(ATTEMPT_SECONDS)

        def stop() -> None:
            with suppress(RuntimeError):  # the attempt is over
                limit.reschedule(0)

        admitted.interrupted.add_done_callback(lambda _: stop())
        running = RunningLine(exchange.request.body_bytes, lease.pick, stop)
        try:
            async with limit:
                with self._throttle.running(lease.endpoint, running):
                    return await self._post(line, admitted, address)
        except asyncio.CancelledError:
            if not is_batch_cancelled():
                raise
            return Attempt(cancelled(line, self._entry_builder.entry(await exchange.final_outcome())))
        except (aiohttp.ClientError, OSError) as error:
            if exchange.stopped_by:
                return _ended_by_limit(line, exchange, exchange.stopped_by.error)
            if running.preempted:
                return Attempt(None, retryable=True)
            message = f"The model server did not answer ({type(error).__name__})."
            failure = Refusal(502, "upstream_lost", message)
            never_sent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            return Attempt(None if never_sent else failed(line, failure.code, message), True, address)
        finally:
            exchange.abandon(failure)

    async def _wait_for_room(self, avoid: str, served_models: Sequence[str]) -> list[str]:
        """Gives the addresses that can take a line for any of these models; none only if none serves them.

        `avoid` is the address that failed the line's last attempt, which is used only if there is no other.
        """
        catalog = self._pipeline.catalog

        def serving() -> Sequence[Endpoint]:
            groups = (catalog.serving(model) if model else catalog.any_endpoints() for model in served_models)
            endpoints = [endpoint for group in groups for endpoint in group]
            return [endpoint for endpoint in endpoints if endpoint.address != avoid] or endpoints

        return await self._throttle.wait_for_room(serving)

    async def _post(self, line: Line, admitted: AdmittedLine, address: str) -> Attempt:
        exchange, forward, _ = admitted
        url = f"http://{address}{exchange.request.path}"
        headers = _JSON | forward.headers.setting
        body = bytearray()
        async with self._http.post(
            url, data=forward.body, headers=headers, timeout=_CONNECTING, allow_redirects=False
        ) as reply:
            seen = {name.lower(): value for name, value in reply.headers.items()}
            exchange.begin_response(reply.status, seen)
            async for chunk in reply.content.iter_any():
                body += exchange.feed(chunk, end=False)[: MAX_REPLY_BYTES + 1 - len(body)]
            body += exchange.feed(b"", end=True)
        retry_after = float(seen["retry-after"]) if seen.get("retry-after", "").isdecimal() else 0
        if reply.status in BUSY_STATUSES:
            if exchange.reservation:  # hours of such tries must not use up a limit on requests
                exchange.reservation.cancel()
            exchange.settle()
            return Attempt(None, True, address, retry_after)
        entry = self._entry_builder.entry(await exchange.final_outcome())
        if len(body) > MAX_REPLY_BYTES:
            message = f"The reply is over {MAX_REPLY_BYTES} bytes."
            return Attempt(failed(line, "reply_too_large", message, entry))
        result = replied(line, reply.status, exchange.request.id, bytes(body), entry)
        return Attempt(result, reply.status == 408 or reply.status >= 500, address, retry_after)

    def _prepare(self, batch: Batch, body: bytes) -> tuple[bytes, str, bool]:
        """The body to send, its model, and whether it follows a response that one endpoint stores."""
        found = fields(body)
        if live_only := found.keys() & {"stream", "stream_options", "background"}:
            body = remove_members(body, *live_only)
        if batch.endpoint == "/v1/responses" and self._pipeline.config.current.batches.store_responses:
            body = set_member(body, "store", b"true")
        model = text(small_value(found.get("model")), 512)
        return body, model, bool(small_value(found.get("previous_response_id")))


def _ended_by_limit(line: Line, exchange: Exchange, refusal: Refusal) -> Attempt:
    """The line is tried again when its limit has room. The ledger takes this try from its outcome."""
    error = exchange.refuse(refusal)
    exchange.settle()
    return Attempt(replied(line, refusal.status, exchange.request.id, error), retryable=True)
