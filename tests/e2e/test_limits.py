"""Limits, through a real Envoy, to a simulated server. Windows are months, so that no test straddles one."""

import asyncio
import threading

import aiohttp
import anthropic
import httpx2 as httpx
import msgspec
import openai
import pytest

from extproc.doctor.admin_port import billing_gaps
from testkit.pods import Pod, Script, json_reply
from testkit.product import Up, chat, pool, token_prompt
from testkit.tenants import key_of, keyed_tenant, signed, tenant
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
TOKENS = {"tokens": 1000, "per": "month"}
TENANTS = [
    *(tenant(name, TOKENS) for name in ("exact", "burst", "errors", "leaver", "stream-leaver", "choices")),
    tenant("sdk", {"requests": 1, "per": "month"}),
    keyed_tenant("team", TOKENS, ci=[{"requests": 1, "per": "month", "model": "m"}], app=[]),
    tenant("single", {"concurrent": 1}),
    tenant("watched", {"requests": 1, "per": "month", "reportOnly": True}),
    tenant("payer", {"spend": 0.001, "per": "month"}),
]
PROMPT_TOKENS = 9  # of token_prompt()


@pytest.fixture(scope="module")
def shared(run_for_module):
    pod = run_for_module(Pod())
    config = {"pools": [pool(pod)], "tenants": [*TENANTS, tenant("late")], "dataDir": "data"}
    config["models"] = [{"name": "alias", "targets": [{"model": "m"}]}]
    config["prices"] = [{"model": "m", "input": 1, "output": 10}]
    return run_for_module(Up(config)), pod


@pytest.fixture
def pod(shared):
    shared[1].script, shared[1].received, shared[1].token_seconds = None, [], 0
    return shared[1]


@pytest.fixture
def gateway(shared, pod):
    return shared[0]


def ask(gateway, name, timeout=60, **fields):
    return gateway.http.post(CHAT, json=chat(**fields), headers=signed(name), timeout=timeout)


def used(gateway, name):
    """Read from a refusal, which itself takes nothing."""
    gateway.wait_until_idle()
    return 1000 - int(ask(gateway, name, max_tokens=10**6).headers["x-ratelimit-remaining-tokens"])


def test_a_reservation_settles_to_the_reported_count(gateway, pod):
    pod.script = json_reply({"usage": {"prompt_tokens": 7, "completion_tokens": 3}})
    reply = gateway.http.post(COMPLETIONS, json=token_prompt(max_tokens=500), headers=signed("exact"))
    assert reply.headers["x-ratelimit-remaining-tokens"] == str(1000 - 500 - PROMPT_TOKENS)
    assert used(gateway, "exact") == 10


def test_each_choice_is_reserved_for(gateway):
    assert ask(gateway, "choices", max_tokens=300, n=4).json()["error"]["code"] == "request_exceeds_limit"
    assert ask(gateway, "choices", max_tokens=300, n=3).status_code == 200


def test_an_output_limit_counts_as_the_server_would_read_it(gateway):
    assert ask(gateway, "choices", max_tokens="5000").json()["error"]["code"] == "request_exceeds_limit"
    # Not every server obeys this one, so it is no limit, and the prompt alone has to fit.
    assert ask(gateway, "choices", n_predict=5000).status_code == 200


async def test_200_parallel_streams_do_not_overshoot(gateway, pod):
    pod.token_seconds = 0.01

    async def stream(http):
        body = msgspec.json.encode(token_prompt(stream=True, max_tokens=41))
        async with http.post(gateway.url + COMPLETIONS, data=body, headers=signed("burst")) as reply:
            await reply.read()
            return reply.status

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        statuses = await asyncio.gather(*(stream(http) for _ in range(200)))
    assert (statuses.count(200), statuses.count(429), len(pod.received)) == (20, 180, 20)
    assert used(gateway, "burst") == 1000
    assert gateway.metric("extproc_tokens_total", tenant="burst", type="output") == 820
    assert gateway.metric("extproc_limit_breaches_total", tenant="burst", action="refused") == 181


@pytest.mark.parametrize("status", [400, 500])
def test_an_error_costs_no_tokens(gateway, pod, status):
    pod.script = json_reply({"error": {"message": "no"}}, status)
    assert ask(gateway, "errors", max_tokens=900).status_code == status
    assert used(gateway, "errors") == 0


