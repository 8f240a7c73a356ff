"""Has one pod read a request's prompt for another, by the decoder's protocol.

vLLM      We call the prefiller, wait, and put the handle that it gives into the decoder's request.
SGLang    Both get the same body at once. We send the prefiller's copy, and drop its reply.
llm-d     A helper in the decoder's pod does either of those. We only name the prefiller in a header.
"""

import math

import aiohttp
import structlog
from msgspec.structs import replace

from extproc.config.upstreams import Prefill
from extproc.domain.values import Refusal, Split
from extproc.exchange import headers as names
from extproc.exchange.exchange import Exchange
from extproc.exchange.forwarding import Forward
from extproc.exchange.prefill import RemotePrefill
from extproc.exchange.prefill_call import PrefillCall
from extproc.exchange.rewriting import HeaderChanges
from extproc.fleet.engines import engine_named
from extproc.routing.lease import Lease
from extproc.routing.splitting import SplitPlanner
from extproc.telemetry import is_due_for_log

# Left of a handle's life for Envoy to reach the decoder, with its retries, and for that to tokenize.
HANDLE_MARGIN_SECONDS = 5

_DIALECTS = ("chat", "completions", "responses", "messages")
_OWN_SPLIT_FIELDS = ("kv_transfer_params", "bootstrap_room")

log = structlog.get_logger()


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
        if waits and not exchange.config.may_use_handles:
            decode.pick = replace(decode.pick, split=Split("may_retry"))
            return whole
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
            return replace(
                whole, headers=whole.headers.also_setting({names.PREFILLER: lease.endpoint.address})
            )
        call = PrefillCall(self._http, exchange, whole.headers, prefill, self._log_failure)
        if waits:
            handed_over = await call.fetch_handle(forward.body, seconds, settings.lease_seconds)
        else:
            handed_over = await call.open_room(forward.body, settings.bootstrap_port)
        if handed_over:
            return handed_over
        if is_required:
            raise _no_prefiller()
        decode.set_prefilled(False)
        return whole

    def _log_failure(self, address: str, cause: str) -> None:
        self._failures += 1
        if is_due_for_log(self._failures):
            log.warning("a prefill failed", endpoint=address, error=cause)


def _can_split(exchange: Exchange, has_helper: bool, decode: Lease) -> bool:
    engine = engine_named(decode.endpoint.engine)
    parsed = exchange.parsed
    if not (engine.handoff and exchange.api.dialect.name in _DIALECTS and exchange.has_json_body):
        return False
    if any(each.name in _OWN_SPLIT_FIELDS and each.action == "refused" for each in parsed.engine_controls):
        return False  # a client that is allowed to has made its own arrangements
    if engine.handoff == "room":
        return decode.endpoint.role == "decode"
    if parsed.choices > 1 or parsed.may_score_prompt or parsed.previous_response_id or parsed.background:
        return False  # a handle has the blocks of one choice, and only the decoder has a stored history
    if has_helper:
        return True
    if not parsed.stream and decode.endpoint.is_reachable and decode.endpoint.load is None:
        return False  # with its metrics off, nothing would show that a long reply began in time
    # The batch throttle counts a line from when it is placed, so that must take no time.
    return not exchange.request.batch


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


def _no_prefiller() -> Refusal:
    message = "No server is ready to read this request's prompt."
    return Refusal(503, "no_ready_prefiller", message, {"retry-after": "5"})
