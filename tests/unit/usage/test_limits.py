"""The limiter's arithmetic, on a fake clock, and prices."""

from datetime import datetime
from types import SimpleNamespace

import pytest
import yaml

from extproc.config import LiveConfig, parse_config
from extproc.domain.ledger import Totals
from extproc.domain.values import Outcome, Refusal, Request, Usage
from extproc.tenants.principal import Principal
from extproc.usage import meters
from extproc.usage.limits import Limiter
from extproc.usage.prices import cost_of


def unix(text):
    return datetime.fromisoformat(text + "Z").timestamp()


def config_of(**settings):
    return parse_config(yaml.safe_dump(settings).encode())


class Limited:
    def __init__(self, *limits):
        self.now, self.breaches = unix("2028-02-28T23:58:30"), []
        self.config = LiveConfig(config_of(tenantDefaults={"limits": list(limits)}))
        self.meters = meters.Meters(self.config, lambda: self.now)
        self.limits = Limiter(self.config, self.meters, lambda *breach: self.breaches.append(breach))

    def request(self, tenant="a", age=0, **fields):
        return Request(
            id="r",
            received_at=self.now - age,
            method="POST",
            path="/",
            operation="chat",
            dialect="chat",
            tenant=tenant,
            **fields,
        )

    async def reserve(self, prompt=10, max_tokens=10, cost=0, **fields):
        estimate = Usage(prompt, max_tokens or 1024)
        request = self.request(**fields)
        principal = Principal(request.tenant, rules=self.config.current.rules_for(request.tenant))
        return await self.limits.reserve(principal, request, estimate, cost, open_ended=not max_tokens)

    async def refusal(self, *estimate, **fields):
        with pytest.raises(Refusal) as caught:
            await self.reserve(*estimate, **fields)
        assert caught.value.status == 429
        return caught.value

    def settle(self, hold, tokens=0, cost=0, result="ok"):
        usage = Usage(tokens) if tokens else None
        hold.settle(
            Outcome(request=self.request(), result=result, status=200, model="m", usage=usage, cost=cost)
        )


@pytest.mark.parametrize(
    ("per", "seconds", "reset"),
    [("minute", 30, "30s"), ("hour", 90, "1m30s"), ("day", 90, "1m30s"), ("month", 86490, "24h1m30s")],
)
async def test_windows_end_on_the_utc_calendar(per, seconds, reset):
    limited = Limited({"requests": 1, "per": per})
    limited.settle(await limited.reserve())
    assert (await limited.refusal()).headers == {
        "retry-after": str(seconds),
        "x-ratelimit-limit-requests": "1",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": reset,
    }
    limited.now += seconds - 1
    await limited.refusal()
    limited.now += 1
    await limited.reserve()


async def test_usage_belongs_to_the_window_of_arrival():
    limited = Limited({"tokens": 100, "per": "minute"})
    hold = await limited.reserve()
    limited.now += 60
    limited.settle(hold, 100)
    assert (await limited.reserve()).headers["x-ratelimit-remaining-tokens"] == "80"


async def test_slow_uploads_cannot_bank_forgotten_windows():
    limited = Limited({"requests": 1, "per": "minute"})
    limited.settle(await limited.reserve(age=600))
    await limited.meters.forget_expired()
    await limited.refusal(age=600)
    await limited.refusal(age=900)


async def test_room_that_is_only_held_is_worth_an_early_retry():
    limited = Limited({"tokens": 100, "per": "month"})
    hold = await limited.reserve(10, 80)
    assert (await limited.refusal()).headers["retry-after"] == "1"
    limited.settle(hold, 90)
    assert (await limited.refusal()).headers["retry-after"] == "86490"


async def test_a_request_that_can_never_fit_is_told_not_to_retry():
    limited = Limited({"tokens": 100, "per": "minute"})
    refusal = await limited.refusal(10, 91)
    assert (refusal.code, refusal.headers["x-should-retry"]) == ("request_exceeds_limit", "false")
    assert refusal.headers["retry-after"] == "30"
    assert "needs 101 tokens, and the whole limit is 100 tokens per minute" in refusal.message
    await limited.reserve(10, 90)


