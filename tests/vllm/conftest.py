"""Tests against a real vLLM, which `make test-vllm` runs and `make test` leaves out."""

from contextlib import closing

import pytest

from testkit.vllm import VllmServer


@pytest.fixture(scope="session")
def vllm():
    with closing(VllmServer()) as server:
        yield server
