"""Node drains and a rolling update in each mode, under Kubernetes' own scheduler and controllers."""

import asyncio
from contextlib import closing

from bench.soak.checks import Checks
from testkit.kubernetes import Kubernetes
from testkit.maintenance import Installed
from testkit.nodes import add_nodes

CHART_DRAIN_DELAY_SECONDS = 10


def _maintain(checks: Checks, site: Installed) -> None:
    # The first drain leaves both replicas on one node, so that the second must wait for the budget.
    for what, pods, step in (
        ("a drain of one replica's node", 1, site.drain_a_node),
        ("a drain of both replicas' node", 2, site.drain_a_node),
        ("a rolling update", 2, site.roll),
    ):
        with site.traffic() as endings:
            replaced = step()
        site.uncordon()
        checks.expect(endings.keys() == {"ok"} and replaced == pods, f"{site.mode}, {what}: {dict(endings)}")


def _run(checks: Checks) -> None:
    with closing(Kubernetes(crds=False)) as cluster:
        cluster.start_controllers()
        add_nodes(cluster, "one", "other")
        for mode in ("steer", "meter", "shadow", "picker"):
            with closing(Installed(cluster, mode, CHART_DRAIN_DELAY_SECONDS)) as site:
                _maintain(checks, site)


async def run(checks: Checks) -> None:
    await asyncio.to_thread(_run, checks)
