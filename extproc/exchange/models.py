"""Answers GET /v1/models from the catalog, with no server asked."""

import msgspec

from extproc.exchange.checks import no_such_model
from extproc.fleet.catalog import Catalog
from extproc.tenants.principal import Principal


def list_models(catalog: Catalog, principal: Principal, model_id: str) -> bytes:
    """The cards that the caller may see, or only that of `model_id`."""
    cards = {name: card for name, card in catalog.cards().items() if _is_usable(catalog, principal, name)}
    if not model_id:
        return msgspec.json.encode({"object": "list", "data": list(cards.values())})
    if model_id not in cards:
        raise no_such_model(model_id)
    return msgspec.json.encode(cards[model_id])


def _is_usable(catalog: Catalog, principal: Principal, name: str) -> bool:
    """An alias that leads only to providers is of no use to a tenant that has none of them."""
    alias = catalog.alias(name)
    providers = {member.provider for member in (*alias.targets, *alias.fallbacks)} if alias else {None}
    return principal.may_use(name) and not providers.isdisjoint((None, *principal.rules.providers))
