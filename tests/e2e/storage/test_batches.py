"""Files and batches with the official SDK, through a real Envoy to simulated pods, on both databases."""

import codecs
import json
import os
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
from typer.testing import CliRunner

from extproc.cli import app
from testkit.pods import Pod, Script, json_reply
from testkit.product import Up, chat, pool
from testkit.stores import batch_when, finish, jsonl, request_line, sdk, submit, usage_of
from testkit.tenants import key_of, tenant
from testkit.waiting import wait_for

QUOTA = 3_000_000
TENANTS = [
    *map(tenant, ("main", "billed", "stranger", "lister", "hoarder")),
    tenant("paused", limits=[{"concurrent": 1}]),
    tenant("confined", models=["alias"], limits=[{"concurrent": 1}, {"tokens": 5000, "per": "day"}]),
    tenant("rationed", limits=[{"requests": 2, "per": "month"}]),
]
REPLY = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}


@pytest.fixture(scope="module")
def shared(run_for_module, new_store):
    pod, store = run_for_module(Pod()), new_store()
    config = {
        "pools": [pool(pod)],
        "models": [{"name": "alias", "targets": [{"model": "m"}]}],
        "tenants": TENANTS,
        "prices": [{"model": "m", "input": "1", "output": "2"}],
        "batches": {"quotaBytes": QUOTA, "storeResponses": True},
        "upstreamApiKey": "pod-key",
    }
    return run_for_module(Up(config, *store.flags)), pod, store


@pytest.fixture
def gateway(shared):
    yield shared[0]
    shared[0].wait_until_idle()
    assert shared[0].metric("extproc_internal_faults_total") == 0, shared[0].logs("internal fault")


@pytest.fixture
def pod(shared):
    shared[1].script, shared[1].received = None, []
    return shared[1]


@pytest.fixture
def client(gateway):
    with sdk(gateway.address, key_of("main")) as client:
        yield client


def prompt(received):
    return received.json["messages"][0]["content"]


def hold_slow_lines(pod):
    release = threading.Event()
    held = Script([release, json.dumps(REPLY).encode()], headers={})
    pod.script = lambda received: held if prompt(received).startswith("slow") else None
    return release


