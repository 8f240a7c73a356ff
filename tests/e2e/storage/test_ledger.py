"""The ledger, its API and its command, through a real Envoy, on both databases."""

import csv
import io
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from typer.testing import CliRunner

from extproc.cli import app
from testkit.pods import Pod, json_reply
from testkit.product import Sidecar, Up, chat, client_for, pool
from testkit.stores import command, sdk, usage_of
from testkit.tenants import key_of, tenant
from testkit.waiting import wait_for

FORMULA = "=cmd|[red]x"
TENANTS = ("mixed", "sdk", "names", "absurd", FORMULA)
DAY = 86400
PAST = (int(time.time()) // DAY - 20) * DAY


@pytest.fixture(scope="module")
def shared(run_for_module, new_store):
    pod, store = run_for_module(Pod(token_seconds=0.001)), new_store()
    lenient = run_for_module(Pod(models=()))  # lists no models, and serves any name
    config = {
        "pools": [pool(pod, models=["m"]), pool(lenient, name="lenient")],
        "models": [{"name": "alias", "targets": [{"model": "m"}]}],
        "tenants": [tenant(name) for name in TENANTS],
        "prices": [{"model": "m", "input": "1", "output": "2", "cachedInput": "0.1"}],
        "metrics": {"maxLabelValues": 5},
        "requests": {"continuousUsage": False},  # so that a hang-up is estimated
    }
    return run_for_module(Up(config, *store.flags)), pod, store


def post(gateway, key, body, path="/v1/chat/completions"):
    return gateway.http.post(path, json=body, headers={"x-api-key": key_of(key)})


def stored(gateway, requests, **query):
    wait_for(lambda: usage_of(gateway, **query).get("requests", 0) >= requests)
    row = usage_of(gateway, **query)
    assert row["requests"] == requests
    return row


def test_ledger_metrics_and_server_agree_after_mixed_traffic_with_aborts(shared):
    gateway, pod, _ = shared
    before = pod.totals.copy()
    finished = [
        ("/v1/chat/completions", chat("long " * 100, stream=True)),
        ("/v1/chat/completions", chat(model="alias", max_tokens=7)),
        ("/v1/completions", {"model": "m", "prompt": "Hi", "stream": True}),
        ("/v1/responses", {"model": "m", "input": "Hi", "stream": True}),
        ("/v1/messages", chat(max_tokens=9, stream=True)),
        ("/v1/embeddings", {"model": "m", "input": "Hi"}),
    ] * 10

    def send(work):
        if work:
            assert post(gateway, "mixed", work[1], work[0]).status_code == 200
            return
        endless, key = chat(stream=True, max_tokens=10**6), {"x-api-key": key_of("mixed")}
        with gateway.http.stream("POST", "/v1/chat/completions", json=endless, headers=key) as reply:
            next(reply.iter_bytes())

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(send, random.Random(1).sample(finished + [None] * 15, 75)))
    assert post(gateway, "wrong key", chat()).status_code == 401
    assert gateway.http.get("/v1/models", headers={"x-api-key": key_of("mixed")}).status_code == 200

    whole = stored(gateway, 75, tenant="mixed")
    served, reported = pod.totals - before, usage_of(gateway, tenant="mixed", source="reported")
    assert (reported["requests"], reported["input_tokens"], reported["output_tokens"]) == (
        served["requests"],
        served["input"],
        served["output"],
    )
    for source in ("reported", "estimated"):
        row = usage_of(gateway, tenant="mixed", source=source)
        for kind in ("input", "cached_input", "output"):
            counted = gateway.metric("extproc_tokens_total", tenant="mixed", type=kind, source=source)
            assert row[f"{kind}_tokens"] == counted
    assert reported["cached_input_tokens"] > 0
    assert float(whole["cost"]) == pytest.approx(gateway.metric("extproc_cost_total", tenant="mixed"))
    assert reported["first_tokens"] == 40 and reported["first_token_seconds"] > 0
    assert usage_of(gateway, tenant="mixed", requested_model="alias", model="m")["requests"] == 10
    assert usage_of(gateway, tenant="unknown") == {}


