"""What many stored tenants cost in memory, in a request and in a change, and how soon a revocation spreads.

Sidecars are real processes on a real PostgreSQL, behind a real Envoy. The pod is simulated.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import psutil

from extproc.config.tenants import Limit, TenantRules
from extproc.store.database import opened
from extproc.store.tenants import SqlTenants
from extproc.tenants.change import Change
from extproc.tenants.stored import StoredTenants
from testkit.pods import Pod
from testkit.product import Envoy, Sidecar, chat, client_for, pool
from testkit.services import Postgres, Valkey
from testkit.stores import Store, sdk
from testkit.tenants import bearer, onboard, usd
from testkit.waiting import wait_for

KEYS_PER_TENANT = 5
TENANTS_PER_WRITE = 500
ROUNDS = 7
REQUESTS = 400
CHANGES = 200
REVOCATIONS = 20
MB = 10**6

Run = Callable[[Any], Any]


async def fill(store: Store, tenants: int) -> list[str]:
    """Gives the secrets. No two tenants or keys have the same limits, so none share their memory."""

    def make(numbers: range, change: Change) -> list[str]:
        secrets = []
        for number in numbers:
            limits = (Limit(tokens=10**9 + number, per="minute"), Limit(requests=10**9, per="month"))
            labels = {"costCentre": str(number)}
            tenant = change.create_tenant(f"team {number}", TenantRules(limits=limits), labels)
            for app in range(KEYS_PER_TENANT):
                own = (Limit(tokens=10**9 + number * KEYS_PER_TENANT + app, per="day"),)
                account = change.create_account(tenant, f"app {app}", "member")
                secrets.append(change.create_key(tenant, account, account.name, own, 4_000_000_000)[1])
        return secrets

    async with opened(store.driver()) as database:
        stored = StoredTenants(SqlTenants(database))
        made = []
        for first in range(0, tenants, TENANTS_PER_WRITE):
            made += await stored.change(
                "", partial(make, range(first, min(tenants, first + TENANTS_PER_WRITE)))
            )
        return made


def cpu_seconds(sidecar: Sidecar, only_loop: bool = False) -> float:
    """The loop runs on the main thread, whose id is the process's."""
    process = psutil.Process(sidecar.process.pid)
    if not only_loop:
        return sum(process.cpu_times()[:2])
    return next(each.user_time + each.system_time for each in process.threads() if each.id == process.pid)


def request_cost(sidecar: Sidecar, envoy: Envoy, secrets: list[str]) -> float:
    before = cpu_seconds(sidecar)
    for secret in random.choices(secrets, k=REQUESTS):
        envoy.http.post(
            "/v1/chat/completions", json=chat(max_tokens=1), headers=bearer(secret)
        ).raise_for_status()
    return (cpu_seconds(sidecar) - before) / REQUESTS


def report_changes(writer: Sidecar, follower: Sidecar) -> None:
    """All of each loop's CPU time is counted, its other work too."""
    projects = sdk(writer.admin_address).admin.organization.projects
    ids = [project.id for project in itertools.islice(projects.list(limit=100), CHANGES)]
    keys = {}

    def make_key(project_id: str) -> None:
        keys[project_id] = projects.service_accounts.create(project_id, name="new").api_key.id

    changes: dict[str, Callable[[str], object]] = {
        "make a tenant": lambda project_id: projects.create(name=f"after {project_id}"),
        "make a key": make_key,
        "set a budget": lambda project_id: projects.spend_limit.update(project_id, **usd(100)),
        "revoke a key": lambda project_id: projects.api_keys.delete(keys[project_id], project_id=project_id),
        "archive": projects.archive,
        "list a page": lambda project_id: projects.list(after=project_id, limit=100),
    }
    for name, change in changes.items():
        before = [cpu_seconds(each, only_loop=True) for each in (writer, follower)]
        for project_id in ids:
            change(project_id)
        time.sleep(1)
        ours, theirs = (
            (cpu_seconds(each, only_loop=True) - then) / len(ids) * 1000
            for each, then in zip((writer, follower), before, strict=True)
        )
        print(f"{name:<14} {ours:5.1f} ms of the loop, and {theirs:4.1f} ms of another replica's")


def report_revocations(run: Run, replicas: list[Sidecar], title: str) -> None:
    """From the sending of the revocation until all three refuse the key."""
    clients = [run(client_for(replica.api_address)) for replica in replicas]

    def all_answer(status: int, secret: str) -> bool:
        return all(each.get("/v1/me", headers=bearer(secret)).status_code == status for each in clients)

    delays = []
    for number in range(REVOCATIONS):
        organization = sdk(replicas[number % len(replicas)].admin_address).admin.organization
        project, key = onboard(organization)
        wait_for(partial(all_answer, 200, key.value))
        time.sleep(random.uniform(0, 0.5))
        began = time.monotonic()
        organization.projects.api_keys.delete(key.id, project_id=project.id)
        wait_for(partial(all_answer, 401, key.value))
        delays.append(time.monotonic() - began)
    print(f"revocation {title}: median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s")


def main(tenants: int) -> None:
    with ExitStack() as stack:

        def run(thing: Any) -> Any:
            return stack.enter_context(closing(thing))

        server = run(Postgres())
        pod = run(Pod())
        config = {"auth": "keys", "pools": [pool(pod)], "log": {"requests": False}}
        stores = [Store(url=server.new_database()) for _ in range(2)]
        secrets = [asyncio.run(fill(store, size)) for store, size in zip(stores, (1, tenants), strict=True)]
        few, many = sidecars = [run(Sidecar(config, *store.flags)) for store in stores]

        start = cpu_seconds(many) - cpu_seconds(few)
        print(f"reading them at the start: {start:.1f} s of CPU")

        # One tenant's keys call on both sides, so that only the directory's size differs.
        envoys = [run(Envoy([each], {"default": [pod.address]})) for each in sidecars]
        callers = [each[:KEYS_PER_TENANT] for each in secrets]
        rounds = [list(map(request_cost, sidecars, envoys, callers)) for _ in range(ROUNDS)]
        ratios = [among_many / alone for alone, among_many in rounds]
        print(
            f"a request's CPU, beside that with one tenant: {statistics.median(ratios):.2f} ×"
            f" (rounds from {min(ratios):.2f} to {max(ratios):.2f})"
        )
        small, large = (psutil.Process(each.process.pid).memory_info().rss / MB for each in sidecars)
        print(f"{tenants} tenants, {len(secrets[1])} keys: {large - small:.0f} MB more than {small:.0f} MB")
        few.close()

        others = [run(Sidecar(config, *stores[1].flags)) for _ in range(2)]
        report_changes(many, others[0])
        report_revocations(run, [many, *others], "without Valkey")
        for replica in (many, *others):
            replica.close()
        flags = (*stores[1].flags, "--valkey", run(Valkey()).url)
        report_revocations(run, [run(Sidecar(config, *flags)) for _ in range(3)], "with Valkey")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=10_000)
    main(parser.parse_args().tenants)