async def test_the_default_output_is_held_but_need_not_fit():
    limited = Limited({"tokens": 100, "per": "minute"})
    hold = await limited.reserve(max_tokens=None)
    await limited.refusal(max_tokens=None)
    limited.settle(hold, 30)
    await limited.reserve(max_tokens=None)


async def test_a_refusal_takes_nothing_from_other_limits_or_tenants():
    limited = Limited({"requests": 2, "per": "day"}, {"concurrent": 1})
    hold = await limited.reserve()
    for _ in range(3):
        assert "1 concurrent requests" in (await limited.refusal()).message
    await limited.reserve(tenant="b")
    limited.settle(hold, result="rejected")
    assert (await limited.reserve()).headers["x-ratelimit-remaining-requests"] == "1"


async def test_a_warning_level_and_a_hard_limit_share_one_count():
    limited = Limited({"tokens": 30, "per": "day", "reportOnly": True}, {"tokens": 40, "per": "day"})
    await limited.reserve()
    assert not limited.breaches
    assert (await limited.reserve()).headers["x-ratelimit-limit-tokens"] == "40"
    await limited.refusal()
    assert limited.breaches == [("a", ("tokens", "day"), False), ("a", ("tokens", "day"), True)]


async def test_free_models_stay_open_when_the_budget_is_spent():
    limited = Limited({"spend": "0.5", "per": "day"})
    limited.settle(await limited.reserve(cost=1), cost=600_000_000)
    assert "0.5 usd per day" in (await limited.refusal(cost=1)).message
    await limited.reserve(cost=0)


async def test_reading_the_ledger_twice_counts_it_once():
    limited, asked = Limited({"tokens": 100, "per": "month"}), []

    async def totals_since(start):
        asked.append(start)
        return {"a": Totals(3, 50)}

    limited.settle(await limited.reserve(), 20)
    for _ in range(2):
        await limited.meters.catch_up(SimpleNamespace(totals_since=totals_since))
    assert asked == [unix("2028-02-01T00:00:00")] * 2
    assert (await limited.reserve()).headers["x-ratelimit-remaining-tokens"] == "30"


async def test_meters_are_bounded_and_forgotten(monkeypatch):
    monkeypatch.setattr(meters, "MAX_METERS", 10)
    limited = Limited({"requests": 100, "per": "minute"}, {"concurrent": 1})
    still_open = await limited.reserve(tenant="open")
    for number in range(50):
        limited.settle(await limited.reserve(tenant=str(number)))
    assert len(list(limited.meters)) == 12
    limited.now += 600
    await limited.meters.forget_expired()
    await limited.refusal(tenant="open")
    limited.settle(still_open)
    limited.now += 600
    await limited.meters.forget_expired()
    assert not list(limited.meters)


@pytest.mark.parametrize(
    ("model", "usage", "nanos"),
    [
        ("base", Usage(1000, 100), 100_000 + 70_000),
        ("base", Usage(1000, 100, cached_input=800, reasoning=50), 20_000 + 24_000 + 70_000),
        ("adapter", Usage(1000, 100), 170_000),
        ("priced-adapter", Usage(1000, 100, cached_input=800), 2_000_000),
        ("free", Usage(1000, 100), 0),
        ("base", Usage(10**13 + 1), 10**15 + 100),
    ],
)
def test_prices_are_exact_integers(model, usage, nanos):
    base = {"model": "base", "input": 0.1, "output": 0.7, "cachedInput": 0.03}
    config = config_of(prices=[base, {"model": "priced-adapter", "input": 2}])
    catalog = SimpleNamespace(parent_of={"adapter": "base", "priced-adapter": "base"}.get)
    cost = cost_of(usage, model, config, catalog)
    assert (cost, type(cost)) == (nanos, int)
