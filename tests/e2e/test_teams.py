"""Tenants and keys made at run time, on real processes behind a real Envoy. Pods are simulated."""

import json
import os
import threading
from contextlib import suppress

import httpx2 as httpx
import pytest

from extproc.local.children import free_address
from extproc.tenants.stored import POLL_SECONDS
from testkit.pods import JSON, Pod, Script
from testkit.product import Envoy, Sidecar, Up, chat, client_for, pool
from testkit.releases import release_1
from testkit.services import Postgres, Valkey
from testkit.stores import command, finish, request_line, sdk, submit, usage_of
from testkit.tenants import bearer, key_of, onboard, tenant, usd
from testkit.waiting import wait_for

PRICES = [{"model": "m", "input": 1000, "output": 1000}]


def closed(pod):
    return {"auth": "keys", "pools": [pool(pod)], "prices": PRICES}


def ask(gateway, secret, **fields):
    return gateway.http.post(
        "/v1/chat/completions", json=chat(max_tokens=4, **fields), headers=bearer(secret)
    )


def organization_of(sidecar):
    return sdk(sidecar.admin_address).admin.organization


@pytest.fixture(scope="module")
def pod(run_for_module):
    return run_for_module(Pod())


@pytest.fixture(scope="module")
def gateway(run_for_module, pod, tmp_path_factory):
    return run_for_module(Up(closed(pod), "--data-dir", tmp_path_factory.mktemp("data")))


def test_a_team_is_onboarded_sees_its_budget_and_is_ended_from_a_shell(gateway, pod):
    def extproc(*arguments):
        done = command(*arguments, "--admin-url", gateway.admin_address)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    team = extproc(
        "tenant", "create", "search", "--limit", "spend=500/month", "--label", "unit=7", "--model", "m"
    )
    secret = extproc(
        "key", "create", "search", "ci", "--expires", "90d", "--limit", "requests=1/month,model=m"
    )
    assert ask(gateway, secret).status_code == 200
    assert pod.received[-1].headers["x-extproc-tenant"] == team
    assert "authorization" not in pod.received[-1].headers
    assert ask(gateway, secret).status_code == 429

    spent = float(wait_for(lambda: usage_of(gateway, tenant=team))["cost"])
    me = gateway.http.get("/v1/me", headers=bearer(secret)).json()
    assert (me["tenant"], me["tenant_name"], me["key_name"], me["models"]) == (team, "search", "ci", ["m"])
    assert {each["kind"]: each["used"] for each in me["limits"]} == {"spend": spent, "requests": 1} and spent
    assert gateway.metric("extproc_requests_total", tenant=team) == 2

    flags = ("--url", gateway.url, "--by", "key_name", "--tenant", "search")
    own = command("usage", *flags, env=os.environ | {"EXTPROC_API_KEY": secret})
    assert own.stdout.count(me["key"]) == 2 and " 500 " in own.stdout and "search" in own.stderr

    assert "429     search" in extproc("requests", "--tenant", "search")

    assert "spend=500/month" in extproc("tenant", "update", "search", "--name", "find", "--clear", "models")
    [use] = json.loads(extproc("tenant", "show", "find", "--format", "json"))["use"]
    assert (use["used"], use["size"]) == (spent, 500)
    [key] = json.loads(extproc("key", "list", team, "--format", "json"))
    assert key["last_used_at"] >= key["created_at"] == key["expires_at"] - 90 * 86400
    extproc("key", "revoke", "find", "ci")
    assert ask(gateway, secret).status_code == 401


def test_a_budget_set_later_counts_the_months_earlier_spend(gateway):
    organization = organization_of(gateway)
    project, key = onboard(organization)
    assert ask(gateway, key.value, content="word " * 20).status_code == 200
    assert float(wait_for(lambda: usage_of(gateway, tenant=project.id))["cost"]) > 0.01
    organization.projects.spend_limit.update(project.id, **usd(1))
    assert ask(gateway, key.value).status_code in (429, 503)
    wait_for(lambda: organization.projects.spend_limit.retrieve(project.id).enforcement.status == "enforcing")
    assert ask(gateway, key.value).status_code == 429


def test_a_denied_model_is_not_served(gateway):
    _, key = onboard(organization_of(gateway), deniedModels=["m"])
    assert ask(gateway, key.value).json()["error"]["code"] == "model_not_found"
    assert ask(gateway, key.value, model="").json()["error"]["code"] == "model_required"


