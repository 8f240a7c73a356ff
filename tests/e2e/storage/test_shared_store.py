"""Three replicas behind a real Envoy, with real Valkey and PostgreSQL, under load. Pods are simulated."""

import itertools
import json
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2 as httpx
import pytest

from testkit.pods import Pod, Script
from testkit.product import Envoy, Sidecar, chat, client_for, pool
from testkit.services import Postgres, Valkey
from testkit.stores import finish, request_line, sdk, submit, usage_of
from testkit.tenants import key_of, tenant
from testkit.waiting import wait_for

LIMITS = [{"concurrent": 600}, {"tokens": 10**9, "per": "day"}]
OUTPUT_TOKENS = 10
LINES, STAGES = 80, 4


@pytest.fixture(scope="module")
def fleet(run_for_module):
    run = run_for_module
    pods, valkey, postgres = [run(Pod(token_seconds=0.03)) for _ in range(2)], run(Valkey()), run(Postgres())
    config = {
        "pools": [pool(*pods)],
        "tenants": [tenant(name, limits=LIMITS) for name in ("rolling", "crash", "outages")],
        "batches": {"maxConcurrentLines": 4},
        "drain": {"delaySeconds": 1.5},
        "valkey": valkey.url,
        "database": postgres.new_database(),
    }
    replicas = [run(Sidecar(config, wait=False)) for _ in range(3)]
    for replica in replicas:
        replica.wait_until_ready()
    assert sum(len(replica.logs("database migrated")) for replica in replicas) == 1
    envoy = run(Envoy(replicas, {"default": [pod.address for pod in pods]}))

    def all_healthy():
        wait_for(lambda: "failed_active_hc" not in envoy.admin("/clusters"))

    def restart(old):
        new = run(Sidecar(config, "--grpc-listen", old.grpc_address, "--api-listen", old.api_address))
        replicas[replicas.index(old)] = new
        all_healthy()

    all_healthy()
    return SimpleNamespace(**locals())


@contextmanager
def load(fleet, key):
    """Counts whole replies as `ok`, and any other as `failed`."""
    seen, lock, done = Counter(), threading.Lock(), threading.Event()

    def keep_asking(stream):
        with client_for(fleet.envoy.address, headers={"x-api-key": key_of(key)}) as http:
            while not done.is_set():
                try:
                    text = http.post(
                        "/v1/chat/completions", json=chat(stream=stream, max_tokens=OUTPUT_TOKENS)
                    ).text
                except httpx.TransportError:
                    text = ""
                with lock:
                    seen["ok" if ("[DONE]" if stream else '"usage"') in text else "failed"] += 1

    with ThreadPoolExecutor(6) as threads:
        askers = [threads.submit(keep_asking, number % 2 == 0) for number in range(6)]
        try:
            more(seen)
            yield seen
        finally:
            done.set()
    for asker in askers:
        asker.result()


def more(seen):
    wanted = seen["ok"] + 20
    wait_for(lambda: seen["ok"] >= wanted)


def start_batch(fleet, key):
    """Gives the batch, and a function that lets it go one stage on, so that it is running at every fault."""
    gates, arrivals = [threading.Event() for _ in range(STAGES)], itertools.count()
    reply = json.dumps({"usage": {"prompt_tokens": 1, "completion_tokens": OUTPUT_TOKENS}}).encode()

    def script(received):
        if b"batch line" not in received.body:
            return None
        return Script([gates[min(next(arrivals) * STAGES // LINES, STAGES - 1)], reply], headers={})

    def advance():
        next(gate for gate in gates if not gate.is_set()).set()

    for pod in fleet.pods:
        pod.script = script
    lines = [request_line(str(n), chat(f"batch line {n}")) for n in range(LINES)]
    return submit(sdk(fleet.envoy.address, key_of(key)), lines), advance


def runner_of_the_batch(fleet):
    return wait_for(lambda: [each for each in fleet.replicas if each.metric("extproc_batch_lines_inflight")])[
        0
    ]


def check_batch(fleet, key, batch):
    """Each replica serves it, whichever ran it."""
    for replica in fleet.replicas:
        _, output, _ = finish(sdk(replica.api_address, key_of(key)), batch, timeout=120)
        assert [line["custom_id"] for line in output] == list(map(str, range(LINES)))
    row = usage_of(fleet.replicas[0], tenant=key, batch="true")
    assert (row["requests"], row["output_tokens"]) == (LINES, LINES * OUTPUT_TOKENS)


def live_usage(fleet, key):
    for replica in fleet.replicas:
        wait_for(lambda r=replica: r.metric("extproc_database_up") and not r.metric("extproc_open_requests"))
        wait_for(lambda r=replica: not r.metric("extproc_ledger_unwritten_rows"))
    row = usage_of(fleet.replicas[0], tenant=key, batch="false")
    return row["requests"], row["output_tokens"]


def test_rolling_restart_under_load_fails_no_request_and_loses_no_usage(fleet):
    with load(fleet, "rolling") as seen:
        batch, advance = start_batch(fleet, "rolling")
        for replica in list(fleet.replicas):
            advance()
            assert replica.stop(timeout=60) == 0
            fleet.restart(replica)
        advance()
        more(seen)
    check_batch(fleet, "rolling", batch)
    assert seen["failed"] == 0
    assert live_usage(fleet, "rolling") == (seen["ok"], seen["ok"] * OUTPUT_TOKENS)


def test_killing_a_replica_then_valkey_then_postgres_sticks_doubles_and_loses_nothing(fleet):
    def all_see(metric, value):
        wait_for(lambda: all(replica.metric(metric) == value for replica in fleet.replicas))

    with load(fleet, "crash") as during_crash:
        batch, advance = start_batch(fleet, "crash")
        victim = runner_of_the_batch(fleet)
        advance()
        victim.stop(signal.SIGKILL)
        fleet.restart(victim)
    with load(fleet, "outages") as seen:
        runner_of_the_batch(fleet)
        for server, metric in ((fleet.valkey, "extproc_valkey_up"), (fleet.postgres, "extproc_database_up")):
            server.kill()
            all_see(metric, 0)
            advance()
            more(seen)
            server.start()
            all_see(metric, 1)
    advance()
    check_batch(fleet, "crash", batch)
    assert seen["failed"] == 0
    assert live_usage(fleet, "outages") == (seen["ok"], seen["ok"] * OUTPUT_TOKENS)
    # The dead replica took its last moments of usage with it.
    assert 0 < live_usage(fleet, "crash")[0] <= during_crash.total()
    all_see("extproc_inflight_requests", 0)
    all_see("extproc_endpoint_requests", 0)  # what each believes of the others, too
    all_see("extproc_internal_faults_total", 0)
