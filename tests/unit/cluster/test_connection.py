"""Valkey's URL and channel names."""

import pytest

from extproc.cluster.connection import Cluster
from extproc.config import ConfigError


@pytest.mark.parametrize(
    "url", ["http://:secret@127.0.0.1", "valkey://:secret/x@127.0.0.1", "valkey://:secret@127.0.0.1?typo=1"]
)
def test_a_bad_url_is_explained_without_its_password(url):
    with pytest.raises(ConfigError, match="must be a URL such as") as caught:
        Cluster(url)
    assert "secret" not in str(caught.value)


def test_gateways_on_different_databases_do_not_hear_each_other():
    assert len({Cluster(f"valkey://127.0.0.1/{number}").channel("topic") for number in (0, 1)}) == 2
