import gc
from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings

from extproc.store.database import opened
from testkit.services import Postgres
from testkit.stores import Store

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(10_000, 10, 20)  # as in the sidecar


def pytest_collection_finish():
    """Or the collector walks every imported module and collected test, again and again."""
    gc.freeze()


def _closer():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


# `run(Pod())`, `run(Up(config))`: closes each at the end of the test, or of the module, newest first.
run = pytest.fixture(_closer, name="run")
run_for_module = pytest.fixture(_closer, name="run_for_module", scope="module")


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres()) as server:
        yield server


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def new_store(request, tmp_path_factory):
    """Runs a test on each database."""
    if request.param == "sqlite":
        return lambda: Store(directory=tmp_path_factory.mktemp("data"))
    server = request.getfixturevalue("postgres")
    return lambda: Store(url=server.new_database())


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
async def database(store):
    async with opened(store.driver()) as database:
        yield database
