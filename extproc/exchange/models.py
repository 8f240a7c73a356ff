"""Answers GET /v1/models from the catalog, with no server asked."""

import msgspec

from extproc.exchange.checks import no_such_model
from extproc.fleet.catalog import Catalog
from extproc.tenants.principal import Principal


def list_models(catalog: Catalog, principal: Principal, model_id: str) -> bytes:
    """The cards that the caller may see, or only that of `model_id`."""
    cards = {name: card for name, card in catalog.cards().items() if principal.may_use(name)}
    if not model_id:
        return msgspec.json.encode({"object": "list", "data": list(cards.values())})
    if model_id not in cards:
        raise no_such_model(model_id)
    return msgspec.json.encode(cards[model_id])
