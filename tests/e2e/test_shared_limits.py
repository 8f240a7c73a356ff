"""Limits and the recorder across two replicas, each behind its own real Envoy, with a real Valkey."""

import asyncio
import signal
import threading

import aiohttp
import msgspec
import pytest
import valkey

from testkit.pods import Pod, Script
from testkit.product import Envoy, Sidecar, Up, chat, pool, token_prompt
from testkit.services import Valkey
from testkit.tenants import signed, tenant
from testkit.waiting import wait_for

COMPLETIONS = "/v1/completions"
TOKENS = {"tokens": 1000, "per": "month"}
FIFTY_TOKENS = token_prompt(max_tokens=41)


class Replicas:
    def __init__(self, run):
        self.valkey, self.pod = run(Valkey()), run(Pod())
        tenants = [tenant(name, TOKENS) for name in ("burst", "outage", "frozen", "idle")]
        tenants += [tenant("crash", TOKENS, {"concurrent": 1}), tenant("unlimited")]
        config = {"pools": [pool(self.pod)], "tenants": tenants, "valkey": self.valkey.url}
        config |= {"recordBodies": True, "ledger": {"enabled": False}}
        self.sidecars = [run(Sidecar(config, wait=False)) for _ in range(2)]
        for sidecar in self.sidecars:
            sidecar.wait_until_ready()
        self.envoys = [run(Envoy([sidecar], {"default": [self.pod.address]})) for sidecar in self.sidecars]

    def ask(self, replica, name, body=FIFTY_TOKENS):
        return self.envoys[replica].http.post(COMPLETIONS, json=body, headers=signed(name))

    def taken(self, replica, name):
        refusal = self.ask(replica, name, token_prompt(max_tokens=10**6))
        return 1000 - int(refusal.headers["x-ratelimit-remaining-tokens"])

    def wait_until(self, **metrics):
        for sidecar in self.sidecars:
            wait_for(
                lambda at=sidecar: all(at.metric(f"extproc_{name}") == metrics[name] for name in metrics)
            )


@pytest.fixture(scope="module")
def shared(run_for_module):
    return Replicas(run_for_module)


@pytest.fixture
def replicas(shared):
    shared.wait_until(valkey_up=1, replicas=2)
    return shared


async def test_200_parallel_streams_share_one_limit(replicas):
    body = msgspec.json.encode(FIFTY_TOKENS | {"stream": True})

    async def stream(http, envoy):
        async with http.post(envoy.url + COMPLETIONS, data=body, headers=signed("burst")) as reply:
            await reply.read()
            return reply.status

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        statuses = await asyncio.gather(*(stream(http, envoy) for envoy in replicas.envoys * 100))
    assert (statuses.count(200), statuses.count(429)) == (20, 180)


def test_any_replica_shows_and_clears_all_records_and_valkey_stores_no_body(replicas):
    first, second = replicas.sidecars
    first.admin.delete("/requests?model=m")
    sent = [replicas.ask(number % 2, "unlimited", chat(f"private-{number}")) for number in range(4)]
    for sidecar in replicas.sidecars:
        page = sidecar.admin.get("/requests?model=m").json()
        assert [each["id"] for each in page["records"]] == [each.headers["x-request-id"] for each in sent]
        assert all(f"private-{number}" in each["request"] for number, each in enumerate(page["records"]))
        assert (len({each["replica"] for each in page["records"]}), page["unreachable_replicas"]) == (2, [])
    with valkey.from_url(replicas.valkey.url) as client:
        client.config_set("rdbcompression", "no")
        stored = [key + (client.dump(key) or b"") for key in client.scan_iter()]
    assert stored and not any(b"private-" in each for each in stored)
    replicas.wait_until(open_requests=0)
    live = first.admin.get("/console/usage?span=live&by=tenant").json()["rows"]
    assert sum(row["requests"] for row in live if row["name"] == "unlimited") == 4
    assert second.admin.delete("/requests?model=m").json()["deleted"] == 4
    assert first.admin.get("/requests?model=m").status_code == 404


def test_without_valkey_each_takes_its_share_and_an_empty_one_fills_again(replicas):
    for replica, name in ((0, "outage"), (1, "outage"), (0, "idle")) * 2:
        replicas.ask(replica, name)
    wait_for(lambda: replicas.taken(0, "outage") == replicas.taken(1, "outage") == 200)
    replicas.valkey.kill()
    replicas.wait_until(valkey_up=0)
    assert [replicas.ask(0, "outage").status_code for _ in range(10)] == [200] * 8 + [429] * 2
    assert [replicas.ask(1, "outage").status_code for _ in range(3)] == [200] * 3
    assert replicas.sidecars[0].metric("extproc_limit_local_decisions_total") >= 10
    assert len(replicas.sidecars[0].admin.get("/requests?model=m").json()["unreachable_replicas"]) == 1
    assert len(replicas.sidecars[0].admin.get("/console/usage").json()["replicas_without_usage"]) == 1

    replicas.valkey.start()
    wait_for(lambda: replicas.taken(0, "outage") == replicas.taken(1, "outage") == 750)
    wait_for(lambda: replicas.taken(1, "idle") == 100)
    wait_for(lambda: replicas.sidecars[0].admin.get("/requests?model=m").json()["unreachable_replicas"] == [])


def test_a_frozen_valkey_holds_no_request_and_counts_nothing_twice(replicas):
    replicas.ask(0, "frozen")
    replicas.valkey.process.send_signal(signal.SIGSTOP)
    try:
        assert [replicas.ask(0, "frozen").status_code for _ in range(3)] == [200] * 3
    finally:
        replicas.valkey.process.send_signal(signal.SIGCONT)
    wait_for(lambda: replicas.taken(1, "frozen") == replicas.taken(0, "frozen") == 200)


def test_the_ledger_restores_what_valkey_lost_and_doubles_nothing(replicas, run, tmp_path):
    budget = {"spend": 1_000_000, "per": "month"}
    config = {
        "pools": [pool(replicas.pod)],
        "tenants": [tenant("a", TOKENS, budget)],
        "prices": [{"model": "m", "output": 1_000_000}],
        "valkey": replicas.valkey.url.replace("/0", "/1"),
        "dataDir": str(tmp_path),
    }
    for is_emptied, remaining in ((False, 950), (False, 900), (True, 850)):
        if is_emptied:
            with valkey.from_url(config["valkey"]) as client:
                client.flushdb()
        gateway = run(Up(config))
        reply = gateway.http.post(COMPLETIONS, json=FIFTY_TOKENS, headers=signed("a"))
        assert reply.headers["x-ratelimit-remaining-tokens"] == str(remaining)
        assert gateway.stop() == 0


def test_a_dead_replicas_reservations_expire_and_its_usage_stays(replicas):
    """Last in the file, since the replica stays dead."""
    replicas.ask(0, "crash")
    replicas.pod.script = Script([b": hello\n\n", threading.Event()])
    body = token_prompt(stream=True, max_tokens=491)
    with replicas.envoys[0].http.stream("POST", COMPLETIONS, json=body, headers=signed("crash")):
        replicas.pod.script = None
        assert (replicas.ask(1, "crash").status_code, replicas.taken(1, "crash")) == (429, 550)
        replicas.sidecars[0].stop(signal.SIGKILL)
    wait_for(lambda: replicas.taken(1, "crash") == 50)
    assert replicas.ask(1, "crash").status_code == 200