@pytest.mark.parametrize("ended", ["key", "tenant"])
def test_the_batches_of_a_revoked_key_or_an_archived_tenant_are_cancelled(gateway, pod, ended):
    projects = organization_of(gateway).projects
    project, key = onboard(organization_of(gateway))
    kept = projects.service_accounts.create(project.id, name="kept").api_key
    _, strangers = onboard(organization_of(gateway))
    release = threading.Event()
    pod.script = Script([release, b"{}"], headers=JSON)
    try:
        batches = [
            submit(sdk(gateway.address, each.value), map(request_line, "abc"))
            for each in (key, kept, strangers)
        ]
        wait_for(lambda: gateway.metric("extproc_batch_lines_inflight"))
        if ended == "key":
            projects.api_keys.delete(key.id, project_id=project.id)
        else:
            projects.archive(project.id)
    finally:
        pod.script = None
        release.set()

    def statuses():
        found = {batch["id"]: batch["status"] for batch in gateway.admin.get("/batches").json()["data"]}
        return [found[batch.id] for batch in batches]

    expected = ["cancelled", "completed" if ended == "key" else "cancelled", "completed"]
    wait_for(lambda: statuses() == expected, what=statuses)


@pytest.mark.parametrize("has_valkey", [False, True], ids=["alone", "valkey"])
def test_a_revoked_key_fails_on_three_replicas(run, pod, postgres, has_valkey):
    """How soon is measured by `bench.tenants`. This test holds the interval on which that rests."""
    flags = ["--database", postgres.new_database(), *(["--valkey", run(Valkey()).url] if has_valkey else [])]
    replicas = [run(Sidecar(closed(pod), *flags, wait=False)) for _ in range(3)]
    for replica in replicas:
        replica.wait_until_ready()
    envoys = [run(Envoy([replica], {"default": [pod.address]})) for replica in replicas]
    project, key = onboard(organization_of(replicas[0]))

    def statuses():
        return {ask(envoy, key.value).status_code for envoy in envoys}

    wait_for(lambda: statuses() == {200})
    organization_of(replicas[1]).projects.api_keys.delete(key.id, project_id=project.id)
    assert ask(envoys[1], key.value).status_code == 401
    wait_for(lambda: statuses() == {401})
    assert POLL_SECONDS <= 1


def test_known_keys_outlast_the_database_and_a_replica_that_starts_without_it_stays_closed(run, pod):
    server = run(Postgres())
    flags = ("--database", server.new_database())
    config = closed(pod) | {"tenants": [tenant("filed")]}
    first = run(Up(config, *flags))
    _, key = onboard(organization_of(first))
    server.kill()
    wait_for(lambda: not first.metric("extproc_database_up"))
    assert [ask(first, secret).status_code for secret in (key.value, "sk-wrong")] == [200, 401]
    assert first.admin.post("/v1/organization/projects", json={"name": "x"}).status_code == 503
    wait_for(lambda: first.metric("extproc_stored_tenants_age_seconds") > 2 * POLL_SECONDS)

    listen, admin = free_address(), free_address()
    late = run(Up(config, *flags, "--listen", listen, "--admin-listen", admin, wait=False))
    late.http = run(client_for(listen))

    def serves_the_files_key():
        with suppress(httpx.TransportError):
            return ask(late, key_of("filed")).status_code == 200

    wait_for(serves_the_files_key, what=late.output)
    assert [ask(late, secret).status_code for secret in (key.value, "sk-wrong")] == [503, 503]
    assert late.http.post("/v1/chat/completions", json=chat()).status_code == 401
    assert run(client_for(admin)).get("/readyz").status_code == 503
    server.start()
    late.wait_until_ready()
    assert [ask(late, secret).status_code for secret in (key.value, "sk-wrong")] == [200, 401]


def test_release_1s_store_opens_whole_and_release_1_runs_on_the_migrated_one(run, pod, new_store):
    store = new_store()
    config = {"pools": [pool(pod)], "tenants": [tenant("filed")], "prices": PRICES}

    def work_through(sidecar):
        client = sdk(sidecar.api_address, key_of("filed"))
        return finish(client, submit(client, map(request_line, "ab")))

    def check_holds(sidecar, done):
        client = sdk(sidecar.api_address, key_of("filed"))
        for batch, output, _ in done:
            found, lines, _ = finish(client, batch)
            # Release 1 neither stores nor shows a batch's model.
            assert found.model_dump(exclude={"model"}) == batch.model_dump(exclude={"model"})
            assert lines == output and len(output) == 2
        assert usage_of(sidecar, tenant="filed")["requests"] == 2 * len(done)

    old = run(Sidecar(config, *store.flags, command=release_1()))
    done = [work_through(old)]
    new = run(Sidecar(config | {"auth": "keys"}, *store.flags))
    check_holds(new, done)
    _, key = onboard(organization_of(new))
    done += [work_through(old), work_through(new)]
    old.stop()
    restarted = run(Sidecar(config, *store.flags, command=release_1()))
    done.append(work_through(restarted))
    check_holds(restarted, done)
    check_holds(new, done)
    assert run(client_for(new.api_address)).get("/v1/me", headers=bearer(key.value)).status_code == 200
    assert (
        run(client_for(restarted.api_address)).get("/v1/files", headers=bearer(key.value)).status_code == 401
    )
