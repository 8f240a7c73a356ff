"""Who a request comes from, with tenants in the config file and in a real store."""

import asyncio
import json
import threading
from contextlib import closing

import pytest
from msgspec.structs import replace

from extproc.config import ConfigError, LiveConfig, parse_config
from extproc.config.tenants import Limit, TenantRules
from extproc.domain.values import Refusal
from extproc.store.database import READERS, Database, opened
from extproc.store.sqlite_to_postgres import move
from extproc.store.tenants import SqlTenants
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.key_use import KeyUse
from extproc.tenants.records import key_digest
from extproc.tenants.stored import StoredTenants
from testkit.stores import Store
from testkit.tenants import bearer, key_of, signed, tenant

KEYS = {"auth": "keys"}
HEADER = {"auth": "header", "tenantHeader": "X-Team", "tenantDefaults": {"priority": -1}}
NEW_KEY = {"hash": "sha256:" + "1" * 64, "name": "ci"}
OLD_KEY = {"hash": "sha256:" + "2" * 64, "name": "ci", "expires": "2020-01-01"}
MARCH_2027 = 1_803_859_200


def parsed(config):
    return parse_config(json.dumps(config).encode())


class Replica:
    def __init__(self, database, config=KEYS):
        self.now = MARCH_2027
        self.config = LiveConfig(parsed(config))
        self.stored = StoredTenants(SqlTenants(database))
        self.key_use = KeyUse(SqlTenants(database))
        self.directory = TenantDirectory(self.config, self.stored, self.key_use, lambda: self.now)

    async def onboard(self, name="team", expires_at=None, limits=(), **rules):
        """Gives the tenant, its key and the key's secret."""

        def decide(change):
            made = change.create_tenant(name, TenantRules(**rules), {})
            account = change.create_account(made, "app", "member")
            return made, *change.create_key(made, account, "app", limits, expires_at)

        return await self.stored.change("", decide)

    def verdict(self, headers):
        """The tenant's id, or the code of the refusal."""
        try:
            return self.directory.identify(headers).tenant
        except Refusal as refusal:
            return refusal.code


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"auth": "none", "tenants": [tenant("a")]}, "would never ask"),
        (
            {"tenants": [{"name": "a", "keys": [NEW_KEY, OLD_KEY | {"limits": [{"concurrent": 1}]}]}]},
            "same `limits`",
        ),
        ({"auth": "header"}, "go together"),
        ({"auth": "keys", "tenantHeader": "x"}, "go together"),
        ({"auth": "none", "tenantHeader": "x"}, "go together"),
        ({"auth": "keys", "meterOnly": True}, "never refuses"),
        (
            {"tenants": [{"name": "a", "keys": [{"hash": "sha256:" + "0" * 64, "expires": "2027-02-30"}]}]},
            "date",
        ),
    ],
)
def test_a_config_that_contradicts_itself_is_refused(config, cause):
    with pytest.raises(ConfigError, match=cause):
        parsed(config)


@pytest.mark.parametrize("expires", ["2027-03-01", "2027-03-01T00:00Z", "2027-03-01T02:00:00+02:00"])
def test_a_key_of_the_config_file_works_until_it_expires(expires):
    key = {"hash": f"sha256:{key_digest(key_of('a'))}", "name": "ci", "expires": expires}
    config = LiveConfig(parsed({"tenants": [{"name": "a", "keys": [key]}]}))
    before, after = (TenantDirectory(config, clock=lambda at=at: at) for at in (MARCH_2027 - 1, MARCH_2027))
    assert before.identify(signed("a")) == before.find("a", "ci")
    assert after.find("a", "ci") is None
    with pytest.raises(Refusal, match="expired"):
        after.identify(signed("a"))


def test_a_batch_outlives_a_rotation_that_keeps_the_keys_name():
    directory = TenantDirectory(LiveConfig(parsed({"tenants": [{"name": "a", "keys": [NEW_KEY, OLD_KEY]}]})))
    assert directory.find("a", "ci").key_name == "ci"
    assert directory.find("a", "removed") is None


async def test_auth_by_keys_is_closed_before_the_store_is_read_with_no_tenant_and_after_the_last_key(
    database,
):
    replica = Replica(database)
    assert [replica.verdict(each) for each in ({}, bearer("x"))] == [
        "missing_api_key",
        "database_unavailable",
    ]
    await replica.stored.refresh()
    assert [replica.verdict(each) for each in ({}, bearer("x"))] == ["missing_api_key", "invalid_api_key"]
    team, key, secret = await replica.onboard()
    assert replica.verdict(bearer(secret)) == replica.verdict({"x-api-key": secret}) == team.id
    await replica.stored.change("", lambda change: change.revoke_key(team, key))
    assert [replica.verdict(each) for each in ({}, bearer(secret))] == ["missing_api_key", "invalid_api_key"]
    assert replica.config.current.enforcing


async def test_a_stored_key_brings_its_tenants_rules_and_its_own_limits_to_another_replica(database):
    limits = (Limit(concurrent=1),)
    team, key, secret = await Replica(database).onboard(limits=limits, priority=4, expires_at=MARCH_2027 + 1)
    replica = Replica(database)
    await replica.stored.refresh()
    caller = replica.directory.identify(bearer(secret))
    assert (caller.tenant, caller.tenant_name, caller.key_name) == (team.id, "team", key.id)
    assert (caller.rules.priority, caller.key_limits) == (4, limits)
    assert replica.directory.find(team.id, key.id) == caller
    replica.now += 1
    assert (replica.verdict(bearer(secret)), replica.directory.find(team.id, key.id)) == (
        "expired_api_key",
        None,
    )


