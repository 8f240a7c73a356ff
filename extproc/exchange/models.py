"""Answers GET /v1/models from the catalog, with no server asked."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from extproc.domain.ledger import MAX_TIME
from extproc.exchange.checks import no_such_model
from extproc.fleet.catalog import Catalog
from extproc.fleet.endpoint import ModelCard
from extproc.formats.apis import canonical_path
from extproc.tenants.principal import Principal


def list_models(catalog: Catalog, principal: Principal, model_id: str, for_anthropic: bool) -> bytes:
    """The cards that the caller may see, or only that of `model_id`."""
    cards = {name: card for name, card in catalog.cards().items() if _is_usable(catalog, principal, name)}
    if for_anthropic:
        cards = {name: _anthropic_members(name, card) | card for name, card in cards.items()}
    if model_id:
        return msgspec.json.encode(_find_card(cards, catalog.listed_name(model_id)))
    page: dict[str, Any] = {"object": "list", "data": list(cards.values())}
    if for_anthropic:
        page |= {"has_more": False, "first_id": min(cards, default=None), "last_id": max(cards, default=None)}
    return msgspec.json.encode(page)


def _find_card(cards: dict[str, ModelCard], model_id: str) -> ModelCard:
    """A name that is a file's path, as llama.cpp's can be, has lost its first slash in the request's path."""
    if model_id in cards:
        return cards[model_id]
    for name, card in cards.items():
        if canonical_path(name) == f"/{model_id}":
            return card
    raise no_such_model(model_id)


def _anthropic_members(name: str, card: ModelCard) -> ModelCard:
    created = card.get("created")
    seconds = created if type(created) is int and 0 <= created <= MAX_TIME else 0
    return {"type": "model", "display_name": name, "created_at": datetime.fromtimestamp(seconds, UTC)}


def _is_usable(catalog: Catalog, principal: Principal, name: str) -> bool:
    """An alias that leads only to providers is of no use to a tenant that has none of them."""
    alias = catalog.alias(name)
    providers = {member.provider for member in alias.members} if alias else {None}
    return principal.may_use(name) and not providers.isdisjoint((None, *principal.rules.providers))
