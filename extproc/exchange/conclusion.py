"""Works out the `Outcome` of an exchange that has ended, or the state of an open one. It only reads."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from extproc.domain.values import Body, OpenState, Outcome, Usage
from extproc.exchange.billing import Billing
from extproc.exchange.ending import CLIENT_LEFT, Ending
from extproc.exchange.final_usage import final_usage
from extproc.fleet.engines import engine_named
from extproc.formats.errors import error_type

if TYPE_CHECKING:
    from extproc.exchange.exchange import Exchange


def conclude(exchange: "Exchange", billing: Billing) -> Outcome:
    ending = _ending(exchange)
    usage = _final_usage(exchange, ending)
    placement = exchange.placement
    model = exchange.model
    parser = exchange.response.parser if exchange.response else None
    return Outcome(
        request=exchange.request,
        result=ending.result,
        status=ending.status,
        error_type=ending.error_type,
        error_code=ending.error_code,
        model=model,
        was_sent=exchange.was_sent,
        counts_as_request=_counts_as_request(exchange, ending, usage),
        usage=usage,
        input_estimate=exchange.estimate.prompt_tokens if usage else 0,
        cost=billing.cost(usage, model),
        pick=placement.pick,
        pool=placement.pool,
        endpoint=placement.address,
        pod_names=placement.pod_names,
        wait_reason=placement.wait_reason,
        response_id=parser.response_id if parser else "",
        finish_reasons=parser.finish_reasons_in_order() if parser else (),
        duration=exchange.clock() - exchange.arrived_at,
        queued=placement.queued_seconds,
        first_token=exchange.first_token,
        prompt=exchange.logged_prompt,
        reply=_recorded_reply(exchange),
    )


def conclude_after_fault(exchange: "Exchange") -> Outcome:
    """An outcome that takes no working out, for when `conclude` has failed."""
    return Outcome(
        request=exchange.request,
        result="server_error",
        status=500,
        error_type="server_error",
        error_code="internal_error",
        model=exchange.request.served_model,
        was_sent=exchange.was_sent,
        counts_as_request=False,
        duration=exchange.clock() - exchange.arrived_at,
    )


def open_state(exchange: "Exchange") -> OpenState:
    placement = exchange.placement
    return OpenState(
        request=exchange.request,
        pick=placement.pick,
        pool=placement.pool,
        endpoint=placement.address,
        pod_names=placement.pod_names,
        wait_reason=placement.wait_reason,
    )


def usage_so_far(exchange: "Exchange") -> Usage | None:
    """What an open exchange would be billed if its client left now."""
    response = exchange.response
    if response and response.shows_work and not response.is_event_stream:
        return exchange.usage()  # the body is still arriving, and can be measured only once
    return _final_usage(exchange, CLIENT_LEFT)


def _ending(exchange: "Exchange") -> Ending:
    if exchange.refusal:
        return Ending.of_refusal(exchange.refusal, was_forwarded=exchange.forwarded_at is not None)
    ending = exchange.response.ending() if exchange.response else CLIENT_LEFT
    if exchange.stopped_by and ending.result == "aborted":  # it was silent, so no error could be written
        return replace(ending, error_type=error_type(429), error_code=exchange.stopped_by.error.code)
    return ending


def _final_usage(exchange: "Exchange", ending: Ending) -> Usage | None:
    if exchange.forwarded_at is None or exchange.api.kind != "inference":
        return exchange.usage()
    progress = exchange.placement.progress
    now = exchange.clock()
    began_at = exchange.forwarded_at
    if turn := exchange.placement.turn:
        began_at = now if turn.is_waiting and exchange.response is None else turn.began_at
    usage = final_usage(
        ending,
        exchange.estimate,
        exchange.response,
        progress,
        exchange.forwarded_at,
        began_at,
        now,
        has_begun=turn is not None and turn.has_begun,
        steps_at_first_token=exchange.steps_at_first_token,
        is_from_provider=exchange.placement.provider is not None,
    )
    if exchange.parsed.choices_per_prompt > 1 and usage:
        lease = exchange.placement.lease
        if lease and engine_named(lease.endpoint.engine).caches_for_own_choices:
            usage = replace(usage, cached_input=None)
    return exchange.placement.with_true_cached_count(usage)


def _counts_as_request(exchange: "Exchange", ending: Ending, usage: Usage | None) -> bool:
    """Whether it uses up one of a limit on requests: not if it reached no server, or one that hung."""
    if ending.result == "rejected" or not exchange.api.counts_as_request:
        return False
    if ending.is_broken_off:
        return usage is not None if exchange.api.kind == "inference" else exchange.forwarded_at is not None
    return exchange.response is not None


def _recorded_reply(exchange: "Exchange") -> Body | None:
    if exchange.response:
        return exchange.response.body()
    if exchange.refusal and exchange.config.record_bodies:
        body = exchange.error_body(exchange.refusal)
        return Body(body, len(body))
    return None
