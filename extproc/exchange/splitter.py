"""Has one pod read a request's prompt for another, by the decoder's protocol.

vLLM      We call the prefiller, wait, and put the handle that it gives into the decoder's request.
SGLang    Both get the same body at once. We send the prefiller's copy, and drop its reply.
llm-d     A helper in the decoder's pod does either of those. We only name the prefiller in a header.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

import aiohttp
import structlog
from msgspec.structs import replace

from extproc.config.upstreams import Prefill
from extproc.domain.address import split_address
from extproc.domain.values import PrefillResult, Refusal, Split
from extproc.exchange import headers as names
from extproc.exchange.exchange import Exchange
from extproc.exchange.forwarding import Forward
from extproc.exchange.prefill import RemotePrefill
from extproc.exchange.rewriting import HeaderChanges
from extproc.fleet.engines import engine_named
from extproc.formats import handoff
from extproc.formats.jsonbytes import fields
from extproc.routing.lease import Lease
from extproc.routing.splitting import SplitPlanner
from extproc.routing.verdict import Verdict
from extproc.telemetry import is_due_for_log

# Left of a handle's life for Envoy to reach the decoder, with its retries, and for that to tokenize.
HANDLE_MARGIN_SECONDS = 5
MAX_REPLY_BYTES = 16 * 1024 * 1024

_CONNECTING = aiohttp.ClientTimeout(sock_connect=1)
_DECODERS_OWN_HEADERS = (":path", names.DESTINATION, names.POOL, names.RANK)
_OWN_SPLIT_FIELDS = ("kv_transfer_params", "bootstrap_room")
_VERDICTS_BY_STATUS = {429: Verdict.BUSY, 503: Verdict.UNAVAILABLE}

log = structlog.get_logger()


class _PrefillFailed(Exception):
    def __init__(self, cause: str, verdict: Verdict, result: PrefillResult = "failed") -> None:
        super().__init__(cause)
        self.verdict = verdict
        self.result = result


class Splitter:
    """The pipeline's step for a request whose decoder is in a pool with prefillers."""

    def __init__(self, planner: SplitPlanner, http: aiohttp.ClientSession) -> None:
        self._planner = planner
        self._http = http
        self._failures = 0

    def applies_to(self, exchange: Exchange) -> bool:
        lease = exchange.placement.lease
        return lease is not None and lease.endpoint.pool in self._planner.pools

    async def split(self, exchange: Exchange, forward: Forward) -> Forward:
        """Gives what the decoder is to get. It holds its place already, so nothing queues after this."""
        decode = exchange.placement.lease
        assert decode is not None
        settings = self._planner.pools[decode.endpoint.pool].settings
        # Only we may name the peer that a helper dials.
        removing = (*forward.headers.removing, names.PREFILLER)
        whole = Forward(HeaderChanges(forward.headers.setting, removing), forward.body)
        if not exchange.api.generates_text:
            return whole
        engine = engine_named(decode.endpoint.engine)
        has_helper = decode.endpoint.has_helper if settings.helper is None else settings.helper
        if not (forward.body and _can_split(exchange, has_helper, decode)):
            decode.pick = replace(decode.pick, split=Split("unsupported"))
            return whole

        is_required = engine.handoff == "room" and decode.endpoint.role == "decode"
        waits = engine.handoff == "handle" and not has_helper
        seconds = _seconds_to_wait(exchange, settings, decode) if waits else math.inf
        split, lease = self._planner.plan(
            decode,
            is_required=is_required,
            shows_end=exchange.parsed.stream or not has_helper,
            max_seconds=seconds,
        )
        decode.pick = replace(decode.pick, split=split)
        if lease is None:
            if is_required:
                raise _no_prefiller()
            return whole
        prefill = RemotePrefill(lease, decode, exchange.clock)
        exchange.placement.prefill = prefill
        if has_helper:
            setting = forward.headers.setting | {names.PREFILLER: lease.endpoint.address}
            return Forward(HeaderChanges(setting, forward.headers.removing), forward.body)
        found = fields(forward.body)
        if not waits:
            return replace(whole, body=await self._open_room(exchange, whole, found, prefill, settings))
        try:
            handle = await self._fetch_handle(exchange, whole, found, prefill, settings, seconds)
        except _PrefillFailed as failure:
            self._fail(prefill, failure)
            decode.set_prefilled(False)
            return whole
        return replace(whole, body=handoff.with_handle(found, handle))

    async def _fetch_handle(
        self,
        exchange: Exchange,
        forward: Forward,
        found: handoff.Fields,
        prefill: RemotePrefill,
        settings: Prefill,
        seconds: float,
    ) -> bytes:
        give_up_at = exchange.clock() + seconds
        too_late = _PrefillFailed(f"no reply in {seconds:.0f} s", Verdict.TIMED_OUT, "timed_out")
        body = handoff.asking_for_handle(found, exchange.api)
        reply = bytearray()
        try:
            async with asyncio.timeout(seconds), self._post(exchange, forward, prefill, body) as response:
                _check_status(response)
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > MAX_REPLY_BYTES:
                        raise _PrefillFailed("the reply is too large", Verdict.UNKNOWN)
        except aiohttp.ClientError as error:
            raise _broke(error) from None
        except TimeoutError:
            raise too_late from None
        if exchange.clock() > give_up_at:  # we were held up ourselves, and the reply beat the timer
            raise too_late
        read = handoff.read_handle(bytes(reply), exchange.api)
        if read is None:
            raise _PrefillFailed("its reply has no kv_transfer_params", Verdict.FAILED, "no_handle")
        prefill.use_handle(read[1], settings.lease_seconds)
        return read[0]

    async def _open_room(
        self,
        exchange: Exchange,
        forward: Forward,
        found: handoff.Fields,
        prefill: RemotePrefill,
        settings: Prefill,
    ) -> bytes:
        """Begins the prefiller's call, and gives the body for both once it has connected.

        A decoder would wait minutes for a prefiller that never got the request.
        """
        prefiller = prefill.lease.endpoint
        host = split_address(prefiller.address)[0]
        rank = prefill.lease.pick.rank
        body = handoff.with_room(found, host, settings.bootstrap_port, rank, len(prefiller.ranks))
        connected = asyncio.Event()
        posting = self._post(exchange, forward, prefill, _announcing(body, connected), len(body))
        prefill.call = asyncio.create_task(self._drop_reply(posting, prefill))
        prefill.call.add_done_callback(lambda _: connected.set())
        await connected.wait()
        if prefill.has_failed:
            raise _no_prefiller()
        return body

    async def _drop_reply(
        self, posting: AbstractAsyncContextManager[aiohttp.ClientResponse], prefill: RemotePrefill
    ) -> None:
        try:
            async with posting as response:
                _check_status(response)
                async for _ in response.content.iter_any():
                    pass
        except aiohttp.ClientError as error:
            self._fail(prefill, _broke(error))
        except _PrefillFailed as failure:
            self._fail(prefill, failure)
        else:
            prefill.succeed()

    def _post(
        self,
        exchange: Exchange,
        forward: Forward,
        prefill: RemotePrefill,
        body: bytes | AsyncIterator[bytes],
        length: int | None = None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """The prefiller gets the decoder's path, credentials and priority."""
        setting = forward.headers.setting
        headers = {"content-type": "application/json", names.REQUEST_ID: exchange.request.id}
        if exchange.head.authorization:
            headers["authorization"] = exchange.head.authorization
        headers |= {name: value for name, value in setting.items() if name not in _DECODERS_OWN_HEADERS}
        if length is not None:
            headers["content-length"] = str(length)
        if (rank := prefill.lease.pick.rank) is not None:
            headers[names.RANK] = str(rank)
        prefiller = prefill.lease.endpoint
        prefiller.progress.note_sent(exchange.clock())
        url = f"http://{prefiller.address}{setting.get(':path', exchange.head.path)}"
        return self._http.post(url, data=body, headers=headers, timeout=_CONNECTING, allow_redirects=False)

    def _fail(self, prefill: RemotePrefill, failure: _PrefillFailed) -> None:
        prefill.end(failure.result, failure.verdict)
        self._failures += 1
        if is_due_for_log(self._failures):
            log.warning("a prefill failed", endpoint=prefill.lease.endpoint.address, error=str(failure))


def _can_split(exchange: Exchange, has_helper: bool, decode: Lease) -> bool:
    engine = engine_named(decode.endpoint.engine)
    parsed = exchange.parsed
    if exchange.api.dialect.name not in engine.handoff_dialects or not exchange.has_json_body:
        return False
    if any(each.name in _OWN_SPLIT_FIELDS and each.action == "refused" for each in parsed.engine_controls):
        return False  # a client that is allowed to has made its own arrangements
    if engine.handoff == "room":
        return decode.endpoint.role == "decode"
    if parsed.choices > 1 or parsed.may_score_prompt or parsed.previous_response_id or parsed.background:
        return False  # a handle has the blocks of one choice, and only the decoder has a stored history
    # The batch throttle counts a line from when it is placed, so that must take no time.
    return has_helper or not exchange.request.batch


def _seconds_to_wait(exchange: Exchange, settings: Prefill, decode: Lease) -> float:
    """The longest prefill whose handle is surely fresh, and that leaves the decoder time to do it all."""
    config = exchange.config
    bounds = [settings.lease_seconds - HANDLE_MARGIN_SECONDS]
    if exchange.deadline:
        bounds.append((exchange.deadline.at - exchange.clock()) / 2)
    pool = config.pools_by_name.get(decode.endpoint.pool)
    if not (pool and pool.prefill):  # then Envoy's timeout allows only for the queue, and a margin
        unspent = config.admission.max_wait_seconds - exchange.placement.queued_seconds
        bounds.append(max(0, unspent) + HANDLE_MARGIN_SECONDS)
    return min(bounds)


async def _announcing(body: bytes, connected: asyncio.Event) -> AsyncIterator[bytes]:
    connected.set()
    yield body


def _check_status(response: aiohttp.ClientResponse) -> None:
    status = response.status
    if status != 200:
        verdict = _VERDICTS_BY_STATUS.get(status, Verdict.FAILED if status >= 500 else Verdict.REFUSED)
        is_clients_fault = status in (400, 413, 422)
        raise _PrefillFailed(f"it answered {status}", verdict, "refused" if is_clients_fault else "failed")


def _broke(error: aiohttp.ClientError) -> _PrefillFailed:
    return _PrefillFailed(type(error).__name__, Verdict.BROKE)


def _no_prefiller() -> Refusal:
    message = "No server is ready to read this request's prompt."
    return Refusal(503, "no_ready_prefiller", message, {"retry-after": "5"})
