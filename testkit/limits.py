"""A limiter on a clock that the test sets, with a ledger in memory."""

from collections import defaultdict
from datetime import datetime
from operator import add

import pytest
import yaml

from extproc.config import LiveConfig, parse_config
from extproc.domain.ledger import Item, Totals
from extproc.domain.storage import StoreUnavailable
from extproc.domain.values import Outcome, Refusal, Request, Usage
from extproc.tenants.directory import TenantDirectory
from extproc.usage.limits import Limiter
from extproc.usage.limits.counters import WindowCounters
from extproc.usage.limits.restorer import LimitRestorer


def unix(text):
    return datetime.fromisoformat(text + "Z").timestamp()


def config_of(**settings):
    return parse_config(yaml.safe_dump(settings).encode())


class MemoryLedger:
    """Every row counts in every window."""

    def __init__(self):
        self.is_up = True
        self.asked = []  # each query's start and tenants
        self._rows = []

    def add(self, tenant="a", key="", model="m", served=None, **totals):
        self._rows.append((Item(tenant, key, model, served or model), Totals(**totals)))

    async def totals_since(self, start, tenants=None):
        return self._sum(start, tenants, lambda item: item.tenant)

    async def itemised_totals_since(self, start, tenants=None):
        return self._sum(start, tenants, lambda item: item)

    def _sum(self, start, tenants, group):
        if not self.is_up:
            raise StoreUnavailable("a simulated outage")
        self.asked.append((start, tenants))
        sums = defaultdict(Totals)
        for item, totals in self._rows:
            if tenants is None or item.tenant in tenants:
                sums[group(item)] = Totals(*map(add, sums[group(item)], totals))
        return sums


class Limited:
    """One replica's limits. `limits` are the defaults, and `settings` the rest of the config."""

    def __init__(self, *limits, stored=None, shared=None, clock=None, **settings):
        self.now = unix("2028-02-28T23:58:30")
        self.breaches = []
        self.config = LiveConfig(config_of(tenantDefaults={"limits": list(limits)}, **settings))
        self.tenants = TenantDirectory(self.config)
        self.counters = WindowCounters(self.tenants, clock or (lambda: self.now))
        self.restorer = stored and LimitRestorer(self.config, self.tenants, self.counters, stored)
        self.limiter = Limiter(
            self.config, self.counters, lambda *breach: self.breaches.append(breach), shared, self.restorer
        )

    def request(self, tenant="a", age=0, model="m", served=None):
        return Request(
            id="r",
            received_at=self.counters.clock() - age,
            method="POST",
            path="/",
            operation="chat",
            tenant=tenant,
            model=model,
            served_model=served or model,
            dialect="chat",
        )

    async def reserve(self, prompt=10, max_tokens=10, cost=0, key="", **fields):
        request = self.request(**fields)
        principal = self.tenants.find(request.tenant, key)
        estimate = Usage(prompt, max_tokens or 1024)
        return await self.limiter.reserve(principal, request, estimate, cost, open_ended=not max_tokens)

    async def refusal(self, *estimate, status=429, **fields):
        with pytest.raises(Refusal) as caught:
            await self.reserve(*estimate, **fields)
        assert caught.value.status == status
        return caught.value

    def settle(self, reservation, tokens=0, cost=0, result="ok", **fields):
        request = self.request(**fields)
        usage = Usage(tokens) if tokens else None
        reservation.settle(
            Outcome(
                request=request,
                result=result,
                counts_as_request=result != "rejected",
                status=200,
                model=request.served_model,
                usage=usage,
                cost=cost,
            )
        )

    async def use(self, tokens=20, key="", **fields):
        """One whole request."""
        self.settle(await self.reserve(key=key, **fields), tokens, **fields)

    async def used(self, tenant="a", key=""):
        """What each of a caller's limits has counted."""
        return [status.used for status in await self.limiter.statuses(self.tenants.find(tenant, key))]