def test_official_sdk_reads_usage_and_costs(shared):
    gateway, _, _ = shared
    start = int(time.time())
    used = post(gateway, "sdk", chat(max_tokens=10)).json()["usage"]["prompt_tokens"]
    embedded = post(gateway, "sdk", {"model": "m", "input": "Hi"}, "/v1/embeddings").json()["usage"]
    stored(gateway, 2, tenant="sdk")
    api = sdk(gateway.admin_address).admin.organization.usage

    def results(read, **query):
        page = read(start_time=start, project_ids=["sdk"], **query)
        return [result for bucket in page.data for result in bucket.results]

    [text] = results(api.completions, group_by=["project_id", "api_key_id", "model", "batch", "user_id"])
    assert (text.project_id, text.api_key_id, text.model, text.batch) == ("sdk", "sdk-key", "m", False)
    assert (text.num_model_requests, text.input_tokens, text.output_tokens) == (1, used, 10)
    [vectors] = results(api.embeddings, bucket_width="1m")
    assert (vectors.input_tokens, vectors.model) == (embedded["prompt_tokens"], None)
    [cost] = results(api.costs, group_by=["line_item"])
    assert (cost.line_item, cost.amount.currency) == ("m", "usd")
    assert cost.amount.value == pytest.approx((used + embedded["prompt_tokens"] + 20) / 1e6)
    for nothing in ({"batch": True}, {"models": ["other"]}, {"user_ids": ["x"]}, {"api_key_ids": ["\0"]}):
        assert results(api.completions, **nothing) == []


def add_row(store, minute, tenant, requests):
    names = f"'{tenant}', '', 'chat', 'm', 'm', 'reported', false"
    store.sql(f"INSERT INTO usage VALUES ({minute}, {names}, {requests}, 0, 5, 0, 5, 0, 1, 0, 0, 0)")


def test_pages_cover_each_bucket_once_and_the_end_is_left_out(shared):
    gateway, _, store = shared
    for minute, requests in ((0, 1), (DAY - 60, 2), (DAY, 4), (4 * DAY, 8), (5 * DAY, 16)):
        add_row(store, PAST + minute, "past", requests)
    read, cursor, seen = sdk(gateway.admin_address).admin.organization.usage.completions, {}, []
    while True:
        page = read(start_time=PAST, end_time=PAST + 5 * DAY, limit=2, **cursor)
        seen += [(day.start_time, sum(r.num_model_requests for r in day.results)) for day in page.data]
        if not page.has_more:
            break
        cursor = {"page": page.next_page}
    assert seen == [(PAST + day * DAY, requests) for day, requests in enumerate((3, 4, 0, 0, 8))]


@pytest.mark.parametrize(
    "query, named",
    [
        ("", "start_time"),
        ("start_time=soon", "start_time"),
        ("start_time=9&end_time=9", "end_time"),
        ("start_time=1&limit=32", "limit"),
        ("start_time=1&bucket_width=1w", "bucket_width"),
        ("start_time=1&group_by[]=colour", "group_by"),
    ],
)
def test_bad_query_names_its_parameter(shared, query, named):
    reply = shared[0].admin.get(f"/v1/organization/usage/completions?{query}")
    assert reply.status_code == 400 and f"`{named}`" in reply.json()["error"]["message"]


def test_invented_names_make_few_rows_and_a_nul_poisons_nothing(shared):
    gateway, _, _ = shared
    wide = "".join(map(chr, random.Random(1).sample(range(0x10000, 0x20000), 250)))
    for name in ("nul\0name", wide, *(f"made-up-{number}" for number in range(30))):
        assert post(gateway, "names", chat(model=name)).status_code == 200
    stored(gateway, 32, tenant="names")
    rows = gateway.admin.get("/usage?tenant=names&group_by=model&group_by=requested_model").json()["data"]
    assert len(rows) <= 5 + 1
    assert {"nul\ufffdname", "other"} < {row["model"] for row in rows}


