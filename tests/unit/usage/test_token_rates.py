"""Against SmolLM2's real tokenizer. `make bench-estimates` does the same on more, and more varied, texts."""

import random
from itertools import cycle, islice

import pytest

from extproc.formats.prompt_size import PromptSize
from extproc.usage import token_rates
from extproc.usage.token_rates import TokenRates
from testkit.texts import KINDS, excerpt
from testkit.token_counts import counted_chat


def chat(kind, half, draw):
    text = excerpt(kind, half, draw.choice((30, 200, 1000, 4000)), draw)
    return counted_chat(text, draw.random() < 0.5, draw)


def teach(rates, tenant, chats):
    for each in chats:
        rates.learn(tenant, "m", each.size, rates.tokens_to_hold(tenant, "m", each.size), each.tokens)
    return rates


def mixed(seed=0):
    draw = random.Random(seed)
    return [chat(kind, 0, draw) for kind in islice(cycle(KINDS), 50)]


def scored(kind):
    draw = random.Random(kind)
    return [chat(kind, 1, draw) for _ in range(12)]


def worst_error(estimate, tenant, chats):
    return max(abs(each.error(estimate(tenant, "m", each.size))) for each in chats)


@pytest.mark.parametrize("kind", KINDS)
def test_fifty_mixed_requests_bring_estimates_within_a_quarter(kind):
    rates = teach(TokenRates(), "a", mixed())
    assert worst_error(rates.tokens_to_bill, "a", scored(kind)) <= 0.25
    assert worst_error(rates.tokens_to_hold, "a", scored(kind)) <= 0.25
    assert worst_error(rates.tokens_to_hold, "newcomer", scored(kind)) <= 0.25


def test_a_newcomer_is_billed_by_what_two_tenants_agree_on():
    rates = teach(TokenRates(), "a", mixed(1))
    assert worst_error(rates.tokens_to_bill, "newcomer", scored("zh")) > 0.5
    teach(rates, "b", mixed(2))
    assert worst_error(rates.tokens_to_bill, "newcomer", scored("zh")) <= 0.25


def misleading(factor):
    """Requests that look ordinary and have `factor` times the tokens."""
    return [each._replace(tokens=int(each.tokens * factor)) for each in mixed(3) * 10]


@pytest.mark.parametrize("factor", [0.5, 4])
def test_one_tenant_cannot_move_anothers_bill(factor):
    chats = [each for kind in KINDS for each in scored(kind)]

    def bills(rates, tenant):
        return [rates.tokens_to_bill(tenant, "m", each.size) for each in chats]

    assert bills(teach(TokenRates(), "hostile", misleading(factor)), "a") == bills(TokenRates(), "a")
    rates = teach(TokenRates(), "a", mixed())
    before = bills(rates, "a")
    assert bills(teach(rates, "hostile", misleading(factor)), "a") == pytest.approx(before, rel=0.1, abs=10)


def test_a_tenant_cannot_teach_its_own_rates_down_by_padding_its_requests():
    rates = teach(teach(TokenRates(), "a", mixed(1)), "b", mixed(2))
    for factor in (0.7, 0.5, 0.3, 0.01):
        teach(rates, "hostile", misleading(factor))
    for each in scored("English") + scored("zh"):
        honest = rates.tokens_to_bill("newcomer", "m", each.size)
        assert rates.tokens_to_bill("hostile", "m", each.size) >= 0.6 * honest - 1


def test_a_script_first_sent_after_thousands_of_requests_is_learned_at_once():
    rates = teach(TokenRates(), "a", scored("English") * 400)
    draw = random.Random(0)
    teach(rates, "a", [chat("am", 0, draw) for _ in range(2)])
    assert worst_error(rates.tokens_to_bill, "a", scored("am")) <= 0.25


def test_rates_follow_a_model_that_was_replaced_under_its_name():
    rates = teach(TokenRates(), "a", mixed() * 100)
    teach(rates, "a", misleading(1.6) * 6)
    dearer = [each._replace(tokens=int(each.tokens * 1.6)) for each in scored("English")]
    assert worst_error(rates.tokens_to_bill, "a", dearer) <= 0.25


def test_a_tenants_many_model_names_push_out_only_its_own_rates(monkeypatch):
    monkeypatch.setattr(token_rates, "MAX_FITS", token_rates.MAX_FITS_PER_TENANT + 1)
    rates = teach(TokenRates(), "a", mixed())
    for number in range(100):
        rates.learn("hostile", f"model-{number}", PromptSize([100]), 0, 50)
    assert worst_error(rates.tokens_to_bill, "a", scored("zh")) <= 0.25
