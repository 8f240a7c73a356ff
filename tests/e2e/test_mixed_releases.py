"""A rolling update: a replica of release 1 and one of today's, with a real Valkey and simulated servers."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from testkit.pods import Pod, Script
from testkit.product import Up, chat, pool
from testkit.releases import release_1
from testkit.routing import text
from testkit.services import Valkey
from testkit.tenants import signed, tenant
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
RELEASES = ("old", "new")
LIMITS = {
    "tokens": {"tokens": 1000, "per": "month"},
    "requests": {"requests": 2, "per": "month"},
    "spend": {"spend": 1, "per": "month"},
    "concurrent": {"concurrent": 1},
}


@pytest.fixture(scope="module")
def deployment(run_for_module):
    old_command = release_1()
    valkey = run_for_module(Valkey())
    pods = [run_for_module(Pod()) for _ in range(4)]
    limited = [tenant(f"{kind}-{release}", limit) for kind, limit in LIMITS.items() for release in RELEASES]
    config = {
        "pools": [pool(*pods)],
        "tenants": [tenant("acme"), *limited],
        "prices": [{"model": "m", "output": 10_000}],
        "debugHeaders": True,
        "valkey": valkey.url,
        "ledger": {"enabled": False},
    }
    replicas = {
        "old": run_for_module(Up(config, command=old_command, wait=False)),
        "new": run_for_module(Up(config, wait=False)),
    }
    for replica in replicas.values():
        replica.wait_until_ready()
    return SimpleNamespace(pods=pods, replicas=replicas)


@pytest.fixture(params=[RELEASES, RELEASES[::-1]], ids="-to-".join)
def pair(request, deployment):
    """`first` serves something that `second` must know of. A test runs once each way."""
    first, second = (deployment.replicas[release] for release in request.param)
    for replica in (first, second):
        wait_for(lambda replica=replica: replica.metric("extproc_peers_in_step") == 1)
        wait_for(lambda replica=replica: replica.metric("extproc_replicas") == 2)
    yield SimpleNamespace(first=first, second=second, release=request.param[0], pods=deployment.pods)
    for replica in (first, second):
        wait_for(lambda replica=replica: replica.metric("extproc_endpoint_requests") == 0)
        assert replica.metric("extproc_internal_faults_total") == 0


@contextmanager
def open_stream(pair, name="acme"):
    """Holds a stream open on the first replica, until the second has heard of it. Gives its pod."""
    for pod in pair.pods:
        pod.script = Script([b": open\n\n", threading.Event()])
    with pair.first.http.stream("POST", CHAT, json=chat(stream=True), headers=signed(name)) as reply:
        for pod in pair.pods:
            pod.script = None
        endpoint = reply.headers["x-extproc-endpoint"]
        wait_for(lambda: pair.second.metric("extproc_endpoint_requests") == 1)
        yield endpoint


def ask(replica, name, **fields):
    return replica.http.post(CHAT, json=chat(**fields), headers=signed(name))


def respond(replica, prompt="Hello", name="acme", **fields):
    body = {"model": "m", "input": prompt, **fields}
    return replica.http.post("/v1/responses", json=body, headers=signed(name))


def test_an_open_request_counts_against_its_pod_on_the_other_replica(pair):
    with open_stream(pair) as endpoint:
        assert pair.second.metric("extproc_endpoint_requests", endpoint=endpoint) == 1
        assert pair.second.metric("extproc_inflight_requests") == 0
    wait_for(lambda: pair.second.metric("extproc_endpoint_requests") == 0)


def test_stored_responses_and_cached_prompts_keep_their_pod(pair):
    prompts = [text(f"{pair.release}{number}", 8000).decode() for number in range(6)]
    replies = [respond(pair.first, prompt) for prompt in prompts]
    with open_stream(pair):
        pass  # events arrive in order, so the responses have been heard of too
    wait_for(lambda: pair.second.metric("extproc_endpoint_requests") == 0)
    for prompt, reply in zip(prompts, replies, strict=True):
        follow_up = respond(pair.second, previous_response_id=reply.json()["id"])
        next_turn = respond(pair.second, prompt + " and then?")
        for each in (follow_up, next_turn):
            assert each.status_code == 200
            assert each.headers["x-extproc-endpoint"] == reply.headers["x-extproc-endpoint"]
    stolen = respond(pair.second, name=f"concurrent-{pair.release}", previous_response_id=reply.json()["id"])
    assert stolen.json()["error"]["code"] == "response_not_found"


def test_tokens_count_against_one_limit(pair):
    name = f"tokens-{pair.release}"
    used = ask(pair.first, name, max_tokens=40).json()["usage"]["total_tokens"]

    def remaining():
        return int(ask(pair.second, name, max_tokens=10**6).headers["x-ratelimit-remaining-tokens"])

    wait_for(lambda: remaining() == 1000 - used, what=remaining)


@pytest.mark.parametrize("kind", ["requests", "spend"])
def test_a_limit_with_room_for_two_requests_refuses_the_third_on_either_replica(pair, kind):
    replicas = (pair.first, pair.second, pair.second, pair.first)
    replies = [ask(replica, f"{kind}-{pair.release}", max_tokens=40) for replica in replicas]
    assert [reply.status_code for reply in replies] == [200, 200, 429, 429]


def test_a_concurrency_slot_is_held_and_freed_for_both(pair):
    name = f"concurrent-{pair.release}"
    with open_stream(pair, name):
        assert ask(pair.second, name).status_code == 429
    wait_for(lambda: ask(pair.second, name).status_code == 200)


def test_the_recorder_shows_the_other_replicas_requests(pair):
    request_id = ask(pair.first, "acme").headers["x-request-id"]
    page = pair.second.admin.get("/requests", params={"id": request_id}).json()
    assert [record["id"] for record in page["records"]] == [request_id]
    assert page["unreachable_replicas"] == []
