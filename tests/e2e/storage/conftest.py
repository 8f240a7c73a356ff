from contextlib import closing

import pytest

from testkit.services import Postgres
from testkit.stores import KINDS, Store


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres()) as server:
        yield server


@pytest.fixture(scope="module", params=KINDS)
def new_store(request, tmp_path_factory):
    """Runs a test on each database."""
    if request.param == "sqlite":
        return lambda: Store(directory=tmp_path_factory.mktemp("data"))
    server = request.getfixturevalue("postgres")
    return lambda: Store(url=server.new_database())
