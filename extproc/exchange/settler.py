"""The end of every exchange: what it held is released, and its outcome is published."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from extproc.domain.values import Outcome
from extproc.exchange.billing import Billing
from extproc.exchange.conclusion import conclude, conclude_after_fault
from extproc.exchange.outcomes import OutcomeBus
from extproc.exchange.overtime import OvertimeWatch
from extproc.telemetry import Faults

if TYPE_CHECKING:
    from extproc.exchange.exchange import Exchange


class Settler:
    """Takes each step whatever became of the one before, so that a fault of ours leaks nothing."""

    def __init__(
        self, billing: Billing, overtime: OvertimeWatch, outcomes: OutcomeBus, faults: Faults
    ) -> None:
        self._billing = billing
        self._overtime = overtime
        self._outcomes = outcomes
        self._faults = faults

    def settle(self, exchange: "Exchange") -> asyncio.Future[Outcome] | Outcome:
        """Gives the outcome. One with an estimate in it is still to come: a recount may raise it."""
        try:
            outcome = conclude(exchange, self._billing)
        except Exception:
            self._faults.report("settle")
            outcome = conclude_after_fault(exchange)
        self._faults.contain(self._learn, exchange, outcome)
        self._faults.contain(exchange.placement.release, outcome)
        if exchange.reservation:
            self._faults.contain(exchange.reservation.settle, outcome)
        recounts: Sequence[asyncio.Task[object]] = ()
        overtime = None
        if _is_worth_a_recount(exchange, outcome):
            overtime = self._overtime.start(exchange, outcome)
            recounts = [*_start_recounts(exchange), *filter(None, [overtime])]
        if exchange.parsed.size.media_items:
            exchange.estimate.count.drop_media()
        if recounts:
            published: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
            counted = asyncio.gather(*recounts, return_exceptions=True)
            counted.add_done_callback(
                partial(self._publish_recounted, exchange, outcome, overtime, published)
            )
            return published
        self._outcomes.publish(outcome)
        return outcome

    def _learn(self, exchange: "Exchange", outcome: Outcome) -> None:
        """Tells the counters, the stored responses and the estimates what the response has shown."""
        response = exchange.response
        if response and (problem := response.problem):
            self._faults.parse_failures[problem] += 1
        if outcome.usage is None:
            return
        if outcome.response_id:  # only now is its whole size known
            exchange.remember_response()
        if exchange.forwarded_at is not None:
            now = exchange.clock()
            turn = exchange.placement.turn
            has_queued = turn is not None and turn.began_at > exchange.forwarded_at
            exchange.estimate.learn(outcome, None if has_queued else now - exchange.forwarded_at)
            if outcome.result == "ok":
                exchange.placement.progress.note_response(now, is_work=True)

    def _publish_recounted(
        self,
        exchange: "Exchange",
        outcome: Outcome,
        overtime: asyncio.Task[int] | None,
        published: asyncio.Future[Outcome],
        _: object,
    ) -> None:
        try:
            output = overtime.result() if overtime and not overtime.cancelled() else 0
            outcome = self._raise_to_recount(exchange, outcome, output)
        except Exception:
            self._faults.report("settle")
        self._outcomes.publish(outcome)
        published.set_result(outcome)

    def _raise_to_recount(self, exchange: "Exchange", settled: Outcome, overtime_output: int) -> Outcome:
        assert settled.usage is not None
        recounted_input = 0 if _has_input_count(exchange) else exchange.estimate.input_tokens()
        usage = replace(
            settled.usage,
            input=max(settled.usage.input, recounted_input),
            output=max(settled.usage.output, exchange.estimate.recounted_output_tokens(), overtime_output),
        )
        cost = self._billing.cost(usage, settled.model)
        if exchange.reservation:
            exchange.reservation.add_to_settled(usage.total - settled.usage.total, cost - settled.cost)
        return replace(settled, usage=usage, cost=cost)


def _start_recounts(exchange: "Exchange") -> list[asyncio.Task[None]]:
    if exchange.response and (lease := exchange.placement.lease):
        exchange.estimate.count.count_output(lease.endpoint, exchange.response.uncounted_text)
    return exchange.estimate.count.pending() if _has_input_count(exchange) else exchange.recount_prompt()


def _is_worth_a_recount(exchange: "Exchange", outcome: Outcome) -> bool:
    return outcome.usage is not None and outcome.usage.source != "reported" and exchange.config.enforcing


def _has_input_count(exchange: "Exchange") -> bool:
    return exchange.response is not None and exchange.response.has_input_count
