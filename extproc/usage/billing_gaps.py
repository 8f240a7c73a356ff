"""Finds prices and limits that can never apply, and usage that would be free by mistake."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import chain, islice
from typing import NamedTuple

from extproc.config.models import ANY_MODEL
from extproc.config.schema import Config
from extproc.fleet.endpoint import Endpoint, ModelCard
from extproc.usage.limits.scopes import LimitScope, scoped
from extproc.usage.prices import price_of

MAX_GAPS = 100
# Comparing names is slow, so a likely spelling is offered only among this many.
MAX_NAMES_TO_SUGGEST_FROM = 200

_ADD_DEFAULT_PRICE = f'add a price for the model "{ANY_MODEL}"'


class BillingGap(NamedTuple):
    """One mistake, with its fix. `kind` and `subject` are a metric's labels."""

    kind: str
    subject: str
    text: str
    fix: str
    is_certain: bool = True  # False if it rests on model names that only the running pods can confirm


class LimitsInUse(NamedTuple):
    """What the search for gaps needs to know of everyone's limits."""

    has_spend: bool = False
    models: frozenset[str] = frozenset()

    @classmethod
    def of(cls, scopes: Collection[LimitScope]) -> "LimitsInUse":
        has_spend = any(scope.kind == "spend" for scope in scopes)
        return cls(has_spend, frozenset(scope.model for scope in scopes if scope.model))


class ServedModels(NamedTuple):
    """The models that requests can end up on."""

    parents: Mapping[str, str | None]  # each model, with its base model if it is an adapter
    is_complete: bool  # whether every pool's models are among them
    is_from_pods: bool = False
    open_pools: Collection[str] = ()  # those with a pod that lists no model, and so takes any name
    by_the_second: Collection[str] = ()  # those that have reported seconds of audio, and no tokens


def gaps_in_file(config: Config) -> list[BillingGap]:
    """The gaps that show without a running gateway."""
    limits = list(config.tenant_defaults.limits)
    for tenant in config.tenants:
        limits += chain(tenant.limits, *(key.limits for key in tenant.full_keys))
    is_complete = bool(config.pools) and all(pool.models for pool in config.pools)
    served = ServedModels(dict.fromkeys(_models_in_file(config)), is_complete)
    return find_gaps(config, LimitsInUse.of({limit.scope for limit in scoped(limits)}), served)


def models_on_pods(config: Config, endpoints: Iterable[Endpoint]) -> ServedModels:
    parents: dict[str, str | None] = dict.fromkeys(_models_in_file(config))
    described = {pool.name for pool in config.pools if pool.models}
    open_pools = set()
    cards: dict[str, ModelCard] = {}
    for endpoint in endpoints:
        if endpoint.models:
            described.add(endpoint.pool)
        elif endpoint.probed:
            open_pools.add(endpoint.pool)
        cards |= endpoint.models
    for name, card in cards.items():
        parent = card.get("parent")
        parents[name] = parent if isinstance(parent, str) else None
    is_complete = bool(config.pools) and described >= config.pools_by_name.keys() and not open_pools
    return ServedModels(parents, is_complete, True, sorted(open_pools))


def find_gaps(config: Config, limits: LimitsInUse, served: ServedModels) -> list[BillingGap]:
    gaps = chain(
        _idle_limits(config),
        _limits_on_no_model(config, limits, served),
        _idle_prices(config, served),
        _free_usage(config, limits, served),
        _free_audio(config, served),
    )
    return list(islice(gaps, MAX_GAPS))


def _models_in_file(config: Config) -> Iterator[str]:
    """Declared models, and providers'. An alias's other targets may be misspelt themselves."""
    for pool in config.pools:
        yield from pool.models
    for alias in config.models:
        yield from (each.full_name for each in alias.members if each.provider)


