"""A database that is down, hangs or is locked, and a sidecar that is killed. Pods are simulated."""

import signal
import time
from contextlib import closing

import pytest

from extproc.usage.limits.restorer import REREAD_SECONDS
from testkit.pods import Pod, Script
from testkit.product import EXTPROC, Sidecar, Up, chat, pool
from testkit.relay import Relay
from testkit.services import Postgres
from testkit.stores import (
    Store,
    batch_when,
    finish,
    infer,
    request_line,
    sdk,
    submit,
    usage_of,
    wait_until_written,
)
from testkit.tenants import signed, tenant
from testkit.waiting import wait_for


def test_postgres_that_is_down_at_start_hangs_or_loses_a_commit_costs_no_request_and_no_usage(run):
    server, pod = run(Postgres()), run(Pod())
    relay = run(Relay(server.new_database()))
    server.kill()
    gateway = run(Up({"pools": [pool(pod)]}, "--database", relay.url))

    def check_outage():
        infer(gateway, 5)
        for reply in (gateway.http.get("/v1/batches"), gateway.admin.get("/usage")):
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "database_unavailable")
        assert gateway.metric("extproc_database_up") == 0 < gateway.metric("extproc_ledger_unwritten_rows")
        assert gateway.admin.get("/readyz").status_code == 200

    check_outage()
    server.start()
    wait_until_written(gateway)
    assert usage_of(gateway)["requests"] == 5

    relay.hanging = True
    check_outage()
    relay.hanging = False
    wait_until_written(gateway)
    assert usage_of(gateway)["requests"] == 10

    relay.commits_to_lose = 1
    infer(gateway, 5)
    wait_until_written(gateway)
    assert relay.commits_to_lose == 0
    relay.commits_to_lose = 1
    client = sdk(gateway.address)
    _, output, _ = finish(client, submit(client, map(request_line, "abc")))
    assert (len(output), relay.commits_to_lose) == (3, 0)
    assert wait_for(lambda: usage_of(gateway))["requests"] == pod.totals["requests"] == 18


def test_locked_sqlite_stalls_no_request(run, tmp_path):
    store = Store(directory=tmp_path)
    gateway = run(Up({"pools": [pool(run(Pod()))]}, *store.flags))
    with closing(store.connect()) as other_program:
        other_program.execute("BEGIN EXCLUSIVE")
        infer(gateway, 5)
        wait_for(lambda: gateway.metric("extproc_database_up") == 0)
        infer(gateway, 5)
    wait_until_written(gateway)
    assert usage_of(gateway)["requests"] == 10


def test_a_budget_stays_closed_while_the_store_is_unreadable_at_the_start(run, tmp_path):
    store = Store(directory=tmp_path)
    tenants = [tenant("limited", {"requests": 2, "per": "month"}), tenant("free")]
    config = {"pools": [pool(run(Pod()))], "tenants": tenants}

    def ask(gateway, name):
        reply = gateway.http.post("/v1/chat/completions", json=chat(), headers=signed(name))
        return reply.json().get("error", {}).get("code")

    before = run(Up(config, *store.flags))
    assert ask(before, "limited") is None
    assert before.stop() == 0
    with closing(store.connect()) as other_program:
        other_program.execute("BEGIN EXCLUSIVE")
        gateway = run(Up(config, *store.flags))
        assert (ask(gateway, "limited"), ask(gateway, "free")) == ("limits_not_restored", None)
        assert gateway.metric("extproc_limits_restoring") == 1
    wait_for(lambda: gateway.metric("extproc_limits_restoring") == 0)
    assert [ask(gateway, "limited") for _ in range(2)] == [None, "rate_limit_exceeded"]


def test_repeated_kills_lose_and_double_nothing(run, new_store):
    pod, store = run(Pod(first_token_seconds=0.05)), new_store()
    config = {"pools": [pool(pod)], "batches": {"maxConcurrentLines": 8}}
    sidecar = run(Sidecar(config, *store.flags))
    ids = [f"line-{number}" for number in range(160)]
    batch = submit(sdk(sidecar.api_address), [request_line(name, chat(name + " " * 8000)) for name in ids])
    for progress in (0, 60):  # the first kill comes while the input is being read
        batch_when(sdk(sidecar.api_address), batch, lambda now, n=progress: now.request_counts.completed >= n)
        sidecar.stop(signal.SIGKILL)
        store.sql("UPDATE batches SET leased_until = 0")  # test_replicas.py waits one out
        sidecar = run(Sidecar(config, *store.flags))
    batch, output, _ = finish(sdk(sidecar.api_address), batch)
    assert [line["custom_id"] for line in output] == ids
    row = usage_of(sidecar)
    assert row["requests"] == len(ids) < len(pod.received)
    reported = sum(line["response"]["body"]["usage"]["prompt_tokens"] for line in output)
    assert row["input_tokens"] == batch.usage.input_tokens == reported


def test_two_sidecars_share_one_sqlite_store_and_its_limits_during_an_upgrade(run, tmp_path):
    pod, store = run(Pod(first_token_seconds=0.05)), Store(directory=tmp_path)
    config = {"pools": [pool(pod)], "batches": {"maxConcurrentLines": 2}}
    config["tenants"] = [{"name": "default", "limits": [{"requests": 1000, "per": "month"}]}]
    old, new = (run(Up(config, *store.flags, wait=False)) for _ in range(2))
    for gateway in (old, new):
        gateway.wait_until_ready()
    time.sleep(REREAD_SECONDS + 1)  # past the readings that every start makes
    for gateway in (old, new):
        infer(gateway, 3)
    wait_for(lambda: new.metric("extproc_ledger_other_writers") == 1, 20)
    wait_for(lambda: new.metric("extproc_limit_used") == 6, 20)
    batch = submit(sdk(old.address), [request_line(str(number)) for number in range(60)])
    batch_when(sdk(new.address), batch, lambda now: now.request_counts.completed)
    assert old.stop() == 0
    assert len(finish(sdk(new.address), batch)[1]) == 60
    wait_until_written(new)
    assert usage_of(new)["requests"] == 66


@pytest.fixture
def impatient():
    """The command, with a backoff short enough to run out in a test."""
    return (
        *EXTPROC[:1],
        "-c",
        "import extproc.batch.job as j, extproc.cli as c; j.FIRST_BACKOFF_SECONDS = 0.01; c.main()",
    )


def test_lasting_server_error_ends_in_the_error_file_but_a_pod_that_is_away_is_waited_for(run, impatient):
    pod = run(Pod())
    sidecar = run(Sidecar({"pools": [pool(pod)], "dataDir": "data"}, command=impatient))
    client = sdk(sidecar.api_address)
    pod.script = Script([b"<h1>Server Error</h1>"], 500, {"content-type": "text/html"})
    batch, _, [error] = finish(client, submit(client, [request_line("a")]))
    assert (error["response"]["status_code"], error["response"]["body"]) == (500, "<h1>Server Error</h1>")
    assert (batch.status, len(pod.received)) == ("completed", 6)

    pod.close()
    batch = submit(client, [request_line("a")])
    wait_for(lambda: sidecar.metric("extproc_requests_total", outcome="server_error") > 6 + 6)
    run(Pod(port=int(pod.address.split(":")[1])))
    assert finish(client, batch)[0].request_counts.completed == 1
