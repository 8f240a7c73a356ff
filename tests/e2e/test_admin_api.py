"""OpenAI's admin API, through the official SDK with strict validation, on two replicas of one real store."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from structlog.testing import capture_logs

from extproc.web.organization.limits import UNLIMITED
from testkit.in_process import InProcess
from testkit.tenants import bearer, onboard, signed, tenant, usd

PROJECTS = "/v1/organization/projects"
CONFIG = {
    "auth": "keys",
    "pools": [{"name": "pool", "endpoints": [], "models": ["m", "org/big"]}],
    "providers": [{"name": "hosted", "url": "https://hosted.example", "apis": ["chat"]}],
    "tenants": [tenant("filed", {"spend": 5, "per": "month"}, labels={"unit": "7"})],
}


@pytest.fixture(scope="module")
def store(new_store):
    return new_store()


@pytest.fixture(scope="module")
def gateway(run_for_module, store):
    return run_for_module(InProcess(CONFIG, store))


@pytest.fixture(scope="module")
def other(run_for_module, store):
    return run_for_module(InProcess(CONFIG, store))


@pytest.fixture
def projects(gateway):
    return gateway.organization.projects


@pytest.fixture
def team(gateway):
    return onboard(gateway.organization)


def me(gateway, key):
    return gateway.api.get("/v1/me", headers=bearer(key.value))


def refusal(call, *arguments, **options):
    with pytest.raises(openai.APIStatusError) as caught:
        call(*arguments, **options)
    return caught.value.status_code, caught.value.code


def test_a_project_is_made_renamed_and_archived_and_another_replica_says_so_at_once(projects, other):
    theirs = other.organization.projects
    made = projects.create(name="Search & Ads")
    assert made.id.startswith("proj_search-ads_") and made.status == "active"
    assert abs(made.created_at - time.time()) < 60
    assert theirs.retrieve(made.id) == made
    assert theirs.update(made.id, name="Ads").id == made.id
    assert projects.retrieve(made.id).name == "Ads"
    archived = projects.archive(made.id)
    assert (archived.status, archived.archived_at >= made.created_at) == ("archived", True)
    assert archived not in list(theirs.list())
    assert archived in list(theirs.list(include_archived=True))
    assert refusal(theirs.update, made.id, name="Back") == (409, "project_archived")


def test_extra_members_are_the_config_files_and_an_update_touches_only_those_given(projects):
    limits = [{"concurrent": 2}, {"spend": "0.5", "per": "day", "reportOnly": True}]
    members = {"priority": 3, "limits": limits, "providers": ["hosted"], "labels": {"unit": "é\"'<7>"}}
    made = projects.create(name="members", extra_body=members | {"models": ["m"]})
    assert members.items() <= made.model_extra.items()
    updated = projects.update(made.id, name=None, extra_body={"suspended": True, "models": None})
    assert updated.model_extra == made.model_extra | {"suspended": True, "models": None}
    assert updated.name == "members"


def test_a_name_is_held_by_one_tenant_until_it_is_archived(projects):
    first, second = projects.create(name="unique"), projects.create(name="another")
    for name in ("unique", "filed", first.id):
        assert refusal(projects.create, name=name) == (409, "project_name_taken")
        assert refusal(projects.update, second.id, name=name) == (409, "project_name_taken")
    projects.archive(first.id)
    assert projects.create(name="unique").id != first.id


def test_pages_hold_each_project_once(projects):
    made = {projects.create(name=f"paged {number}").id for number in range(5)}
    listed = [project.id for project in projects.list(limit=2)]
    assert len(listed) == len(set(listed)) and made < set(listed)
    assert len(projects.list(limit=2).data) == 2


def test_the_config_files_tenants_are_listed_and_read_only(gateway, projects):
    filed = projects.retrieve("filed")
    assert filed in list(projects.list()) and filed.read_only and filed.labels == {"unit": "7"}
    assert projects.spend_limit.retrieve("filed").threshold_amount == 500
    gateway.api.get("/v1/me", headers=signed("filed"))
    [key] = projects.api_keys.list("filed")
    assert key.last_used_at and key.redacted_value.startswith("sha256:")
    for attempt in (
        lambda: projects.update("filed", name="x"),
        lambda: projects.archive("filed"),
        lambda: projects.service_accounts.create("filed", name="x"),
        lambda: projects.api_keys.delete(key.id, project_id="filed"),
        lambda: projects.spend_limit.delete("filed"),
        lambda: projects.model_permissions.delete("filed"),
        lambda: projects.rate_limits.update_rate_limit("rl-m", project_id="filed", max_requests_per_1_day=1),
    ):
        assert refusal(attempt) == (409, "project_read_only")


def test_a_secret_is_shown_once_and_stored_nowhere(gateway, projects, store, team):
    project, key = team
    assert me(gateway, key).json()["key"] == key.id
    listed = projects.api_keys.retrieve(key.id, project_id=project.id)
    assert listed.redacted_value == f"sk-...{key.value[-4:]}" and listed.owner.service_account.name == "app"
    stored = [store.sql(f"SELECT * FROM {table}") for table in ("api_keys", "audit_log", "service_accounts")]
    assert key.id in str(stored)
    assert key.value[3:-4] not in str((stored, listed, list(gateway.organization.audit_logs.list())))


def test_a_keys_expiry_and_limits_are_set_changed_and_lifted(gateway, projects, team):
    project, _ = team
    account = projects.service_accounts.create(project.id, name="ci", create_service_account_only=True)
    assert (account.api_key, account.role) == (None, "none")
    hourly = {"requests": 9, "per": "hour"}
    key = projects.service_accounts.api_keys.create(
        account.id,
        project_id=project.id,
        expires_in_seconds=600,
        spend_limit=usd(2050),
        extra_body={"limits": [hourly]},
    )
    assert (key.name, key.expires_at - key.created_at) == ("ci", 600)
    assert (key.spend_limit.threshold_amount, key.spend_limit.enforcement.status) == (2050, "inactive")
    limits = me(gateway, key).json()["limits"]
    assert {(each["kind"], each["size"], each["key"]) for each in limits} == {
        ("requests", 9, key.id),
        ("spend", 20.5, key.id),
    }

    def update(**terms):
        return projects.api_keys.update(key.id, project_id=project.id, **terms)

    spent = update(spend_limit=usd(0))
    assert (spent.spend_limit.enforcement.status, spent.expires_at) == ("enforcing", key.expires_at)
    longer = update(expires_in_seconds=6000)
    assert longer.expires_at >= key.expires_at + 5400 and longer.limits == spent.limits
    lifted = update(spend_limit=None, extra_body={"expires_in_seconds": None})
    assert (lifted.spend_limit, lifted.expires_at, lifted.limits) == (None, None, [hourly])


def test_a_revoked_key_fails_and_is_listed_only_on_request(gateway, projects, team):
    project, key = team
    keys = projects.api_keys
    assert keys.delete(key.id, project_id=project.id).deleted
    assert me(gateway, key).json()["error"]["code"] == "invalid_api_key"
    assert list(keys.list(project.id)) == list(keys.list(project.id, status="active")) == []
    [revoked] = keys.list(project.id, status="inactive")
    assert revoked.deleted_at and revoked.status == "inactive"
    assert keys.retrieve(key.id, project_id=project.id, include_disabled=True) == revoked
    for call in (keys.retrieve, keys.update, keys.delete):
        assert refusal(call, key.id, project_id=project.id) == (404, "api_key_not_found")


def test_deleting_a_service_account_revokes_its_keys_and_no_others(gateway, projects, team):
    project, kept = team
    accounts = projects.service_accounts
    account = accounts.create(project.id, name="old")
    second = accounts.api_keys.create(account.id, project_id=project.id, name="second")
    renamed = accounts.update(account.id, project_id=project.id, name="older", role="owner")
    assert accounts.retrieve(account.id, project_id=project.id) == renamed
    assert (renamed.name, renamed.role) == ("older", "owner")
    assert accounts.delete(account.id, project_id=project.id).deleted
    assert [me(gateway, key).status_code for key in (account.api_key, second, kept)] == [401, 401, 200]
    assert [each.name for each in accounts.list(project.id)] == ["app"]
    assert len(projects.api_keys.list(project.id, status="all", owner_project_access="inactive").data) == 2
    assert refusal(accounts.api_keys.create, account.id, project_id=project.id)[0] == 404


def test_one_projects_path_never_reaches_anothers_key_or_account(gateway, projects, team):
    theirs, key = team
    [account] = projects.service_accounts.list(theirs.id)
    mine, _ = onboard(gateway.organization)
    keys, accounts = projects.api_keys, projects.service_accounts
    for call in (keys.retrieve, keys.update, keys.delete):
        assert refusal(call, key.id, project_id=mine.id) == (404, "api_key_not_found")
    for call in (accounts.retrieve, accounts.update, accounts.delete, accounts.api_keys.create):
        assert refusal(call, account.id, project_id=mine.id) == (404, "service_account_not_found")
    assert key.id not in [each.id for each in keys.list(mine.id, status="all")]
    assert me(gateway, key).status_code == 200


def test_a_spend_limit_is_one_of_the_tenants_limits_and_leaves_the_others(gateway, projects):
    warning = {"spend": "1", "per": "month", "reportOnly": True}
    project, _ = onboard(gateway.organization, limits=[warning])
    assert refusal(projects.spend_limit.retrieve, project.id) == (404, "spend_limit_not_found")
    projects.spend_limit.update(project.id, **usd(1))
    set_twice = projects.spend_limit.update(project.id, **usd(12345))
    assert projects.spend_limit.retrieve(project.id) == set_twice and set_twice.threshold_amount == 12345
    assert projects.retrieve(project.id).limits == [warning, {"spend": "123.45", "per": "month"}]
    assert projects.spend_limit.delete(project.id).deleted
    assert projects.retrieve(project.id).limits == [warning]


def test_rate_limits_are_limits_for_one_model(projects, team):
    project, _ = team

    def update(limit_id="rl-org/big", **sizes):
        return projects.rate_limits.update_rate_limit(limit_id, project_id=project.id, **sizes)

    update(max_requests_per_1_minute=5, max_tokens_per_1_minute=1)
    update(max_tokens_per_1_minute=700, max_requests_per_1_day=0)
    free, big = projects.rate_limits.list_rate_limits(project.id, limit=1)
    assert (free.model, free.max_requests_per_1_minute) == ("m", UNLIMITED)
    assert (big.max_requests_per_1_minute, big.max_tokens_per_1_minute, big.max_requests_per_1_day) == (
        5,
        700,
        0,
    )
    assert projects.rate_limits.list_rate_limits(project.id, before=big.id).data == [free]
    update(max_requests_per_1_minute=UNLIMITED, extra_body={"max_requests_per_1_day": None})
    assert projects.retrieve(project.id).limits == [{"tokens": 700, "per": "minute", "model": "org/big"}]
    assert refusal(update, "rl-misspelt", max_requests_per_1_day=1) == (404, "rate_limit_not_found")
    assert refusal(update, max_images_per_1_minute=1) == (400, "invalid_parameter")


@pytest.mark.parametrize(("mode", "left"), [("allow_list", ["m"]), ("deny_list", ["org/big"])])
def test_model_permissions_decide_which_models_a_key_has(gateway, projects, team, mode, left):
    project, key = team
    permissions = projects.model_permissions
    made = permissions.update(project.id, mode=mode, model_ids=["m"])
    assert permissions.retrieve(project.id) == made and (made.mode, made.api_model_ids) == (mode, ["m"])
    assert me(gateway, key).json()["models"] == left
    assert permissions.delete(project.id).deleted
    assert me(gateway, key).json()["models"] == ["m", "org/big"]


def test_the_audit_log_has_every_change_and_no_refused_one(gateway, projects, team):
    project, key = team
    log = gateway.organization.audit_logs
    projects.update(project.id, name=f"{project.name} renamed")
    projects.spend_limit.update(project.id, **usd(100))
    projects.rate_limits.update_rate_limit("rl-m", project_id=project.id, max_tokens_per_1_minute=7)
    projects.api_keys.update(key.id, project_id=project.id, expires_in_seconds=60)
    refusal(projects.update, project.id, name="filed")
    [account] = projects.service_accounts.list(project.id)
    projects.service_accounts.update(account.id, project_id=project.id, role="owner")
    projects.service_accounts.delete(account.id, project_id=project.id)
    projects.archive(project.id)

    events = list(log.list(project_ids=[project.id], limit=3))[::-1]
    assert [event.type for event in events] == [
        *("project.created", "service_account.created", "api_key.created", "project.updated"),
        *("project.updated", "rate_limit.updated", "api_key.updated", "service_account.updated"),
        *("api_key.deleted", "service_account.deleted", "project.archived"),
    ]
    renaming = events[3].project_updated
    assert (renaming.changes_requested.title, renaming.previous["name"]) == (
        events[3].project.name,
        project.name,
    )
    assert events[5].rate_limit_updated.changes_requested.max_tokens_per_1_minute == 7
    assert events[0].actor.session.ip_address == "127.0.0.1"

    def found(**filters):
        return log.list(project_ids=[project.id], **filters).data[::-1]

    assert found(resource_ids=[key.id]) == [events[2], events[6], events[8]]
    assert found(event_types=["project.archived", "project.created"]) == [events[0], events[-1]]
    assert found(before=events[1].id, limit=2) == events[2:4]
    first, last = events[0].effective_at, events[-1].effective_at
    assert found(effective_at={"gte": first, "lte": last}) == events
    assert (
        found(effective_at={"lt": first}) == found(effective_at={"gt": last}) == found(actor_ids=["x"]) == []
    )


def test_replicas_that_change_one_project_together_lose_nothing(gateway, other, projects):
    models = [f"model {number}" for number in range(12)]
    project = projects.create(name="contended", extra_body={"models": models})

    def limit_and_name(number):
        theirs = (gateway, other)[number % 2].organization.projects
        limit_id = f"rl-{models[number]}"
        theirs.rate_limits.update_rate_limit(limit_id, project_id=project.id, max_requests_per_1_day=number)
        try:
            return theirs.create(name="wanted by all")
        except openai.ConflictError:
            return None

    with ThreadPoolExecutor(6) as threads:
        assert len(list(filter(None, threads.map(limit_and_name, range(12))))) == 1
    assert sorted(limit["requests"] for limit in projects.retrieve(project.id).limits) == list(range(12))


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("", b"{", 400, "not valid JSON"),
        ("", b'{"name": "\xff"}', 400, "not valid JSON"),
        ("", b'{"name": "\\ud800"}', 400, "not valid JSON"),
        ("", b'{"name":' + b"[" * 60000, 400, "not valid JSON"),
        ("", b"[]", 400, "Expected `object`"),
        ("", b" " * 70000, 413, "Too Large"),
        ("", {}, 400, "`name`"),
        ("", {"name": "a\0b"}, 400, "`name`"),
        ("", {"name": "x" * 129}, 400, "`name`"),
        ("", {"name": "x", "residency": "EU"}, 400, "does not take the member `residency`"),
        ("/{id}", {"keys": ["sha256:" + "0" * 64]}, 400, "does not take the member `keys`"),
        ("/{id}", {"id": "filed"}, 400, "does not take the member `id`"),
        ("/{id}", {"limits": [{"tokens": 1}]}, 400, "need `per`"),
        ("/{id}", {"limits": [{"spend": "NaN", "per": "day"}]}, 400, "amount of money"),
        ("/{id}", {"providers": ["elsewhere"]}, 400, "`elsewhere`"),
        ("/{id}", {"labels": {"=cmd": "x"}}, 400, "labels"),
        ("/{id}", {"models": [], "deniedModels": ["m"]}, 400, "not both"),
        ("/{id}/spend_limit", usd(-1), 400, "threshold_amount"),
        ("/{id}/spend_limit", usd(10**8 + 1), 400, "threshold_amount"),
        ("/{id}/spend_limit", usd(1) | {"currency": "EUR"}, 400, "must be USD"),
        ("/{id}/service_accounts", {"name": "x", "expires_in_seconds": 0}, 400, "expires_in_seconds"),
        ("/{id}/service_accounts", {"name": "x", "scopes": ["api.all.read"]}, 400, "no `scopes`"),
        ("/{id}/service_accounts", {"name": "x", "spend_limit": usd(1) | {"currency": "EUR"}}, 400, "USD"),
        ("/%00/archive", {}, 404, "no project"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_with_its_cause_and_changes_nothing(
    gateway, store, team, path, body, status, cause
):
    before = store.sql("SELECT count(*) FROM audit_log")
    content = {"content": body} if isinstance(body, bytes) else {"json": body}
    reply = gateway.admin.post(PROJECTS + path.format(id=team[0].id), **content)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]
    assert store.sql("SELECT count(*) FROM audit_log") == before


@pytest.mark.parametrize(
    "config", [{}, {"tenantHeader": "x-team"}, {"tenants": [tenant("filed")], "meterOnly": True}]
)
def test_no_key_is_made_that_the_gateway_would_not_ask_for(run, store, config):
    projects = run(InProcess(config, store)).organization.projects
    project = projects.create(name=f"keyless {config.keys()}")
    assert refusal(projects.service_accounts.create, project.id, name="app") == (409, "keys_not_required")
    assert list(projects.service_accounts.list(project.id)) == []


def test_an_open_gateway_whose_store_has_keys_says_so(run, store, team):
    with capture_logs() as logs:
        run(InProcess({}, store))
    assert any("open to everyone" in line["event"] for line in logs)


def test_spend_limits_are_in_the_gateways_currency(run, store):
    organization = run(InProcess(CONFIG | {"currency": "eur"}, store)).organization
    project, key = onboard(organization)
    keys, euros = organization.projects.api_keys, usd(100) | {"currency": "EUR"}
    assert organization.projects.spend_limit.update(project.id, **euros).currency == "EUR"
    assert refusal(keys.update, key.id, project_id=project.id, spend_limit=euros)[0] == 400
    limits = [{"spend": "1", "per": "month"}]
    assert keys.update(key.id, project_id=project.id, extra_body={"limits": limits}).limits == limits


def test_tenants_are_stored_with_the_ledger_and_batches_off(run, store, team):
    off = {"ledger": {"enabled": False}, "batches": {"enabled": False}}
    gateway = run(InProcess(CONFIG | off, store))
    assert gateway.organization.projects.retrieve(team[0].id) == team[0]
    assert me(gateway, team[1]).status_code == 200
    assert gateway.api.get("/v1/me/usage", headers=bearer(team[1].value)).status_code == 404


def test_without_a_store_the_files_tenants_are_listed_and_none_can_be_made(run):
    gateway = run(InProcess(CONFIG))
    projects = gateway.organization.projects
    assert [project.id for project in projects.list()] == ["filed"]
    assert refusal(projects.create, name="new") == (404, "stored_tenants_disabled")
    assert refusal(projects.archive, "filed") == (409, "project_read_only")
    assert list(gateway.organization.audit_logs.list()) == []


def test_the_admin_api_takes_the_admin_token_and_no_tenants_key(run, store, team):
    project, key = team
    gateway = run(InProcess(CONFIG | {"adminToken": "token"}, store))
    routes = [route for route in gateway.context.admin.router.routes() if "/organization" in str(route)]
    assert len(routes) > 25
    for route in routes:
        path = route.resource.canonical.format(
            project_id=project.id, account_id="a", key_id=key.id, rate_limit_id="r"
        )
        assert gateway.admin.request(route.method, path, headers=bearer(key.value)).status_code == 401
        assert gateway.api.request(route.method, path, headers=bearer(key.value)).status_code == 404
    assert gateway.admin.get(PROJECTS, headers=bearer("token")).status_code == 200
