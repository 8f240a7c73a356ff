"""A real standby, its promotion, a real PgBouncer and TLS. The sidecar never restarts; pods are simulated."""

import asyncio
from contextlib import closing

import pytest

from extproc.domain.storage import StoreUnavailable
from extproc.store import drivers
from extproc.store.database import Database, opened
from testkit.https import HttpsFront
from testkit.pods import Pod
from testkit.product import Up, pool
from testkit.relay import Relay
from testkit.services import PgBouncer, Postgres
from testkit.stores import (
    Store,
    command,
    finish,
    infer,
    request_line,
    sdk,
    submit,
    usage_of,
    wait_until_written,
)
from testkit.waiting import wait_for

LIMIT = "SHOW idle_in_transaction_session_timeout"


def requests_in(store):
    return store.sql("SELECT coalesce(sum(requests), 0) FROM usage")[0][0]


async def check_both_hosts_lead_to_the_primary(standby, primary):
    url = f"postgresql://test@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/test1"
    async with opened(drivers.Postgres(url)) as database:
        assert await database.read(lambda db: db.exec_driver_sql("SHOW port").scalar()) == str(primary.port)


def test_standby_that_was_behind_is_promoted_and_no_usage_is_lost_or_doubled(run):
    primary = run(Postgres())
    name = run(Relay(primary.new_database()))  # stands for the database's name
    gateway = run(Up({"pools": [pool(run(Pod()))]}, "--database", name.url))
    infer(gateway, 3)
    wait_until_written(gateway)
    standby = run(Postgres(standby_of=primary))
    copy = Store(url=standby.url("test1"))
    asyncio.run(check_both_hosts_lead_to_the_primary(standby, primary))
    assert '"requests": 3' in command("usage", *copy.flags, "--format", "json").stdout

    standby.kill()
    infer(gateway, 4)
    wait_until_written(gateway)
    primary.kill()
    standby.start()
    name.port = standby.port
    infer(gateway, 5)
    wait_for(lambda: any("standby" in line["error"] for line in gateway.logs("the database is down")))
    assert (gateway.metric("extproc_database_up"), requests_in(copy)) == (0, 3)

    standby.execute("SELECT pg_promote()")
    wait_until_written(gateway)
    assert usage_of(gateway)["requests"] == requests_in(copy) == 12
    assert (
        gateway.metric("extproc_ledger_gaps_total") == gateway.metric("extproc_ledger_stalled_seconds") == 0
    )


async def test_server_that_turns_read_only_is_down_and_is_left_once_its_name_moves(run, postgres):
    old = run(Postgres())
    url = postgres.new_database()
    old.execute(f"CREATE DATABASE {url.rpartition('/')[2]}")
    name = run(Relay(url))
    name.port = old.port
    async with opened(drivers.Postgres(name.url)) as database:
        await asyncio.gather(
            *(database.write(lambda db: db.exec_driver_sql("SELECT pg_sleep(0.05)")) for _ in range(3))
        )
        old.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        old.execute("SELECT pg_reload_conf()")
        async with asyncio.timeout(10):
            while database.is_up:
                await database.check()
        assert "read-only" in database.problem
        name.port = postgres.port
        await database.check()
        ports = [await database.write(lambda db: db.exec_driver_sql("SHOW port").scalar()) for _ in range(4)]
        assert ports == [str(postgres.port)] * 4


def test_everything_works_through_pgbouncer_and_no_setting_is_left_for_its_other_clients(run, postgres):
    pooled = Store(url=run(PgBouncer(postgres.new_database())).url)
    gateway = run(Up({"pools": [pool(run(Pod()))]}, *pooled.flags))
    client = sdk(gateway.address)
    batch = submit(client, [request_line(str(number)) for number in range(20)])
    for total in range(1, 9):  # the driver would prepare a statement at its sixth use
        infer(gateway, 1)
        wait_for(lambda total=total: usage_of(gateway, batch="false").get("requests") == total)
    assert len(finish(client, batch)[1]) == 20
    assert requests_in(pooled) == 28
    assert gateway.metric("extproc_database_errors_total") == 0
    for _ in range(4):
        assert pooled.sql(LIMIT) == [("0",)]
        assert pooled.sql("SELECT * FROM pg_prepared_statements") == []


async def test_verify_full_takes_the_server_s_root_certificate_and_no_other(run):
    server = run(Postgres())
    right, wrong = (run(HttpsFront("127.0.0.1:1")).ca_file for _ in range(2))
    server.serve_tls(right.with_name("server.pem").read_bytes())
    url = f"postgresql://test@localhost:{server.port}/postgres?sslmode=verify-full&sslrootcert="
    async with opened(drivers.Postgres(f"{url}{right}")) as database:
        is_encrypted = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
        assert await database.read(lambda db: db.exec_driver_sql(is_encrypted).scalar())
    with closing(Database(drivers.Postgres(f"{url}{wrong}"))) as database:
        await database.check()
        with pytest.raises(StoreUnavailable, match="SSL error"):
            database.require_up()
