"""A running gateway still shows all that release 1 did, to clients, pods, monitoring and other replicas."""

import pytest

from testkit.interfaces import assert_none_gone, of_release_1, while_serving
from testkit.product import EXTPROC


@pytest.fixture(scope="module")
def shown():
    return set(while_serving(EXTPROC))


@pytest.mark.parametrize("kind", ["route", "header", "refusal", "metric", "log", "valkey", "wire"])
def test_no_released_interface_is_gone(shown, kind):
    assert_none_gone(of_release_1(kind), shown)
