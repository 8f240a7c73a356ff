"""A `helm upgrade` that moves an alias and drops its old pool, on a real API server with no kubelet.

The mounted config file never changes. The scenario gives Envoy its new routes, as Envoy Gateway would.
"""

import asyncio
import time
from contextlib import ExitStack, closing

import aiohttp

from bench.soak.checks import Checks
from testkit.deployed import Deployed
from testkit.kubernetes import CHART, WITHOUT_ENVOY_GATEWAY, Kubernetes
from testkit.pods import Pod
from testkit.product import Envoy, chat

GRACE_SECONDS = 2
WATCH_SECONDS = 10
REQUESTS_PER_SECOND = 20


def _install(cluster: Kubernetes, model: str, pod: Pod) -> None:
    """Makes this pod's pool the only one, and its model the alias's only target."""
    host, port = pod.address.split(":")
    cluster.add_pod(model, host, {"app": model})
    values = WITHOUT_ENVOY_GATEWAY | {
        "pools": [{"name": model, "selector": f"app={model}", "ports": [int(port)]}],
        "models": [{"name": "chat", "targets": [{"model": model}]}],
    }
    cluster.helm("upgrade", "--install", "llm", CHART, values=values)


async def _keep_asking(url: str, statuses: dict[float, int]) -> None:
    """Notes each status by the time of sending. All requests share one kept-alive connection."""
    async with aiohttp.ClientSession() as http:
        while True:
            sent_at = time.monotonic()
            async with http.post(f"{url}/v1/chat/completions", json=chat(model="chat")) as reply:
                await reply.read()
                statuses[sent_at] = reply.status
            await asyncio.sleep(1 / REQUESTS_PER_SECOND)


async def run(checks: Checks) -> None:
    statuses: dict[float, int] = {}
    with ExitStack() as stack:
        cluster = stack.enter_context(closing(Kubernetes(crds=False)))
        old = stack.enter_context(closing(Pod(["old"], host="127.0.0.2")))
        new = stack.enter_context(closing(Pod(["new"], host="127.0.0.3")))
        _install(cluster, "old", old)
        sidecar = stack.enter_context(closing(Deployed(cluster, "default")))
        envoy = stack.enter_context(closing(Envoy([sidecar], {"old": [old.address]})))
        async with asyncio.TaskGroup() as group:
            traffic = group.create_task(_keep_asking(envoy.url, statuses))
            await asyncio.to_thread(_install, cluster, "new", new)
            envoy.configure([sidecar], {"new": [new.address]})
            upgraded_at = time.monotonic()
            await asyncio.sleep(WATCH_SECONDS)
            traffic.cancel()
    failed = sum(status != 200 for status in statuses.values())
    late = [status for sent_at, status in statuses.items() if sent_at > upgraded_at + GRACE_SECONDS]
    checks.expect(
        set(late) == {200} and bool(old.received and new.received),
        f"{len(late) - late.count(200)} of {len(late)} requests failed later than {GRACE_SECONDS} s "
        f"after Helm returned, and {failed} of {len(statuses)} in all",
    )
