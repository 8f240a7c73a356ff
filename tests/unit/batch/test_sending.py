"""One try at a batch line, against a simulated model server in this process."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from testkit.chat import (
    ALIASED,
    ENFORCING,
    JSON,
    OK,
    ONE_AT_A_TIME,
    PROMPT_ESTIMATE,
    REPORTED,
    chat,
    completion,
    encode,
    ending_of,
    events,
    sent,
    streamed_chat,
    tokens_of,
)
from testkit.clock import until_idle
from testkit.stream import running
from testkit.tenants import signed, tenant

ONE_LINE = {"batches": {"maxConcurrentLines": 1}}


class Server:
    """Answers every request alike, once `may_answer` is set. With no status it hangs up instead."""

    def __init__(self, status, body, headers):
        self.address = ""
        self.requests = []  # each one's path, headers and JSON
        self.arrivals = asyncio.Semaphore(0)
        self.may_answer = asyncio.Event()
        self._status = status
        self._body = body
        self._headers = headers

    async def handle(self, request):
        self.requests.append((request.path, request.headers, await request.json()))
        self.arrivals.release()
        await self.may_answer.wait()
        if self._status is None:
            request.transport.close()
        return web.Response(status=self._status or 200, body=self._body, headers=JSON | self._headers)


@asynccontextmanager
async def serving(status=200, body=None, headers=None, *, stalled=False):
    server = Server(status, body or completion(), headers or {})
    async with RawTestServer(server.handle) as listener:
        server.address = f"{listener.host}:{listener.port}"
        if not stalled:
            server.may_answer.set()
        try:
            yield server
        finally:
            server.may_answer.set()


def llama_on(*servers):
    return {server.address: ["llama"] for server in servers}


def alias(name, **weights):
    return {
        "name": name,
        "targets": [{"model": model, "weight": weight} for model, weight in weights.items()],
    }


async def test_a_line_is_aliased_sent_and_billed_like_a_live_request():
    config = ENFORCING | {"upstreamApiKey": "pods-key"}
    async with serving() as server, running(config, llama_on(server)) as rig:
        attempt = await rig.run_line(chat("chat"), tenant="acme")
        [(path, headers, body)] = server.requests
        assert (path, body) == ("/v1/chat/completions", json.loads(chat("llama")))
        assert (headers["authorization"], headers["x-extproc-tenant"]) == ("Bearer pods-key", "acme")

        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome), outcome.endpoint) == (OK, REPORTED, server.address)
        assert (outcome.request.batch, outcome.request.client_request_id) == (True, "batch_1")
        assert (attempt.verdict, attempt.retryable, attempt.output["custom_id"]) == (
            "completed",
            False,
            "line-1",
        )
        assert attempt.output["response"] == {
            "status_code": 200,
            "request_id": outcome.request.id,
            "body": json.loads(completion("chat")),
        }
        assert (attempt.counts.requests, attempt.counts.input_tokens, attempt.counts.cost) == (1, 11, 25_000)
        assert rig.charged == {"requests": 1, "tokens": 18}


async def test_a_line_loses_its_own_priority_and_goes_behind_every_live_request():
    config = {"tenants": [tenant("acme", priority=10**9), tenant("last", priority=-(10**9))]}
    async with serving() as server, running(config, llama_on(server)) as rig:
        await rig.run_line(chat(priority=-5), tenant="acme")
        live = rig.open()
        await live.request(chat(), signed("last"))
        [(_, headers, body)] = server.requests
        assert body == json.loads(chat())
        assert int(headers["x-vllm-priority"]) > int(live.upstream.headers["x-vllm-priority"])


async def test_a_line_that_runs_past_its_limit_is_ended_and_paid_for_and_may_be_tried_again():
    config = {"tenants": [tenant("acme", {"tokens": 500, "per": "hour"})]}
    async with serving(stalled=True) as server, running(config, llama_on(server)) as rig:
        line = rig.run_line(chat(), tenant="acme")
        await server.arrivals.acquire()
        await rig.advance(16)
        attempt = await line
        assert (attempt.output["response"]["status_code"], attempt.retryable) == (429, True)
        assert ending_of(rig.only_outcome()) == ("aborted", 429, "limit_overrun")
        assert 525 < rig.charged["tokens"] < 575
        server.may_answer.set()


async def test_a_line_is_never_streamed():
    async with serving() as server, running({}, llama_on(server)) as rig:
        attempt = await rig.run_line(streamed_chat())
        [(_, _, body)] = server.requests
        assert (attempt.verdict, body.get("stream"), body.get("stream_options")) == ("completed", None, None)


async def test_a_line_is_placed_under_meter_only_and_has_no_deadline():
    config = {"meterOnly": True, "requests": {"deadlineSeconds": 1}}
    async with serving(stalled=True) as server, running(config, llama_on(server)) as rig:
        line = rig.run_line(chat())
        await server.arrivals.acquire()
        await rig.advance(8)
        assert rig.leases == {server.address: 1}
        server.may_answer.set()
        assert (await line).verdict == "completed"


@pytest.mark.parametrize(
    ("status", "retryable", "result"),
    [(400, False, "client_error"), (408, True, "client_error"), (500, True, "server_error")],
)
async def test_a_servers_error_is_the_lines_result_and_may_be_tried_again(status, retryable, result):
    error = {"error": {"message": "No."}}
    async with (
        serving(status, encode(error), {"retry-after": "7"}) as server,
        running(ENFORCING, llama_on(server)) as rig,
    ):
        attempt = await rig.run_line(chat(), tenant="acme")
        assert (attempt.verdict, attempt.retryable, attempt.retry_after) == ("failed", retryable, 7)
        response = attempt.output["response"]
        assert (response["status_code"], response["body"], attempt.endpoint) == (
            status,
            error,
            server.address,
        )
        outcome = rig.only_outcome()
        assert (outcome.result, outcome.usage) == (result, None)


async def test_a_server_that_hangs_up_costs_the_line_a_try():
    async with serving(None) as server, running(ENFORCING, llama_on(server)) as rig:
        attempt = await rig.run_line(chat(), tenant="acme")
        assert (attempt.verdict, attempt.retryable, attempt.endpoint) == ("failed", True, server.address)
        assert (attempt.output["error"]["code"], attempt.counts) == ("upstream_lost", None)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage) == (("server_error", 502, "upstream_lost"), None)


async def test_a_server_that_cannot_be_reached_does_not_cost_the_line_a_try():
    async with serving() as server:
        pass
    async with running(ENFORCING, llama_on(server)) as rig:
        attempt = await rig.run_line(chat(), tenant="acme")
        assert (attempt.verdict, attempt.retryable, attempt.endpoint) == (None, True, server.address)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage) == (("server_error", 502, "upstream_lost"), None)


async def test_another_try_avoids_the_last_server_unless_it_is_the_only_one():
    async with serving() as one, serving() as other, running({}, llama_on(one, other)) as rig:
        for _ in range(3):
            assert (await rig.run_line(chat(), avoid=one.address)).endpoint == other.address
        rig.set_pods(llama_on(one))
        assert (await rig.run_line(chat(), avoid=one.address)).endpoint == one.address


@pytest.mark.parametrize(
    ("rules", "model", "status", "code"),
    [
        ({}, "unheard-of", 404, "model_not_found"),
        ({"models": ["chat"]}, "llama", 404, "model_not_found"),
        ({"limits": [{"tokens": 10, "per": "hour"}]}, "llama", 429, "request_exceeds_limit"),
    ],
)
async def test_a_line_that_can_never_run_fails_with_the_gateways_refusal(rules, model, status, code):
    config = ALIASED | {"tenants": [tenant("acme", **rules)]}
    async with serving() as server, running(config, llama_on(server)) as rig:
        attempt = await rig.run_line(chat(model), tenant="acme")
        assert (attempt.verdict, attempt.retryable, attempt.counts, server.requests) == (
            "failed",
            False,
            None,
            [],
        )
        response = attempt.output["response"]
        assert (response["status_code"], response["body"]["error"]["code"]) == (status, code)
        assert ending_of(rig.only_outcome()) == ("rejected", status, code)


async def test_a_line_past_a_limit_waits_for_the_next_window():
    config = {"tenants": [tenant("acme", {"requests": 1, "per": "hour"})]}
    async with serving() as server, running(config, llama_on(server)) as rig:
        await rig.run_line(chat(), tenant="acme")
        attempt = await rig.run_line(chat(), tenant="acme")
        assert (attempt.verdict, attempt.retryable, attempt.retry_after) == (None, True, 3600)
        assert (len(server.requests), rig.held) == (1, {})


@pytest.mark.parametrize("lacking", ["suspended", "removed", "pods"])
async def test_a_line_waits_unrecorded_while_its_tenant_or_every_pod_is_away(lacking):
    config = {"tenants": [tenant("acme"), tenant("suspended", suspended=True)]}
    async with serving() as server, running(config, llama_on(server)) as rig:
        if lacking == "pods":
            rig.set_pods({})
        attempt = await rig.run_line(chat(), tenant="acme" if lacking == "pods" else lacking)
        assert (attempt.verdict, attempt.retryable, server.requests, rig.outcomes) == (None, True, [], [])


async def test_a_line_that_is_stopped_in_flight_is_not_billed():
    async with serving(stalled=True) as server, running(ENFORCING, llama_on(server)) as rig:
        line = rig.run_line(chat(), tenant="acme")
        await server.arrivals.acquire()
        line.cancel()
        await asyncio.wait([line])
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage) == (("rejected", 409, "batch_line_interrupted"), None)
        assert (line.cancelled(), rig.charged) == (True, {})


async def test_a_line_that_its_tenant_cancels_is_billed_for_the_time_that_it_ran():
    async with serving(stalled=True) as server, running(ENFORCING, llama_on(server)) as rig:
        line = rig.run_line(chat(max_tokens=50), tenant="acme")
        await server.arrivals.acquire()
        await rig.advance(3)
        rig.is_batch_cancelled = True
        line.cancel()
        attempt = await line
        assert (attempt.verdict, attempt.output["error"]["code"]) == ("cancelled", "batch_cancelled")
        assert (attempt.counts.input_tokens, attempt.counts.output_tokens) == (PROMPT_ESTIMATE, 50)
        assert rig.charged["tokens"] == PROMPT_ESTIMATE + 50


async def test_a_line_that_is_stopped_while_its_limits_are_checked_holds_nothing():
    async with serving() as server, running(ENFORCING, llama_on(server), shared_limits=True) as rig:
        line = rig.run_line(chat(), tenant="acme")
        await until_idle()
        line.cancel()
        await asyncio.wait([line])
        await rig.answer_claims()
        assert (rig.only_outcome().result, rig.charged, server.requests) == ("rejected", {}, [])


async def test_a_line_holds_nothing_and_is_not_timed_while_it_waits_for_room():
    async with serving(stalled=True) as server, running(ENFORCING | ONE_LINE, llama_on(server)) as rig:
        first = rig.run_line(chat(), tenant="acme")
        await server.arrivals.acquire()
        held_by_first = rig.held
        second = rig.run_line(chat(), tenant="acme")
        await rig.advance(1)
        assert rig.held == held_by_first
        server.may_answer.set()
        assert [attempt.verdict for attempt in await asyncio.gather(first, second)] == ["completed"] * 2
        assert [outcome.duration for outcome in rig.outcomes] == pytest.approx([1, 0])


async def test_a_line_gives_way_to_a_live_request_and_loses_no_try():
    async with serving(stalled=True) as server, running(ONE_AT_A_TIME, llama_on(server)) as rig:
        line = rig.run_line(chat(), tenant="acme")
        await server.arrivals.acquire()
        live = await sent(rig)
        assert live.destination == ""
        await rig.advance(0.2)
        attempt = await line
        await live.catch_up()
        assert (attempt.verdict, attempt.retryable, live.destination) == (None, True, server.address)
        assert [(outcome.result, outcome.usage) for outcome in rig.outcomes] == [("rejected", None)]


@pytest.mark.parametrize("step", ["parse", "reserve", "pick", "rewrite", "read response"])
async def test_a_fault_of_ours_leaves_nothing_held_by_a_line(step):
    async with serving() as server, running(ENFORCING, llama_on(server)) as rig:
        with rig.fault_in(step):
            await asyncio.gather(rig.run_line(chat(), tenant="acme"), return_exceptions=True)
        assert rig.only_outcome().request.batch


async def test_an_alias_whose_target_has_the_name_of_an_alias_is_expanded_once():
    config = {"models": [alias("old", llama=1), alias("llama", qwen=1)]}
    async with (
        serving() as llama,
        serving() as qwen,
        running(config, {llama.address: ["llama"], qwen.address: ["qwen"]}) as rig,
    ):
        attempt = await rig.run_line(chat("old"))
        assert (attempt.verdict, attempt.endpoint) == ("completed", llama.address)
        assert rig.only_outcome().model == "llama"


async def test_a_line_for_a_canary_is_not_refused_while_only_one_target_has_room():
    config = {"models": [alias("llama", llama=10**6, qwen=1)], "admission": {"maxRequestsPerEndpoint": 1}}
    async with (
        serving() as llama,
        serving() as qwen,
        running(config, {llama.address: ["llama"], qwen.address: ["qwen"]}) as rig,
    ):
        live = await sent(rig)
        assert live.destination == llama.address
        line = rig.run_line(chat("llama"))
        await until_idle()
        await live.respond(events())
        await rig.advance(0.1)
        assert (await line).verdict == "completed"


@pytest.mark.parametrize("status", [429, 502, 503])
async def test_a_busy_server_costs_a_line_neither_a_try_nor_a_request_of_its_limit(status):
    async with (
        serving(status, b"{}", {"retry-after": "7"}) as server,
        running(ENFORCING, llama_on(server)) as rig,
    ):
        attempt = await rig.run_line(chat(), tenant="acme")
        assert (attempt.verdict, attempt.retryable, attempt.retry_after) == (None, True, 7)
        assert rig.charged == {}
