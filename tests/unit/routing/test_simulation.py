"""The benchmark's pod model keeps to its stated formula, and the router wins on it."""

import pytest

from testkit.simulation.engine import Engine, Job
from testkit.simulation.playback import Simulation
from testkit.simulation.policies import OURS, POLICIES
from testkit.simulation.workloads import Workload, shared_prefixes


def decode_seconds(contexts):
    return sum(7e-3 + 43e-9 * context for context in contexts)


def submit(engine, now, blocks, prompt_tokens, output_tokens):
    events = []
    job = Job(
        blocks, prompt_tokens, output_tokens, lambda: events.append("first"), lambda: events.append("done")
    )
    engine.submit(job, now)
    return job, events


def test_a_skipped_run_of_decodes_takes_as_long_as_its_steps_and_an_arrival_cuts_it():
    engine = Engine()
    submit(engine, 0, [1, 2], 1024, 101)
    prefill = 7e-3 + 1024 * (30e-6 + 1e-9 * 512)
    assert engine.due == pytest.approx(prefill)
    engine.advance()
    assert engine.due == pytest.approx(prefill + decode_seconds(range(1025, 1125)))
    second, events = submit(engine, prefill + decode_seconds(range(1025, 1035)) + 0.001, [1, 3], 1024, 1)
    assert engine.due == pytest.approx(prefill + decode_seconds(range(1025, 1036)))
    engine.advance()
    engine.advance()
    assert (second.cached_tokens, events) == (512, ["first", "done"])


def test_a_request_waits_until_it_fits_the_cache():
    engine = Engine(cache_tokens=2000)
    first, _ = submit(engine, 0, [1, 2], 1024, 100)
    submit(engine, 0, [3, 4], 1024, 100)
    engine.advance()
    assert (engine.running, len(engine.waiting)) == (1, 1)
    engine.cancel(first, 0.1)
    engine.advance()
    assert (engine.running, len(engine.waiting)) == (1, 0)


@pytest.mark.slow
def test_on_shared_prefixes_the_router_beats_least_requests():
    workload = Workload(shared_prefixes(seed=1).calls[:800])
    ours, rival = (Simulation(workload, POLICIES[name], 1).run() for name in (OURS, "least-requests"))
    assert ours.cache_hits > 2 * rival.cache_hits
    assert ours.first_token < 0.6 * rival.first_token
    assert ours.end_to_end < rival.end_to_end
