"""Prices and limits that can never apply."""

from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from extproc.cli import app
from extproc.usage.billing_gaps import LimitsInUse, find_gaps, gaps_in_file, models_on_pods
from testkit.limits import config_of
from testkit.tenants import keyed_tenant, tenant

POOL = {"name": "p", "endpoints": []}
DECLARED = {"pools": [POOL | {"models": ["llama-8b"]}]}
ALIAS = {"name": "chat", "targets": [{"model": "llama-8b"}]}
SPEND = {"spend": 5, "per": "month"}
HOSTED = {
    "providers": [{"name": "openai", "url": "https://api.example.com/v1", "apis": ["chat"]}],
    "models": [ALIAS | {"fallbacks": [{"provider": "openai", "model": "gpt"}]}],
}


def prices(*models):
    return {"prices": [{"model": model, "input": 1} for model in models]}


def pod(**models):
    return SimpleNamespace(
        pool="p", probed=True, models={name: {"parent": base} for name, base in models.items()}
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (DECLARED, {}),
        (DECLARED | prices("llama-8b") | {"tenants": [tenant("a", SPEND)]}, {}),
        (DECLARED | prices("lama-8b"), {"lama-8b": "price_for_no_model", "llama-8b": "model_without_price"}),
        (DECLARED | prices("lama-8b", "*"), {"lama-8b": "price_for_no_model"}),
        ({"pools": [POOL]} | prices("anything"), {}),
        ({"pools": [POOL], "models": [ALIAS]} | prices("chat"), {"chat": "price_for_no_model"}),
        ({"models": [{"name": "x", "targets": [{"model": "x"}, {"model": "y"}]}]} | prices("x"), {}),
        ({"tenants": [keyed_tenant("a", ci=[SPEND])]}, {"prices": "spend_without_prices"}),
        ({"tenants": [tenant("a", SPEND)], "prices": [{"model": "*"}]}, {"prices": "spend_without_prices"}),
        (DECLARED | HOSTED | prices("llama-8b", "openai/gpt"), {}),
        (
            DECLARED | HOSTED | prices("llama-8b", "gpt"),
            {"gpt": "price_for_no_model", "openai/gpt": "model_without_price"},
        ),
        (DECLARED | {"models": [ALIAS], "tenants": [tenant("a", {"concurrent": 1, "model": "chat"})]}, {}),
        (
            DECLARED | {"tenants": [tenant("a", {"concurrent": 1, "model": "chat"})]},
            {"chat": "limit_for_no_model"},
        ),
        (
            {"meterOnly": True, "tenants": [tenant("a", {"concurrent": 1})]},
            {"meterOnly": "limit_never_applies"},
        ),
        ({"tenants": [{"name": "a", "limits": [{"concurrent": 1}]}]}, {"a": "limit_never_applies"}),
        (
            {"tenants": [tenant("a")], "tenantDefaults": {"limits": [{"concurrent": 1}]}},
            {"tenantDefaults": "limit_never_applies"},
        ),
    ],
)
def test_the_file_alone_shows_these_gaps(settings, expected):
    assert {gap.subject: gap.kind for gap in gaps_in_file(config_of(**settings))} == expected


@pytest.mark.parametrize(
    ("priced", "pods", "expected"),
    [
        (["base"], [pod(base=None, sql="base")], {}),
        (["base"], [pod(base=None), pod(new=None)], {"new": "model_without_price"}),
        (["base", "bsae"], [pod(base=None)], {"bsae": "price_for_no_model"}),
        (["base"], [], {}),
        (["base"], [pod()], {"p": "pool_takes_any_name"}),
        (["base", "*"], [pod(), pod(new=None)], {}),
    ],
)
def test_the_pods_models_show_these_gaps(priced, pods, expected):
    config = config_of(pools=[POOL], **prices(*priced))
    gaps = find_gaps(config, LimitsInUse(), models_on_pods(config, pods))
    assert {gap.subject: gap.kind for gap in gaps} == expected


def test_check_warns_of_a_misspelt_price_and_still_passes(tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(DECLARED | prices("lama-8b", "*")))
    result = CliRunner().invoke(app, ["check", str(tmp_path / "config.yaml")])
    assert result.exit_code == 0
    assert "The price of `lama-8b` never applies" in result.stderr
    assert "Did you mean `llama-8b`?" in result.stderr