def test_batch_runs_to_the_end_and_is_billed_once(gateway, pod):
    client, before = sdk(gateway.address, key_of("billed")), pod.totals.copy()
    lines = [request_line(f"r{n}", chat(f"q{n}", "alias", stream=True, stream_options={})) for n in range(40)]
    made = submit(
        client,
        lines,
        metadata={"job": "a\0b"},
        output_expires_after={"anchor": "created_at", "seconds": 3600},
    )
    assert (made.status, made.expires_at) == ("validating", made.created_at + 86400)

    batch, output, _ = finish(client, made)
    assert (batch.status, batch.error_file_id, batch.metadata) == ("completed", None, {"job": "a\0b"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert [line["custom_id"] for line in output] == [f"r{n}" for n in range(40)]
    for line in output:
        assert openai.types.chat.ChatCompletion.model_validate(line["response"]["body"]).model == "alias"
    sent = pod.received[0]
    assert sent.json.keys() == {"model", "messages"} and sent.json["model"] == "m"
    assert sent.headers["authorization"] == "Bearer pod-key"
    file = client.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 3600)

    served, row = pod.totals - before, usage_of(gateway, tenant="billed")
    assert row == usage_of(
        gateway, tenant="billed", batch="true", key_name="billed-key", requested_model="alias"
    )
    assert row["requests"] == served["requests"] == 40
    assert row["input_tokens"] == batch.usage.input_tokens == served["input"]
    assert row["output_tokens"] == batch.usage.output_tokens == served["output"]
    listed = gateway.admin.get("/batches?limit=1").json()["data"][0]
    assert (listed["id"], listed["tenant"], listed["request_counts"]["completed"]) == (batch.id, "billed", 40)


def test_every_endpoint_runs_and_batches_may_share_custom_ids(client, pod):
    bodies = {"/v1/responses": "input", "/v1/embeddings": "input", "/v1/completions": "prompt"}
    made = [
        submit(client, [request_line("k", {"model": "m", key: "Hi"}, url)], url)
        for url, key in bodies.items()
    ]
    objects = [finish(client, batch)[1][0]["response"]["body"]["object"] for batch in made]
    assert objects == ["response", "list", "text_completion"]
    assert {sent.path for sent in pod.received if sent.json.get("store")} == {"/v1/responses"}


def test_bad_lines_are_reported_by_number_and_the_rest_run_however_the_file_was_saved(client, pod):
    lines = [request_line("k", chat("é\u2028😀")), "", "7", request_line("k"), request_line("last\0")]
    text = "\r\n".join(lines)
    for saved in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
        _, output, errors = finish(client, submit(client, saved))
        assert [line["custom_id"] for line in output] == ["k", "last\0"]
        causes = [(line["line"], line["custom_id"], line["error"]["code"]) for line in errors]
        assert causes == [(3, None, "invalid_json"), (4, "k", "duplicate_custom_id")]
    assert Counter(map(prompt, pod.received)) == {"é\u2028😀": 2, "last\0": 2}


@pytest.mark.parametrize(
    "content, codes",
    [
        (b"", ["empty_file"]),
        (b"\x1f\x8b\x08", ["unreadable_file"]),
        (b"[]", ["no_valid_lines", "invalid_json"]),
    ],
)
def test_unusable_file_fails_the_batch_and_says_why(client, content, codes):
    batch, _, _ = finish(client, submit(client, content))
    assert (batch.status, [error.code for error in batch.errors.data]) == ("failed", codes)
    assert batch.failed_at and not batch.in_progress_at


def test_bad_order_is_refused_at_create(client):
    good, other = (client.files.create(file=("f", b"{}"), purpose=p) for p in ("batch", "user_data"))
    order = {"input_file_id": good.id, "endpoint": "/v1/embeddings", "completion_window": "24h"}
    for change, status, named in (
        ({"input_file_id": other.id}, 400, "purpose"),
        ({"input_file_id": "file-\0"}, 404, "does not exist"),
        ({"endpoint": "/v1/moderations"}, 400, "endpoint"),
        ({"completion_window": "1h"}, 400, "completion_window"),
        ({"metadata": {"k": "v" * 513}}, 400, "metadata"),
    ):
        with pytest.raises(openai.APIStatusError, match=named) as refused:
            client.batches.create(**order | change)
        assert refused.value.status_code == status


def test_order_that_is_not_encoded_as_it_says_is_a_400(gateway, client):
    headers = {"authorization": f"Bearer {client.api_key}", "content-encoding": "gzip"}
    reply = gateway.http.post("/v1/batches", content=b"{}", headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_body")


def test_server_errors_keep_their_status_and_body_and_passing_faults_are_retried(client, pod):
    faults = {
        "refused": [json_reply(b'{\n "error": {"message": "no\xe2\x80\xa8"}\n}', 400)],
        "page": [Script([b"<h1>\xff Gone</h1>"], 410, {"content-type": "text/html"})],
        "busy": [json_reply({}, 429), json_reply({}, 503), None],
        "cut": [Script([b'{"choices":'], headers={}, reset=True), None],
    }
    pod.script = lambda received: faults[prompt(received)].pop(0)
    batch, output, errors = finish(client, submit(client, map(request_line, faults)))
    assert [line["custom_id"] for line in output] == ["busy", "cut"]
    assert [(line["response"]["status_code"], line["response"]["body"]) for line in errors] == [
        (400, {"error": {"message": "no\u2028"}}),
        (410, "<h1>\ufffd Gone</h1>"),
    ]
    assert batch.usage.output_tokens == 2 * 24

    pod.script = json_reply({}, 400)
    batch, _, _ = finish(client, submit(client, [request_line("a")]))
    assert (batch.status, batch.output_file_id, batch.request_counts.failed) == ("completed", None, 1)


def test_cancel_is_repeatable_and_keeps_finished_results(client, pod):
    hold_slow_lines(pod)
    batch = submit(client, map(request_line, ["a", "b", "slow1", "slow2", "slow3", "slow4"]))
    batch_when(client, batch, lambda now: now.request_counts.completed == 2)
    first = client.batches.cancel(batch.id)
    assert first.status == "cancelling"
    assert client.batches.cancel(batch.id).cancelling_at == first.cancelling_at
    batch, output, errors = finish(client, batch)
    assert (batch.status, len(output), batch.request_counts.cancelled) == ("cancelled", 2, 4)
    assert {line["error"]["code"] for line in errors} == {"batch_cancelled"}
    assert batch.in_progress_at <= batch.cancelling_at <= batch.cancelled_at
    assert client.batches.cancel(batch.id) == batch


def test_cancel_that_races_the_last_line_never_sticks(client, pod):
    def race(delay):
        batch = submit(client, map(request_line, "abc"))
        time.sleep(delay)
        answer = client.batches.cancel(batch.id).status
        ended, _, _ = finish(client, batch)
        assert ended.status == ("cancelled" if answer == "cancelling" else "completed")
        assert ended.request_counts.total == 3

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(race, [step * 0.025 for step in range(12)]))


def test_expiry_keeps_finished_lines_and_marks_the_rest(shared, client, pod):
    hold_slow_lines(pod)
    batch = submit(client, map(request_line, ["a", "slow"]))
    started = batch_when(client, batch, lambda now: now.request_counts.completed == 1)
    shared[2].sql(f"UPDATE batches SET expires_at = expires_at - 86400 WHERE id = '{batch.id}'")
    batch, _, [error] = finish(client, batch)
    assert (batch.status, error["custom_id"], error["error"]["code"]) == ("expired", "slow", "batch_expired")
    assert batch.expired_at and not batch.completed_at and batch.in_progress_at == started.in_progress_at


def test_deferred_batch_waits_for_start_and_outlives_its_input_file(client, pod):
    deferred = submit(client, [request_line("later")], extra_body={"defer": True})
    client.files.delete(deferred.input_file_id)
    finish(client, submit(client, [request_line("now")]))
    assert list(map(prompt, pod.received)) == ["now"] and client.batches.retrieve(deferred.id) == deferred
    start = partial(client.post, f"/batches/{deferred.id}/start", cast_to=openai.types.Batch)
    assert start().expires_at == start().expires_at > time.time()
    assert finish(client, deferred)[0].request_counts.completed == 1


def test_lines_keep_to_the_tenants_models_and_limits(gateway, pod):
    client = sdk(gateway.address, key_of("confined"))
    lines = [request_line(f"ok{n}", chat(model="alias", max_tokens=5)) for n in range(4)]
    lines += [request_line("model"), request_line("size", chat(model="alias", max_tokens=9000))]
    _, output, errors = finish(client, submit(client, lines))
    assert len(output) == len(pod.received) == 4
    assert [line["response"]["body"]["error"]["code"] for line in errors] == [
        "model_not_found",
        "request_exceeds_limit",
    ]

    client = sdk(gateway.address, key_of("rationed"))
    batch = submit(client, map(request_line, "abc"))
    wait_for(lambda: gateway.metric("extproc_requests_total", tenant="rationed", outcome="rejected"))
    batch = batch_when(client, batch, lambda now: now.request_counts.completed == 2)
    assert (batch.status, batch.request_counts.failed) == ("in_progress", 0)
    client.batches.cancel(batch.id)
    assert finish(client, batch)[0].request_counts.cancelled == 1


def test_tenant_sees_only_its_own_and_nothing_without_a_key(gateway, client, pod):
    batch, _, _ = finish(client, submit(client, [request_line("a")]))
    routes = [
        *(("GET", f"/files/{batch.output_file_id}{rest}") for rest in ("", "/content")),
        ("DELETE", f"/files/{batch.input_file_id}"),
        ("GET", f"/v1/batches/{batch.id}"),
        *(("POST", f"/v1/batches/{batch.id}/{verb}") for verb in ("cancel", "start")),
    ]
    for method, path in routes:
        assert (
            gateway.http.request(method, path, headers={"x-api-key": key_of("stranger")}).status_code == 404
        )
    for method, path in routes + [(m, p) for m in ("GET", "POST") for p in ("/v1/files", "/batches")]:
        assert gateway.http.request(method, path).status_code == 401
    stranger = sdk(gateway.address, key_of("stranger"))
    assert list(stranger.files.list()) == list(stranger.batches.list()) == []
    with pytest.raises(openai.NotFoundError):
        stranger.batches.create(
            input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
        )


def test_suspension_closes_the_api_and_pauses_the_batch(gateway, client, pod):
    paused, config = sdk(gateway.address, key_of("paused")), gateway.config
    release = hold_slow_lines(pod)
    batch = submit(paused, [request_line(f"slow{n}") for n in range(3)])
    wait_for(lambda: pod.received)
    gateway.reload(config | {"tenants": [each | {"suspended": each["name"] == "paused"} for each in TENANTS]})
    with pytest.raises(openai.PermissionDeniedError):
        paused.batches.list()
    release.set()
    finish(client, submit(client, [request_line("other")]))
    assert len(pod.received) == 2
    gateway.reload(config)
    assert finish(paused, batch)[0].request_counts.completed == 3


def test_listing_is_stable_filters_first_and_survives_deleting_its_cursor(gateway):
    client = sdk(gateway.address, key_of("lister"))
    made = [client.files.create(file=("f", b"x"), purpose=p).id for p in ("batch", "user_data") * 5]
    assert [file.id for file in client.files.list(limit=2, order="asc")] == made
    order = {"endpoint": "/v1/embeddings", "completion_window": "24h", "extra_body": {"defer": True}}
    batches = [client.batches.create(input_file_id=made[0], **order).id for _ in range(5)]
    assert [batch.id for batch in client.batches.list(limit=2)] == batches[::-1]
    deleted = [client.files.delete(file.id).id for file in client.files.list(limit=2, purpose="user_data")]
    assert deleted == made[::-2]
    assert not client.files.list(limit=5).has_more


def test_files_come_back_unchanged_expire_and_keep_to_the_quota(shared, gateway):
    client, content = sdk(gateway.address, key_of("hoarder")), os.urandom(QUOTA * 2 // 3)
    upload = partial(client.files.create, file=("é <b>.bin", content), purpose="user_data")
    file = upload(expires_after={"anchor": "created_at", "seconds": 3600})
    assert (file.filename, file.bytes, file.expires_at) == ("é <b>.bin", len(content), file.created_at + 3600)
    assert client.files.content(file.id).content == content
    with pytest.raises(openai.APIStatusError, match="quota"):
        upload()
    assert list(client.files.list()) == [file]
    shared[2].sql(f"UPDATE files SET expires_at = created_at WHERE id = '{file.id}'")
    with pytest.raises(openai.NotFoundError):
        client.files.content(file.id)
    assert upload().expires_at is None


def test_malformed_oversize_or_abandoned_upload_leaves_no_file(shared, gateway):
    post, file = partial(gateway.http.post, "/v1/files"), {"file": ("f", b"x")}
    key = {"x-api-key": key_of("stranger")}
    form = key | {"content-type": "multipart/form-data; boundary=b"}
    part = b'--b\r\ncontent-disposition: form-data; name="file"\r\n\r\n'
    for reply in (
        post(json={}, headers=key),
        post(files=file, headers=key),
        post(files={"purpose": (None, "batch")}, headers=key),
        post(files=file, data={"purpose": "batch", "expires_after[seconds]": "-1"}, headers=key),
        post(content=b"nonsense", headers=form),
        post(content=part + b"cut short", headers=form),
    ):
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_parameter")

    def begin(length):
        host, port = gateway.address.split(":")
        line, head = socket.create_connection((host, int(port)), 30), form | {"content-length": length}
        headers = "".join(f"{name}: {value}\r\n" for name, value in head.items())
        line.sendall(f"POST /v1/files HTTP/1.1\r\nhost: test\r\n{headers}\r\n".encode() + part)
        return line

    counted = partial(shared[2].sql, "SELECT id FROM files WHERE tenant = 'stranger' AND expires_at > 0")
    with begin(2**30) as line:
        assert b" 413 " in line.recv(100)
    with begin(2**21) as line:
        line.sendall(b"x" * 2**20)
        wait_for(counted)
    wait_for(lambda: not counted())


def test_command_runs_a_file_and_saves_both_results(gateway, pod, tmp_path):
    file = tmp_path / "work.jsonl"
    good = request_line("a", {"model": "m", "input": "Hi"}, "/v1/embeddings")
    file.write_bytes(f"not json\r\n{good}".encode("utf-16"))

    def run(*flags):
        return CliRunner().invoke(app, ["batch", "run", str(file), "--url", gateway.url, *flags])

    assert "API key" in run().output
    result = run("--api-key", key_of("main"))
    assert result.exit_code == 1 and "1 of 2 lines succeeded" in result.output
    assert "line 1: The line cannot be read as a JSON object" in result.output
    assert json.loads((tmp_path / "work.output.jsonl").read_text())["custom_id"] == "a"
    assert json.loads((tmp_path / "work.errors.jsonl").read_text())["line"] == 1
    assert "work.output.jsonl exists" in run("--api-key", key_of("main")).output
    file.write_bytes(jsonl([good]))
    assert run("--api-key", key_of("main"), "--force").exit_code == 0
    assert sorted(os.listdir(tmp_path)) == ["work.jsonl", "work.output.jsonl"]
