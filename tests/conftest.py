from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("testkit")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _closer():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


# `run(Pod())`, `run(Up(config))`: closes each at the end of the test, or of the module, newest first.
run = pytest.fixture(_closer, name="run")
run_for_module = pytest.fixture(_closer, name="run_for_module", scope="module")
