"""How many lines run, alone and beside live traffic; and batches on a real llama.cpp."""

import threading
from concurrent.futures import ThreadPoolExecutor

from openai.types.chat import ChatCompletion

from testkit.llama import MODEL, LlamaServer
from testkit.pods import Pod, Script
from testkit.product import Up, chat
from testkit.simulation.pods import modelled_pods
from testkit.stores import finish, request_line, sdk, submit, usage_of
from testkit.waiting import wait_for


def gateway_for(run, address):
    return run(Up({"dataDir": "data"}, "--endpoint", address))


def test_batch_fills_an_idle_engine_and_gives_way_to_a_live_request(run):
    with modelled_pods(1, max_running=40) as [address]:
        gateway = gateway_for(run, address)
        client = sdk(gateway.address)
        # No line would end by itself in the time that the test may take.
        batch = submit(client, [request_line(str(n), chat(str(n), max_tokens=20_000)) for n in range(500)])
        wait_for(lambda: gateway.metric("extproc_batch_lines_inflight") > 40)
        reply = gateway.http.post("/v1/chat/completions", json=chat(max_tokens=2))
        assert reply.status_code == 200
        assert 0 < gateway.metric("extproc_batch_lines_inflight") < 40
        client.batches.cancel(batch.id)
        assert finish(client, batch)[0].request_counts.cancelled == 500
        assert gateway.metric("extproc_tokens_total", type="output", source="reported") == 2
        # The lines that the cancel stopped pay for their time. Those that gave way, or never ran, do not.
        assert 0 < usage_of(gateway, batch="true")["requests"] <= 41


def test_only_a_few_lines_run_beside_live_traffic(run):
    pod, release, most = run(Pod(first_token_seconds=0.2)), threading.Event(), [0]

    def script(received):
        most[0] = max(most[0], pod.running + 1)
        return Script([release, b"data: [DONE]\n\n"]) if received.json.get("stream") else None

    pod.script = script
    gateway = gateway_for(run, pod.address)
    client = sdk(gateway.address)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(gateway.http.post, "/v1/chat/completions", json=chat(stream=True))
        wait_for(lambda: pod.received)
        try:
            _, output, _ = finish(client, submit(client, [request_line(str(n)) for n in range(60)]))
        finally:
            release.set()
    assert len(output) == 60 and 1 < most[0] <= 8


def test_batch_on_llama_cpp_is_billed_as_the_server_counted(run):
    llama = run(LlamaServer())
    gateway = gateway_for(run, llama.address)
    client = sdk(gateway.address)
    lines = [
        request_line(f"q{n}", chat(f"Count to {n}.", MODEL, max_tokens=4, stream=True)) for n in range(4)
    ]
    lines.append(request_line("too long", chat("word " * 3000, MODEL)))
    batch, output, [error] = finish(client, submit(client, lines), timeout=240)
    replies = [ChatCompletion.model_validate(line["response"]["body"]) for line in output]
    assert (len(replies), error["custom_id"], error["response"]["status_code"]) == (4, "too long", 400)
    assert batch.usage.input_tokens == sum(reply.usage.prompt_tokens for reply in replies)
    assert batch.usage.output_tokens == usage_of(gateway)["output_tokens"] == llama.tokens_predicted()
