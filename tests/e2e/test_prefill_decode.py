"""Split requests that a real Envoy retries. The pods are simulated."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.pods import Pod, json_reply
from testkit.prefiller import HANDLE, PREFILLED
from testkit.product import Up
from testkit.waiting import wait_for


@pytest.mark.parametrize(
    ("first_decoder", "retry_on", "is_resent", "status", "error_code"),
    [
        ("dies", None, True, 200, ""),
        ("turns it away", None, False, 503, "503"),
        ("turns it away", [503], True, 503, "prefill_expired"),
    ],
)
def test_a_spent_handle_is_resent_only_by_choice_and_never_answered_from(
    run, first_decoder, retry_on, is_resent, status, error_code
):
    prefiller, *decoders = (run(Pod()) for _ in range(3))
    prefill = {"endpoints": [prefiller.address], "when": "always"}
    pool = {"name": "pool", "endpoints": [each.address for each in decoders], "prefill": prefill}
    gateway = run(Up({"pools": [pool], "routing": {"retryOn": retry_on}}))
    wait_for(lambda: gateway.metric("extproc_endpoint_load_known") == 3)

    def send():
        return gateway.http.post("/v1/completions", json={"model": "m", "prompt": "word " * 4000})

    prefiller.script = json_reply(PREFILLED)
    assert send().status_code == 200
    other, warm = sorted(decoders, key=lambda pod: len(pod.received))
    may_answer = threading.Event()
    prefiller.script.chunks.insert(0, may_answer)
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send)
        wait_for(lambda: len(prefiller.received) == 2)
        if first_decoder == "dies":
            warm.close()
        else:
            warm.script = json_reply({"error": {"message": "The queue is full."}}, 503)
        may_answer.set()
        reply = sending.result()

    assert [each.json["kv_transfer_params"] for each in other.received] == [HANDLE] * is_resent
    assert reply.status_code == status
    assert gateway.settled(reply)["error_code"] == error_code
