"""Browsers, proxies and the official SDKs, through a real Envoy. The model servers are simulated."""

import json
import socket
import time

import anthropic
import pytest

from extproc.domain.address import split_address
from testkit.audio import wav
from testkit.browser import chromium
from testkit.pods import Pod, Script, json_reply
from testkit.product import Up, chat, pool
from testkit.stores import command, finish, jsonl, request_line, sdk, submit, usage_of
from testkit.tenants import key_of, signed, tenant
from testkit.waiting import wait_for

FETCH = """async ([url, options]) => {
    try {
        const reply = await fetch(url, options);
        return {status: reply.status, headers: Object.fromEntries(reply.headers), text: await reply.text()};
    } catch (error) {
        return {blocked: error.name};
    }
}"""


def answer(received):
    if received.path == "/v1/audio/transcriptions":
        return json_reply({"text": "Hello.", "usage": {"type": "duration", "seconds": 3}})
    return json_reply({"model": "second", "data": [], "usage": {"prompt_tokens": 9, "total_tokens": 9}})


@pytest.fixture(scope="module")
def first(run_for_module):
    return run_for_module(Pod())


@pytest.fixture(scope="module")
def second(run_for_module):
    pod = run_for_module(Pod(models=["second", "by-token"]))
    pod.script = answer
    return pod


@pytest.fixture(scope="module")
def site(run_for_module):
    """Serves an empty page, as 127.0.0.1 and as localhost. Gives its port."""
    server = run_for_module(Pod())
    server.script = Script([b"<!doctype html>"], headers={"content-type": "text/html"})
    return split_address(server.address)[1]


@pytest.fixture(scope="module")
def gateway(run_for_module, first, second, site):
    config = {
        "pools": [pool(first), pool(second, name="other")],
        "models": [{"name": "alias", "targets": [{"model": "second"}]}],
        "tenants": [tenant("acme"), tenant("spent", {"requests": 0, "per": "day"})],
        "prices": [{"model": "second", "audioSecond": 0.001}, {"model": "*", "input": 1}],
        "cors": {"origins": [f"http://127.0.0.1:{site}", "https://*.example.com"]},
        "requests": {"maxBodyBytes": 200_000},
    }
    return run_for_module(Up(config))


def raw_reply(gateway, head, body=b""):
    """All that the gateway sends before it closes the connection."""
    with socket.create_connection(split_address(gateway.address), timeout=30) as connection:
        connection.sendall("\r\n".join([*head, "", ""]).encode() + body)
        return connection.makefile("rb").read()


def test_a_page_reads_replies_and_refusals_only_if_its_origin_is_listed(gateway, first, site):
    def fetch(path, caller, body=None):
        headers = signed(caller) | {"content-type": "application/json", "x-stainless-lang": "js"}
        options = {"method": "POST", "body": json.dumps(body)} if body else {}
        return page.evaluate(FETCH, [gateway.url + path, {"headers": headers, **options}])

    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{site}/")
        reply = fetch("/v1/chat/completions", "acme", chat(stream=True, max_tokens=2))
        assert reply["text"].endswith("data: [DONE]\n\n") and reply["headers"]["x-extproc-model"] == "m"
        assert [fetch(path, "acme")["status"] for path in ("/v1/models", "/v1/files", "/v1/me")] == [200] * 3
        for caller, body, status in (
            ("nobody", chat(), 401),
            ("acme", chat(model="none"), 404),
            ("acme", chat("x" * 200_000), 413),
            ("spent", chat(), 429),
        ):
            reply = fetch("/v1/chat/completions", caller, body)
            assert reply["status"] == status and json.loads(reply["text"])["error"]["code"]

        page.goto(f"http://localhost:{site}/")
        before = len(first.received)
        assert fetch("/v1/chat/completions", "acme", chat()) == {"blocked": "TypeError"}
        assert len(first.received) == before


@pytest.mark.parametrize(
    ("origin", "is_allowed"),
    [("https://a.example.com", True), ("https://a.example.com.test", False), ("https://aexample.com", False)],
)
def test_a_wildcard_origin_covers_only_subdomains(gateway, origin, is_allowed):
    headers = {"origin": origin, "access-control-request-method": "POST"}
    reply = gateway.http.options("/v1/chat/completions", headers=headers)
    assert ("access-control-allow-origin" in reply.headers) == is_allowed


def test_health_needs_no_key(gateway):
    assert gateway.http.get("/health").json() == {"status": "ok"}
    assert gateway.http.head("/health").status_code == 200


def test_http_1_0_is_served(gateway):
    body = json.dumps(chat(stream=True, max_tokens=2)).encode()
    head = [
        "POST /v1/chat/completions HTTP/1.0",
        f"x-api-key: {key_of('acme')}",
        f"content-length: {len(body)}",
    ]
    reply = raw_reply(gateway, head, body)
    assert reply.startswith(b"HTTP/1.0 200") and reply.endswith(b"data: [DONE]\n\n")


