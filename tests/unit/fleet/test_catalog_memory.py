"""How long the catalog remembers a model that no pod serves."""

from extproc.config import LiveConfig, parse_config
from extproc.fleet.catalog import REMEMBER_SECONDS, Catalog
from extproc.fleet.endpoint import Member
from extproc.fleet.registry import Fleet


def test_a_model_stays_known_while_its_pods_restart_but_not_once_unloaded():
    now = 0
    fleet = Fleet()
    catalog = Catalog(LiveConfig(parse_config(b"pools: [{name: p, endpoints: []}]")), fleet, lambda: now)
    fleet.set_members("p", [Member("uid", "127.0.0.1:1", "pod")])
    for models in ({"m": {}, "lora": {}}, {"m": {}}):
        fleet.endpoints[0].models = models
        fleet.changed()
    assert not catalog.knows("lora")

    fleet.set_members("p", [])
    assert (catalog.knows("m"), catalog.serving("m"), list(catalog.cards())) == (True, [], ["m"])
    now = REMEMBER_SECONDS + 1
    assert not catalog.knows("m")
