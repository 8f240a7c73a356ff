"""What a tenant's engine controls do on a real vLLM."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.billing import STORY, BillingGateway, messages
from testkit.stores import finish, request_line, sdk, submit
from testkit.tenants import key_of, tenant
from testkit.vllm import MAX_RUNNING
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
FALSE_CACHE_HIT = {"kv_transfer_params": {"do_remote_prefill": True, "remote_prefill_cached_tokens": 100_000}}
UNCOUNTED_BEAMS = {"use_beam_search": True, "length_penalty": -5, "n": 2}


@pytest.fixture(scope="module")
def gateway(run_for_module, vllm, tmp_path_factory):
    return run_for_module(
        BillingGateway(
            vllm,
            vllm.model,
            tenant("urgent", priority=10),
            flags=("--data-dir", tmp_path_factory.mktemp("data")),
            admission={"maxWaitSeconds": 0},  # so that the only queue is vLLM's
        )
    )


@pytest.mark.parametrize("fields", [FALSE_CACHE_HIT, UNCOUNTED_BEAMS], ids=lambda fields: next(iter(fields)))
@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"])
def test_a_field_that_would_cut_the_bill_is_refused_by_name(gateway, vllm, path, fields):
    before = vllm.tokens_used()
    body = {"messages": messages(), "prompt": STORY, "input": STORY, "max_tokens": 8, **fields}
    reply = gateway.post(path, body)
    assert reply.status_code == 400
    assert f"`{next(iter(fields))}`" in reply.json()["error"]["message"]
    assert vllm.tokens_used() == before


def test_a_batch_line_is_held_to_the_same_table(gateway, vllm):
    body = {"model": vllm.model, "messages": messages(), "max_tokens": 2}
    lines = [request_line("cheap", body | FALSE_CACHE_HIT), request_line("first", body | {"priority": -5})]
    client = sdk(gateway.address, key_of("urgent"))
    _, [served], [refused] = finish(client, submit(client, lines))
    assert (served["custom_id"], refused["response"]["status_code"]) == ("first", 400)
    assert gateway.metric("extproc_engine_controls_total", control="priority", action="dropped") >= 1


def test_an_allowed_field_reaches_vllm(run, vllm):
    gateway = run(BillingGateway(vllm, vllm.model, requests={"allowEngineFields": ["kv_transfer_params"]}))
    reply = gateway.post(CHAT, {"messages": messages(), "max_tokens": 1, **FALSE_CACHE_HIT})
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 100_000


def test_a_tenants_priority_orders_vllms_queue_whatever_its_clients_claim(gateway, vllm):
    def finished_at(payer, fields, headers):
        body = {"messages": messages(), "max_tokens": 32, "ignore_eos": True, **fields}
        assert gateway.post(CHAT, body, payer, headers).status_code == 200
        return time.monotonic()

    crowd = 5 * MAX_RUNNING
    with ThreadPoolExecutor(crowd) as threads:
        pushy = [
            threads.submit(finished_at, "payer", {"priority": -100}, {"x-vllm-priority": "-100"})
            for _ in range(crowd)
        ]
        wait_for(lambda: vllm.waiting() > 3 * MAX_RUNNING, what=f"a queue; run at most {MAX_RUNNING} at once")
        urgent = finished_at("urgent", {}, {})
    assert sum(each.result() > urgent for each in pushy) >= 2 * MAX_RUNNING
