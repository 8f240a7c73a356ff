"""Reads lists of models so that every endpoint with an adapter shares one card for it.

vLLM makes up new times and permission ids for each list, so equal cards are found by their other members.
"""

from collections.abc import Callable, Sequence

import msgspec
from msgspec import Raw, Struct

from extproc.fleet.endpoint import ModelCard

MAX_SHARED_CARDS = 20_000


class _Identity(Struct, frozen=True, gc=False):
    id: str
    parent: str | None = None
    root: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None


class _Identities(Struct):
    data: list[_Identity]


class _RawCards(Struct):
    data: list[Raw]


_decode_card = msgspec.json.Decoder(ModelCard).decode


class CardReader:
    """Its methods raise msgspec.DecodeError."""

    def __init__(self) -> None:
        self._adapters: dict[_Identity, ModelCard] = {}

    def read_page(self, page: bytes) -> dict[str, ModelCard]:
        """Takes what /v1/models gives."""
        raw = msgspec.json.decode(page, type=_RawCards).data
        return self._read(raw, lambda: msgspec.json.decode(page, type=_Identities).data)

    def read_shared(self, data: bytes) -> dict[str, ModelCard] | None:
        """Takes what another replica sends: the cards by their ids, or null."""
        raw = msgspec.json.decode(data, type=dict[str, Raw] | None)
        if raw is None:
            return None
        return self._read(
            [*raw.values()], lambda: [*msgspec.json.decode(data, type=dict[str, _Identity]).values()]
        )

    def _read(self, raw: Sequence[Raw], identify: Callable[[], list[_Identity]]) -> dict[str, ModelCard]:
        try:
            identities = identify()
        except msgspec.ValidationError:  # some member has an unusual type, so nothing is shared
            return {card["id"]: card for card in map(_decode_card, raw) if isinstance(card.get("id"), str)}
        if len(self._adapters) > MAX_SHARED_CARDS:
            self._adapters = {}
        known = map(self._adapters.get, identities)
        cards = [card or self._decode(identities[at], raw[at]) for at, card in enumerate(known)]
        return {card["id"]: card for card in cards}

    def _decode(self, identity: _Identity, raw: Raw) -> ModelCard:
        card: ModelCard = _decode_card(raw)
        if identity.parent:
            self._adapters[identity] = card
        return card
