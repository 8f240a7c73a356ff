"""Shows prices and limits that can never apply: in the log, in a metric and on an admin route."""

import structlog
from aiohttp import web

from extproc.app.context import AppContext
from extproc.config import LiveConfig
from extproc.domain.values import Outcome
from extproc.fleet.registry import Fleet
from extproc.telemetry import Samples, export
from extproc.usage.billing_gaps import MAX_GAPS, BillingGap, LimitsInUse, find_gaps, models_on_pods
from extproc.usage.limits.watchlist import LimitWatchlist
from extproc.web.replies import json_page

CHECK_SECONDS = 5

log = structlog.get_logger()


def add_billing_gaps(context: AppContext, watchlist: LimitWatchlist) -> None:
    monitor = _GapMonitor(context.config, context.fleet, watchlist)
    context.lifecycle.every(CHECK_SECONDS, monitor.check)
    context.outcomes.subscribe(monitor.note_audio)
    context.admin.add_routes([web.get("/billing-gaps", monitor.page)])
    help = "1 for each price or limit that can never apply, and for each model that is free by mistake."
    export(context.metrics, "extproc_billing_gaps", help, ("kind", "subject"), monitor.samples)


class _GapMonitor:
    """Keeps the list of gaps up to date with the config, the pods' models and the tenants' limits."""

    def __init__(self, config: LiveConfig, fleet: Fleet, watchlist: LimitWatchlist) -> None:
        self._config = config
        self._fleet = fleet
        self._watchlist = watchlist
        self._gaps: list[BillingGap] = []
        self._by_the_second: set[str] = set()
        self._checked_limits: LimitsInUse | None = None  # None once the config or the fleet has changed
        config.subscribe(self._invalidate)
        fleet.subscribe(self._invalidate)

    def check(self) -> None:
        """Searches again if anything has changed, and logs each gap that is new."""
        limits = self._watchlist.in_use
        if limits == self._checked_limits:
            return
        config = self._config.current
        served = models_on_pods(config, self._fleet.endpoints)._replace(by_the_second=self._by_the_second)
        gaps = find_gaps(config, limits, served)
        for gap in gaps:
            if gap not in self._gaps:
                log.warning("billing gap", kind=gap.kind, subject=gap.subject, problem=gap.text, fix=gap.fix)
        self._gaps = gaps
        self._checked_limits = limits

    def note_audio(self, outcome: Outcome) -> None:
        """Only its replies show that a model counts in seconds."""
        usage = outcome.usage
        is_new = outcome.model not in self._by_the_second and len(self._by_the_second) < MAX_GAPS
        if usage and usage.audio_seconds and not usage.total and is_new:
            self._by_the_second.add(outcome.model)
            self._invalidate()

    def samples(self) -> Samples:
        self.check()
        return [((gap.kind, gap.subject), 1) for gap in self._gaps]

    async def page(self, _request: web.Request) -> web.Response:
        self.check()
        shown = ("kind", "subject", "text", "fix")
        return json_page({"data": [{name: getattr(gap, name) for name in shown} for gap in self._gaps]})

    def _invalidate(self) -> None:
        self._checked_limits = None