def test_absurd_count_from_a_server_blocks_no_later_write(shared):
    gateway, pod, _ = shared
    pod.script = json_reply(
        {"choices": [], "usage": {"prompt_tokens": 2**63 - 1, "completion_tokens": 2**70}}
    )
    post(gateway, "absurd", chat())
    post(gateway, "absurd", chat())
    pod.script = json_reply({"error": {"message": "no"}}, 400)
    post(gateway, "absurd", chat())
    pod.script = None
    assert stored(gateway, 3, tenant="absurd")["errors"] == 1


def test_command_prints_a_table_json_and_csv_in_which_names_stay_text(shared):
    gateway, _, store = shared
    post(gateway, FORMULA, chat(max_tokens=1234))
    row = stored(gateway, 1, tenant=FORMULA)

    def usage(*flags):
        result = CliRunner().invoke(app, ["usage", "--admin-url", gateway.admin_address, *flags])
        return result.output

    table = usage("--tenant", FORMULA)
    assert FORMULA in table and "1,234" in table
    [line] = csv.DictReader(io.StringIO(usage("--tenant", FORMULA, "--format", "csv", "--bucket", "day")))
    assert (line["tenant"], line["output_tokens"]) == (f"'{FORMULA}", "1234")
    assert Decimal(line["cost"]) == Decimal(row["input_tokens"] + 2 * 1234) / 10**6
    [direct] = json.loads(command("usage", *store.flags, "--tenant", FORMULA, "--format", "json").stdout)
    assert (direct["tenant"], direct["cost"]) == (FORMULA, row["cost"])
    assert "No usage" in usage("--since", "2001-01-01", "--until", "2001-02-01")
    assert "cannot read `last week`" in usage("--since", "last week")
    assert "--by takes" in usage("--by", "colour")


def test_stop_loses_nothing_a_kill_keeps_what_is_older_than_a_second_and_old_rows_go(run, new_store):
    pod, store = run(Pod()), new_store()
    limited = tenant("t", limits=[{"requests": 6, "per": "month"}])
    config = {"pools": [pool(pod)], "tenants": [limited], "ledger": {"retentionDays": 40}}
    for how, pause in ((signal.SIGTERM, 0), (signal.SIGKILL, 1)):
        gateway = run(Up(config, *store.flags))
        assert [post(gateway, "t", chat()).status_code for _ in range(3)] == [200] * 3
        time.sleep(pause)
        gateway.stop(how)
    add_row(store, PAST - 21 * DAY, "expired", 1)
    add_row(store, PAST - 300 * DAY, "expired", 1)
    add_row(store, PAST - 19 * DAY, "kept", 1)

    gateway = run(Up(config, *store.flags))
    assert usage_of(gateway, tenant="t")["requests"] == 6
    assert post(gateway, "t", chat()).status_code == 429
    wait_for(lambda: not usage_of(gateway, tenant="expired"))
    assert usage_of(gateway, tenant="kept")["requests"] == 1


@pytest.mark.parametrize(
    "config, reason",
    [
        ({}, "--data-dir"),
        (
            {"dataDir": "data", "ledger": {"enabled": False}, "batches": {"enabled": False}},
            ".enabled` is false",
        ),
    ],
)
def test_without_a_store_the_log_and_the_routes_say_why(run, config, reason):
    sidecar = run(Sidecar(config))
    assert reason in sidecar.logs("there is no usage ledger")[0]["reason"]
    for path in ("/usage", "/v1/organization/costs?start_time=1"):
        error = sidecar.admin.get(path).json()["error"]
        assert error["code"] == "ledger_disabled" and reason in error["message"]
    assert reason in sidecar.logs("there is no Batch API")[0]["reason"]
    with client_for(sidecar.api_address) as api:
        for reply in (api.post("/v1/files"), api.get("/batches/x"), sidecar.admin.get("/batches")):
            assert reply.json()["error"]["code"] == "batches_disabled" and reason in reply.text
    assert not (sidecar.directory / "data").exists()
