"""Which limits show in the metrics."""

from extproc.usage.labels import Labels
from extproc.usage.limits import watchlist
from testkit.limits import Limited
from testkit.tenants import keyed_tenant, tenant

TOKENS = {"tokens": 100, "per": "month"}


async def watching(limited, *seen):
    labels = Labels(limited.config, None, limited.tenants)
    for name in seen:
        labels.tenant(name)
    limits = watchlist.LimitWatchlist(limited.config, limited.tenants, limited.counters, labels)
    await limits.refresh()
    return limits


async def test_each_limit_has_its_own_labels_and_is_current_at_every_scrape():
    warnings = [TOKENS | {"tokens": size, "reportOnly": True} for size in (50, 80)]
    team = keyed_tenant("a", TOKENS, *warnings, ci=[{"spend": 2, "per": "day", "model": "m"}])
    limited = Limited(tenants=[team])
    limits = await watching(limited)
    limited.settle(await limited.reserve(key="ci"), 30, cost=500_000_000)
    sizes = dict(limits.sizes())
    assert {labels: (used, sizes[labels]) for labels, used in limits.usage()} == {
        ("a", "tokens", "month", "", "", "refused"): (30, 100),
        ("a", "tokens", "month", "", "", "reported"): (30, 50),
        ("a", "spend", "day", "ci", "m", "refused"): (0.5, 2),
    }
    limited.now += 3 * 86400
    assert {used for _, used in limits.usage()} == {0}


async def test_past_the_bound_only_the_fullest_are_shown(monkeypatch):
    monkeypatch.setattr(watchlist, "MAX_WATCHED_LIMITS", 2)
    limited = Limited(tenants=[tenant(name, TOKENS) for name in "abcde"])
    for name, tokens in (("b", 10), ("c", 90), ("e", 50)):
        await limited.use(tokens, tenant=name)
    limits = await watching(limited)
    assert {labels[0]: used for labels, used in limits.usage()} == {"c": 90, "e": 50}
    assert limits.left_out == 3


async def test_tenants_on_the_defaults_are_shown_as_far_as_they_have_labels():
    limited = Limited(TOKENS, tenantHeader="x-team", metrics={"maxLabelValues": 2})
    assert {labels[0] for labels, _ in (await watching(limited, "x", "y", "z")).sizes()} == {"x", "y"}
    assert {labels[0] for labels, _ in (await watching(Limited(TOKENS))).sizes()} == {"default"}