def test_a_websocket_for_responses_is_told_to_use_http(gateway):
    upgrade = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    reply = gateway.http.get("/v1/responses", headers=upgrade | signed("acme"))
    assert (reply.status_code, reply.json()["error"]["code"]) == (426, "websocket_not_supported")


@pytest.mark.parametrize("header", ["x-request-id", "x-client-request-id"])
def test_a_clients_own_id_finds_its_request_and_never_names_it_on_the_pod(gateway, first, header):
    own = f"my-{header}"
    reply = gateway.http.post("/v1/chat/completions", json=chat(), headers=signed("acme") | {header: own})
    assert gateway.settled(reply)["client_request_id"] == own
    (found,) = gateway.admin.get("/requests", params={"id": own}).json()["records"]
    assert found["id"] == reply.headers["x-request-id"]
    assert first.received[-1].headers["x-request-id"] != own


def test_a_path_without_v1_reaches_its_pool_with_it(gateway, second):
    reply = gateway.http.post("/embeddings?a=%2F", json={"model": "alias"}, headers=signed("acme"))
    assert (reply.json()["model"], second.received[-1].path) == ("alias", "/v1/embeddings?a=%2F")


def test_anthropics_sdk_reads_models_and_request_ids(gateway):
    client = anthropic.Anthropic(base_url=gateway.url, api_key=key_of("acme"), max_retries=0)
    cards = {
        card.id: (card.type, card.display_name, card.created_at.year >= 1970) for card in client.models.list()
    }
    assert cards["alias"] == ("model", "alias", True)
    with pytest.raises(anthropic.NotFoundError) as refusal:
        client.messages.create(**chat(model="none", max_tokens=1))
    assert refusal.value.request_id.startswith("req_")


def test_seconds_of_audio_reach_the_log_the_metrics_and_the_ledger(gateway, second):
    recording = wav(3)
    transcriptions = sdk(gateway.address, key_of("acme")).audio.transcriptions
    reply = transcriptions.with_raw_response.create(model="alias", file=("a.wav", recording))
    assert reply.parse().text == "Hello."
    assert recording in second.received[-1].body and b"\r\n\r\nsecond\r\n" in second.received[-1].body
    line = gateway.settled(reply)
    assert (line["usage"]["audio_seconds"], line["cost_nanos"]) == (3, 3_000_000)
    assert gateway.metric("extproc_audio_seconds_total", model="second", tenant="acme") == 3
    row = wait_for(lambda: usage_of(gateway, operation="transcription", model="second"))
    assert (row["audio_seconds"], row["cost"]) == (3, "0.003")
    usage = sdk(gateway.admin_address).admin.organization.usage
    page = usage.audio_transcriptions(start_time=int(time.time()) - 600, models=["second"])
    assert sum(result.seconds for bucket in page.data for result in bucket.results) == 3

    assert not gateway.samples("extproc_billing_gaps", kind="audio_without_price")
    gateway.settled(transcriptions.with_raw_response.create(model="by-token", file=("a.wav", recording)))
    assert gateway.metric("extproc_billing_gaps", kind="audio_without_price", subject="by-token") == 1


def test_a_rerank_file_runs_as_a_batch_which_names_its_model(gateway, second, tmp_path):
    lines = [request_line("a", {"model": "alias", "query": "q", "documents": ["d"]}, "/v2/rerank")]
    file = tmp_path / "rerank.jsonl"
    file.write_bytes(jsonl(lines))
    assert command("batch", "run", file, "--url", gateway.url, "--api-key", key_of("acme")).returncode == 0
    (batch,) = sdk(gateway.address, key_of("acme")).batches.list()
    assert (batch.endpoint, batch.model, batch.usage.input_tokens) == ("/v1/rerank", "alias", 9)
    assert second.received[-1].path == "/v1/rerank"


def test_a_score_batch_of_several_models_names_none(gateway):
    client = sdk(gateway.address, key_of("acme"))
    lines = [request_line(name, {"model": name, "text_1": "a"}, "/score") for name in ("alias", "second")]
    batch, output, errors = finish(client, submit(client, [*lines, request_line("c", url="/x")], "/v1/score"))
    assert (batch.model, len(output), batch.usage.input_tokens) == (None, 2, 18)
    assert "one that batches take" in errors[0]["error"]["message"]


def test_a_file_may_be_for_evals(gateway):
    files = sdk(gateway.address, key_of("acme")).files
    assert files.with_raw_response.create(file=("a.jsonl", b"{}\n"), purpose="evals").status_code == 200
