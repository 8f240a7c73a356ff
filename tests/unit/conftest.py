"""Keeps these tests repeatable, and fast: one that starts a process fails.

The exception is the PostgreSQL run of a test that takes `new_store`, which `make test-unit` leaves out.
"""

import random
import sys

import pytest

PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}
processes_forbidden = False


@pytest.fixture(autouse=True)
def seeded_samples(monkeypatch):
    monkeypatch.setattr("extproc.formats.text_features.urandom", random.Random(0).randbytes)


def refuse_processes(event, arguments):
    if processes_forbidden and event in PROCESS_EVENTS:
        pytest.fail(f"a test that starts a process belongs in tests/e2e: {event}{arguments[:2]}")


def forbidding_processes(item):
    global processes_forbidden
    processes_forbidden = not item.get_closest_marker("postgres")
    try:
        return (yield)
    finally:
        processes_forbidden = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from forbidding_processes(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from forbidding_processes(item))


sys.addaudithook(refuse_processes)