async def test_a_key_is_never_found_under_another_tenant(database):
    replica = Replica(database)
    (mine, _, _), (_, their_key, _) = await replica.onboard("mine"), await replica.onboard("theirs")
    assert replica.directory.find(mine.id, their_key.id) is None


async def test_a_header_names_a_stored_tenant_until_it_is_archived(database):
    replica = Replica(database, HEADER)
    assert replica.verdict({"x-team": "team"}) == "database_unavailable"
    old, _, secret = await replica.onboard()
    assert replica.verdict({"x-team": "team"}) == replica.verdict({"x-team": old.id}) == old.id
    assert replica.verdict(bearer(secret)) == "missing_tenant"
    assert replica.directory.identify({"x-team": "stranger"}).rules.priority == -1
    await replica.stored.change("", lambda change: change.archive_tenant(old))
    assert (replica.verdict({"x-team": "team"}), replica.directory.find(old.id, "")) == (
        "tenant_archived",
        None,
    )
    new, _, _ = await replica.onboard()
    assert replica.verdict({"x-team": "team"}) == new.id != old.id
    await replica.stored.change("", lambda change: change.update_tenant(new, replace(new, name="renamed")))
    assert replica.verdict({"x-team": "renamed"}) == new.id


async def test_the_config_file_has_the_say_on_an_id_that_both_have(database):
    replica = Replica(database)
    team, _, secret = await replica.onboard()
    replica.config.replace(parsed(KEYS | {"tenants": [tenant(team.id, priority=9)]}))
    assert replica.verdict(bearer(secret)) == "invalid_api_key"
    assert [each.rules.priority for each in replica.directory.tenants()] == [9]


async def test_subscribers_hear_which_tenant_changed(database):
    replica, heard = Replica(database), []
    replica.directory.subscribe(heard.append)
    team, _, _ = await Replica(database).onboard("before")
    await replica.stored.refresh()
    await replica.stored.refresh()
    await replica.stored.change("", lambda change: change.archive_tenant(team))
    assert heard == [None, team.id]


async def test_a_revocation_does_not_wait_behind_reports(database):
    writer, reader = Replica(database), Replica(database)
    team, key, secret = await writer.onboard()
    await reader.stored.refresh()
    reports_end = threading.Event()
    reports = [asyncio.create_task(database.read(lambda _: reports_end.wait(30))) for _ in range(READERS * 2)]
    await asyncio.sleep(0)
    await writer.stored.change("", lambda change: change.revoke_key(team, key))
    await reader.stored.refresh()
    assert reader.verdict(bearer(secret)) == "invalid_api_key" and not any(each.done() for each in reports)
    reports_end.set()
    await asyncio.gather(*reports)


async def test_a_replica_follows_a_database_that_was_restored_to_an_earlier_state(database, store):
    replica = Replica(database)
    kept, _, kept_secret = await replica.onboard("kept")
    _, _, lost_secret = await replica.onboard("lost")
    for table in ("audit_log", "tenants", "service_accounts", "api_keys"):
        store.sql(f"DELETE FROM {table} WHERE sequence > 3")
    later, _, later_secret = await Replica(database).onboard("as many changes again")
    await replica.stored.refresh()
    verdicts = [replica.verdict(bearer(secret)) for secret in (kept_secret, lost_secret, later_secret)]
    assert verdicts == [kept.id, "invalid_api_key", later.id]


async def test_rules_of_a_newer_release_close_only_their_own_tenant(database, store):
    writer, replica = Replica(database), Replica(database)
    (_, _, newer), (_, _, plain) = await writer.onboard("newer"), await writer.onboard("plain")
    assert store.sql("SELECT DISTINCT rules FROM tenants") == [("{}",)]
    store.sql("""UPDATE tenants SET rules = '{"onlyOnTuesdays": true}' WHERE name = 'newer'""")
    await replica.stored.refresh()
    assert [replica.directory.identify(bearer(each)).rules.suspended for each in (newer, plain)] == [
        True,
        False,
    ]


async def test_the_latest_use_of_a_key_is_kept_through_an_outage_and_seen_by_every_replica(database, store):
    first = Replica(database)
    team, key, secret = await first.onboard()
    with closing(Database(store.driver())) as its_own:
        await its_own.check()
        second = Replica(its_own)
        await second.stored.refresh()
        assert await first.key_use.last_used_at(team.id, [key.id]) == {key.id: None}
        its_own.is_up = False
        await second.stored.poll()
        second.now += 5
        assert first.verdict(bearer(secret)) == second.verdict(bearer(secret)) == team.id
        await second.key_use.save()
        await its_own.check()
        await second.key_use.save()
    await first.key_use.save()
    assert await first.key_use.last_used_at(team.id, [key.id]) == {key.id: MARCH_2027 + 5}


@pytest.mark.postgres
async def test_a_moved_store_adds_its_tenants_to_those_that_the_target_has(postgres, tmp_path):
    source, target = Store(directory=tmp_path), Store(url=postgres.new_database())
    async with opened(source.driver()) as old, opened(target.driver()) as new:
        moving, running = Replica(old), Replica(new)
        moved, key, moved_secret = await moving.onboard("moved")
        moving.verdict(bearer(moved_secret))
        await moving.key_use.save()
        there, _, secret = await running.onboard("there")
        await move(source.driver(), target.driver())
        await running.stored.refresh()
        assert await running.key_use.last_used_at(moved.id, [key.id]) == {key.id: MARCH_2027}
        assert [running.verdict(bearer(each)) for each in (moved_secret, secret)] == [moved.id, there.id]
