"""Following many long lists of models by their changes."""

import json
import random

import pytest

from extproc.fleet.cards import CardReader
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.listings import Listings


def page(created, **adapter):
    cards = [
        {"id": "base", "created": created},
        {"id": "sql", "parent": "base", "created": created, **adapter},
    ]
    return json.dumps({"data": cards}).encode()


def test_pods_share_an_adapters_card_unless_it_differs_in_more_than_its_time():
    reader = CardReader()
    first, second, longer = map(reader.read_page, (page(1), page(2), page(3, max_model_len=9)))
    assert first["sql"] is second["sql"] is reader.read_shared(json.dumps(second).encode())["sql"]
    assert (second["base"]["created"], longer["sql"]["max_model_len"]) == (2, 9)
    assert reader.read_shared(b"null") is None


def test_a_card_with_an_odd_member_is_kept_and_one_with_no_id_is_not():
    cards = [{"id": "a", "parent": 5}, {"name": "b"}]
    assert CardReader().read_page(json.dumps({"data": cards}).encode()) == {"a": cards[0]}


@pytest.mark.parametrize("seed", range(5))
def test_any_run_of_changes_leaves_what_the_endpoints_list_now(seed):
    chance = random.Random(seed)
    everyone = [Endpoint(f"{pool}/{at}", pool, "") for pool in "pq" for at in range(3)]
    listings = Listings()
    for now in range(200):
        for endpoint in chance.sample(everyone, 2):
            endpoint.models = {name: {"id": name} for name in chance.sample("abcdef", chance.randrange(4))}
        present = chance.sample(everyone, chance.randrange(6))
        listings.update(present, now)
        expected = {name: {each.pool for each in present if name in each.models} for name in "abcdef"}
        assert {name: model.pools for name, model in listings.listed.items()} == {
            name: pools for name, pools in expected.items() if pools
        }
        for name, model in listings.listed.items():
            assert any(model.card is each.models.get(name) for each in present)
        assert listings.lost.keys().isdisjoint(listings.listed)
