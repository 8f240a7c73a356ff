"""The limiter's arithmetic, on a fake clock."""

import msgspec
import pytest

from extproc.usage.limits import counters
from testkit.limits import Limited, unix
from testkit.tenants import keyed_tenant


@pytest.mark.parametrize(
    ("per", "seconds", "reset"),
    [("minute", 30, "30s"), ("hour", 90, "1m30s"), ("day", 90, "1m30s"), ("month", 86490, "24h1m30s")],
)
async def test_windows_end_on_the_utc_calendar(per, seconds, reset):
    limited = Limited({"requests": 1, "per": per})
    limited.settle(await limited.reserve())
    headers = (await limited.refusal()).headers
    assert headers.pop("x-should-retry", None) == ("false" if seconds > 60 else None)
    assert headers == {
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
    await limited.counters.forget_expired()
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
    assert limited.breaches == [
        ("a", ("tokens", "day", "", ""), False),
        ("a", ("tokens", "day", "", ""), True),
    ]


async def test_free_models_stay_open_when_the_budget_is_spent():
    limited = Limited({"spend": "0.5", "per": "day"})
    limited.settle(await limited.reserve(cost=1), cost=600_000_000)
    assert "0.5 usd per day" in (await limited.refusal(cost=1)).message
    await limited.reserve(cost=0)


async def test_counters_are_bounded_and_forgotten(monkeypatch):
    monkeypatch.setattr(counters, "MAX_COUNTERS", 10)
    limited = Limited({"requests": 100, "per": "minute"}, {"concurrent": 1})
    still_open = await limited.reserve(tenant="open")
    for number in range(50):
        limited.settle(await limited.reserve(tenant=str(number)))
    assert len(list(limited.counters)) == 12
    limited.now += 600
    await limited.counters.forget_expired()
    await limited.refusal(tenant="open")
    limited.settle(still_open)
    limited.now += 600
    await limited.counters.forget_expired()
    assert not list(limited.counters)


async def test_a_long_wait_is_a_spent_quota_and_a_short_one_is_not():
    for per, openai_type in (("minute", ""), ("month", "insufficient_quota")):
        limited = Limited({"requests": 1, "per": per})
        await limited.use()
        refusal = await limited.refusal()
        assert (refusal.code, refusal.openai_type) == ("rate_limit_exceeded", openai_type)


async def test_a_reservation_is_given_back_only_once():
    limited = Limited({"requests": 5, "per": "day"}, {"concurrent": 5})
    await limited.reserve()
    moved = await limited.reserve()
    moved.cancel()
    limited.settle(moved, 20)
    assert await limited.used() == [0, 1]


async def test_a_keys_limit_holds_beside_its_tenants():
    team = keyed_tenant("a", {"tokens": 100, "per": "day"}, ci=[{"tokens": 40, "per": "day"}], app=[])
    limited = Limited(tenants=[team])
    await limited.use(30, key="ci")
    assert "40 tokens per day for this key" in (await limited.refusal(key="ci")).message
    await limited.use(50, key="app")
    assert (await limited.reserve(key="app")).headers["x-ratelimit-remaining-tokens"] == "0"
    assert await limited.used(key="ci") == [80, 30]


async def test_a_key_that_its_tenants_limit_refuses_holds_nothing():
    limited = Limited(tenants=[keyed_tenant("a", {"concurrent": 1}, ci=[{"concurrent": 5}], app=[])])
    await limited.reserve(key="app")
    await limited.refusal(key="ci")
    assert await limited.used(key="ci") == [1, 0]


async def test_keys_of_one_name_in_two_tenants_are_counted_apart():
    one_a_day = [{"requests": 1, "per": "day"}]
    limited = Limited(tenants=[keyed_tenant("a", ci=one_a_day), keyed_tenant("b", ci=one_a_day)])
    await limited.use(key="ci")
    await limited.use(key="ci", tenant="b")
    await limited.refusal(key="ci")


async def test_no_alias_leads_around_the_limit_of_a_served_model():
    limited = Limited({"requests": 1, "per": "day", "model": "big"})
    await limited.use(model="chat", served="big")
    assert "1 requests per day on `big`" in (await limited.refusal(model="big")).message
    await limited.refusal(model="other-alias", served="big")
    assert (await limited.reserve(model="chat", served="small")).headers == {}


async def test_the_limit_of_an_alias_covers_all_of_its_targets():
    limited = Limited({"requests": 1, "per": "day", "model": "chat"})
    await limited.use(model="chat", served="big")
    await limited.refusal(model="chat", served="openai/gpt")


async def test_a_prompt_without_a_model_must_fit_each_models_limit_and_counts_for_the_one_that_answers():
    limited = Limited(*({"requests": 1, "per": "day", "model": model} for model in ("big", "small")))
    limited.settle(await limited.reserve(model=""), 20, model="", served="big")
    assert await limited.used() == [1, 0]
    await limited.refusal(model="")


async def test_a_caller_sees_each_limit_with_its_use_and_its_end():
    key_limit = {"spend": "2.5", "per": "month", "model": "m", "reportOnly": True}
    limited = Limited(tenants=[keyed_tenant("a", {"concurrent": 4}, ci=[key_limit])])
    limited.settle(await limited.reserve(key="ci"), cost=250_000_000)
    await limited.reserve(key="ci", cost=10**9)
    open_requests, budget = msgspec.to_builtins(
        await limited.limiter.statuses(limited.tenants.find("a", "ci"))
    )
    nothing = dict.fromkeys(("per", "resets_at", "model", "key"))
    assert open_requests == {"kind": "concurrent", "size": 4, "used": 1, "report_only": False, **nothing}
    assert budget == {
        "kind": "spend",
        "per": "month",
        "size": 2.5,
        "used": 0.25,
        "resets_at": unix("2028-03-01T00:00:00"),
        "model": "m",
        "key": "ci",
        "report_only": True,
    }
