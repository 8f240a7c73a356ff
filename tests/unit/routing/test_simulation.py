"""The benchmark's pod model keeps to its stated formula, and the router meets its aims on it."""

import pytest

from testkit.simulation import pairs
from testkit.simulation.engine import Engine, Job
from testkit.simulation.playback import Simulation
from testkit.simulation.policies import OURS, POLICIES, Production
from testkit.simulation.ranks import OnePod, OnePodUnsteered
from testkit.simulation.workloads import Source, Workload, shared_prefixes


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


@pytest.mark.slow
def test_a_pod_of_eight_ranks_has_the_cache_hits_of_eight_pods():
    workload = Workload(shared_prefixes(seed=1).calls[:400])
    pods, ranks, unsteered = (
        Simulation(workload, policy, 1).run().cache_hits for policy in (Production, OnePod, OnePodUnsteered)
    )
    assert ranks >= 0.95 * pods > 2 * unsteered


def test_a_split_costs_a_lone_request_its_transfer_and_one_more_step():
    workload = Workload([Source(1).call(0, (), 8000, 2)], pairs.WORKLOADS["mixed"](1, 1).pods)
    whole, split = (Simulation(workload, pairs.RULES[rule], 1).run() for rule in ("never", "always"))
    last_token = 7e-3 + 30e-6 + 1e-9 * 8000
    assert split.first_token - whole.first_token == pytest.approx(10e-3 + 5.2e-6 * 8000 + last_token)


@pytest.mark.slow
def test_cheaper_spares_the_decoders_at_a_load_that_swamps_the_prefillers_if_all_is_split():
    workload = pairs.WORKLOADS["long prompts"](1, 2)
    cheaper, never, always = (
        Simulation(workload, pairs.RULES[rule], 1).run() for rule in ("cheaper", "never", "always")
    )
    assert cheaper.first_token < 1.2 * never.first_token < always.first_token / 10
    assert cheaper.end_to_end < 0.8 * never.end_to_end
