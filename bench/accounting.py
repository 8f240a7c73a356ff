"""What the recorder and the limits cost a request, beside the usage metrics that it always pays for."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable

from prometheus_client import CollectorRegistry

from extproc.config import LiveConfig, parse_config
from extproc.domain.values import Outcome, Request, Usage
from extproc.fleet.catalog import Catalog
from extproc.fleet.registry import Fleet
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import Principal
from extproc.usage.labels import Labels
from extproc.usage.ledger import LedgerEntryBuilder
from extproc.usage.limits import Limiter
from extproc.usage.limits.counters import WindowCounters
from extproc.usage.metrics import UsageMetrics
from extproc.usage.recent import RecentUsage
from extproc.usage.recorder import Recorder

REQUESTS, ROUNDS = 5000, 7
CONFIG = b"tenantDefaults: {limits: [{tokens: 1000000000, per: minute}, {requests: 1000000, per: day}]}"


def sample(number: int) -> Outcome:
    request = Request(
        id=f"req_{number}",
        received_at=time.time(),
        method="POST",
        path="/v1/chat/completions",
        operation="chat",
        dialect="chat",
        tenant="acme",
        model="m",
        served_model="m",
    )
    return Outcome(
        request=request, result="ok", status=200, model="m", usage=Usage(900, 100), first_token=0.1
    )


async def microseconds(job: Callable[[Outcome], Awaitable[None] | None]) -> float:
    outcomes, rounds = list(map(sample, range(REQUESTS))), []
    for _ in range(ROUNDS):
        started = time.process_time()
        for outcome in outcomes:
            if waiting := job(outcome):
                await waiting
        rounds.append((time.process_time() - started) / REQUESTS * 1e6)
    return statistics.median(rounds)


async def main() -> None:
    config = LiveConfig(parse_config(CONFIG))
    catalog = Catalog(config, Fleet())
    tenants = TenantDirectory(config)
    labels = Labels(config, catalog, tenants)
    recorder = Recorder(config, catalog)
    limiter = Limiter(config, WindowCounters(tenants), lambda *_: None)
    principal = Principal("acme", rules=config.current.tenant_defaults)

    def record(outcome: Outcome) -> None:
        recorder.start(outcome.request, None)
        recorder.settle(outcome)

    async def limit(outcome: Outcome) -> None:
        (await limiter.reserve(principal, outcome.request, Usage(900, 1024), 0, open_ended=True)).settle(
            outcome
        )

    costs = {
        "usage metrics": await microseconds(UsageMetrics(CollectorRegistry(), labels).record),
        "recorder": await microseconds(record),
        "console's live usage": await microseconds(
            RecentUsage(LedgerEntryBuilder(tenants, catalog, labels), labels).record
        ),
        "two limits, one replica": await microseconds(limit),
    }
    for name, cost in costs.items():
        print(
            f"{name:<24} {cost:5.1f} µs of CPU a request, {cost / costs['usage metrics']:.2f} of the metrics'"
        )


if __name__ == "__main__":
    asyncio.run(main())