def test_hanging_up_on_an_unstreamed_request_costs_the_time_that_the_pod_worked(gateway, pod):
    pod.token_seconds = 0.01
    with pytest.raises(httpx.ReadTimeout):
        ask(gateway, "leaver", httpx.Timeout(60, read=1), max_tokens=900)
    assert PROMPT_TOKENS < used(gateway, "leaver") < 1000


def test_hanging_up_on_a_stream_costs_what_was_sent_once(gateway, pod):
    pod.script = Script([b'data: {"choices":[{"text":"word"}]}\n\n' * 3, threading.Event()])
    body = token_prompt(stream=True, max_tokens=50)
    with gateway.http.stream("POST", COMPLETIONS, json=body, headers=signed("stream-leaver")) as reply:
        next(reply.iter_bytes())
    line = gateway.settled(reply)
    assert (line["outcome"], line["usage"]["source"]) == ("aborted", "estimated")
    assert used(gateway, "stream-leaver") == PROMPT_TOKENS + 3


def test_a_spent_limit_stops_both_sdks_at_their_first_try(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key_of("sdk")) as client:
        client.chat.completions.create(**chat())
        with pytest.raises(openai.RateLimitError) as caught:
            client.chat.completions.create(**chat())
    assert (caught.value.code, caught.value.type) == ("rate_limit_exceeded", "insufficient_quota")
    assert 0 < int(caught.value.response.headers["retry-after"]) <= 31 * 86400
    assert gateway.settled(caught.value.response)["outcome"] == "rejected"
    with (
        anthropic.Anthropic(base_url=gateway.url, api_key=key_of("sdk")) as client,
        pytest.raises(anthropic.RateLimitError, match="1 requests per month"),
    ):
        client.messages.create(**chat(max_tokens=5))
    assert gateway.metric("extproc_limit_breaches_total", tenant="sdk") == 2


def test_a_keys_limit_on_a_model_holds_through_an_alias_and_shows_in_the_metrics(gateway):
    statuses = [ask(gateway, "team-ci", model=model, max_tokens=5).status_code for model in ("alias", "m")]
    assert (statuses, ask(gateway, "team-app", max_tokens=5).status_code) == ([200, 429], 200)
    labels = {"tenant": "team", "limit": "requests", "per": "month", "key": "ci", "model": "m"}
    assert [gateway.metric(f"extproc_limit_{name}", **labels) for name in ("used", "size")] == [1, 1]


def test_a_misspelt_price_shows_in_the_log_the_metrics_and_doctor(gateway):
    config = gateway.config
    assert gateway.samples("extproc_billing_gaps") == []
    gateway.reload(config | {"prices": [*config["prices"], {"model": "mm", "input": 1}]})
    assert gateway.metric("extproc_billing_gaps", kind="price_for_no_model", subject="mm") == 1
    [finding] = asyncio.run(billing_gaps(gateway.admin_address, None))
    assert (finding.verdict, finding.fix) == ("problem", "Did you mean `m`?")
    wait_for(lambda: gateway.logs("billing gap"))
    gateway.reload(config)
    assert gateway.samples("extproc_billing_gaps") == []


def test_a_concurrency_slot_is_freed_when_the_client_leaves(gateway, pod):
    pod.script = Script([b": hello\n\n", threading.Event()])
    with gateway.http.stream("POST", CHAT, json=chat(stream=True), headers=signed("single")):
        assert ask(gateway, "single").headers["retry-after"] == "1"
    pod.script = None
    gateway.wait_until_idle()
    assert [ask(gateway, "single").status_code for _ in range(5)] == [200] * 5


def test_a_report_only_limit_counts_and_never_refuses(gateway):
    replies = [ask(gateway, "watched") for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200] * 3
    assert "x-ratelimit-limit-requests" not in replies[-1].headers
    labels = {"tenant": "watched", "limit": "requests", "per": "month", "action": "reported"}
    assert gateway.metric("extproc_limit_breaches_total", **labels) == 2


def test_spend_is_limited_at_the_models_price(gateway):
    statuses = [ask(gateway, "payer", max_tokens=30).status_code for _ in range(4)]
    assert statuses == [200, 200, 200, 429]
    assert gateway.metric("extproc_cost_total", tenant="payer") == pytest.approx(3 * 309e-6)
    assert ask(gateway, "payer", max_tokens=30, model=None).status_code == 429


def test_a_limit_added_by_a_reload_counts_earlier_usage(gateway):
    ask(gateway, "late", max_tokens=91)
    gateway.reload(gateway.config | {"tenants": [*TENANTS, tenant("late", TOKENS)]})
    wait_for(lambda: used(gateway, "late") == 100, what="usage from before the limit to count")