def _idle_limits(config: Config) -> Iterator[BillingGap]:
    limited = {tenant.name for tenant in config.tenants if tenant.limits}
    if config.meter_only and (limited or config.tenant_defaults.limits):
        text = "No limit is enforced, since `meterOnly` is set."
        yield BillingGap("limit_never_applies", "meterOnly", text, "Remove `meterOnly`, or the limits.")
    elif config.auth_mode == "keys" and config.tenant_defaults.limits:
        text = "The limits of `tenantDefaults` apply to nobody, since every key belongs to a named tenant."
        yield BillingGap("limit_never_applies", "tenantDefaults", text, "Give each tenant its own limits.")
    elif config.auth_mode == "none":
        for name in sorted(limited.intersection(config.unreachable_tenants)):
            text = f"The limits of `{name}` never apply, since every caller is the tenant `default`."
            yield BillingGap("limit_never_applies", name, text, "Set `keys` or `tenantHeader`.")


def _limits_on_no_model(config: Config, limits: LimitsInUse, served: ServedModels) -> Iterator[BillingGap]:
    for model in sorted(limits.models):
        if served.is_complete and model not in served.parents and model not in config.aliases:
            text = f"A limit is for `{model}`, which is neither an alias nor a model that a pool serves."
            fix = _spelling_advice(model, served.parents, config.aliases)
            yield BillingGap("limit_for_no_model", model, text, fix, served.is_from_pods)


def _idle_prices(config: Config, served: ServedModels) -> Iterator[BillingGap]:
    targets = {each.full_name for alias in config.models for each in alias.members}
    parents = set(served.parents.values())
    for model in config.prices_by_model:
        if model == ANY_MODEL or model in served.parents or model in parents:
            continue
        if model in config.aliases and model not in targets:
            text = (
                f"The price of `{model}` never applies, since prices go by the served model, not by an alias."
            )
            yield BillingGap("price_for_no_model", model, text, "Price the alias's targets instead.")
        elif served.is_complete:
            text = f"The price of `{model}` never applies, since no pool serves a model of that name."
            fix = _spelling_advice(model, served.parents)
            yield BillingGap("price_for_no_model", model, text, fix, served.is_from_pods)


def _free_usage(config: Config, limits: LimitsInUse, served: ServedModels) -> Iterator[BillingGap]:
    prices = config.prices_by_model
    if limits.has_spend and not any(
        price.input or price.output or price.cached_input or price.audio_second for price in config.prices
    ):
        text = "A `spend` limit can never be reached, since nothing has a price."
        yield BillingGap("spend_without_prices", "prices", text, "Set `prices`.")
    if not prices or ANY_MODEL in prices:
        return
    for pool in served.open_pools:
        text = f"A pod of the pool `{pool}` lists no models, so a client can ask it for a name that is free."
        yield BillingGap(
            "pool_takes_any_name", pool, text, f"Make the pod list its models, or {_ADD_DEFAULT_PRICE}."
        )
    for model, parent in served.parents.items():
        if model not in prices and parent not in prices:
            text = f"`{model}` has no price, so it is free, even to a tenant whose budget is spent."
            fix = f"Give it a price, which may be 0, or {_ADD_DEFAULT_PRICE}."
            yield BillingGap("model_without_price", model, text, fix, served.is_from_pods)


def _free_audio(config: Config, served: ServedModels) -> Iterator[BillingGap]:
    for model in sorted(served.by_the_second):
        price = price_of(model, served.parents.get(model), config)
        if price and price.audio_second is None:
            text = f"`{model}` reports seconds of audio and is priced only by tokens, so it is free."
            yield BillingGap(
                "audio_without_price", model, text, "Give it an `audioSecond` price, which may be 0."
            )


def _spelling_advice(name: str, *known: Iterable[str]) -> str:
    close = get_close_matches(name, list(islice(chain(*known), MAX_NAMES_TO_SUGGEST_FROM)), n=1)
    if close:
        return f"Did you mean `{close[0]}`?"
    return "Correct or remove the name, or add it to its pool's `models`."
