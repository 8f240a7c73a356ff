"""Asks the running sidecars and Envoys of a cluster, through the API server's proxy to their pods."""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import chain

from extproc.doctor.findings import Finding, not_checked, warning
from extproc.doctor.objects import Installation, Json, is_ready, name_of, namespace_of, title
from extproc.doctor.symptoms import Metrics, ask_sidecar
from extproc.fleet.kubernetes_api import KubernetesApi, KubernetesError

ADMIN_PORT = 9090
ENVOY_METRICS_PORT = 19001


async def ask_sidecars(api: KubernetesApi, installation: Installation) -> list[Finding]:
    ready = [pod for pod in installation.replicas if is_ready(pod)]

    async def read_page(pod: Json) -> str:
        try:
            return await _through_proxy(api, pod, _port(pod, "admin", ADMIN_PORT), "/metrics")
        except KubernetesError as error:
            raise OSError(f"{error} Forward its admin port, and give --admin-url.") from None

    asked = (ask_sidecar(title(pod), partial(read_page, pod), len(ready)) for pod in ready)
    return list(chain(*await asyncio.gather(*asked)))


async def ask_envoys(api: KubernetesApi, pods: list[Json]) -> list[Finding]:
    """Finds requests that went past the sidecar, which only Envoy can count."""

    async def ask(pod: Json) -> list[Finding]:
        topic = "Whether it has let requests past the sidecar"
        port = _port(pod, "metrics", ENVOY_METRICS_PORT)
        try:
            page = await _through_proxy(api, pod, port, "/stats/prometheus", filter="ext_proc")
        except KubernetesError as error:
            return [not_checked(title(pod), f"{topic}: {error}")]
        with suppress(ValueError):
            if not (bypassed := Metrics(page).total("envoy_http_ext_proc_failure_mode_allowed")):
                return []
            text = f"Since it started, it has let {bypassed:,.0f} requests past a processor that was down."
            return [warning(title(pod), text, "See ExtprocRequestsBypassed in the runbook.")]
        return [not_checked(title(pod), f"{topic}: its statistics cannot be read.")]

    return list(chain(*await asyncio.gather(*map(ask, filter(is_ready, pods)))))


async def _through_proxy(api: KubernetesApi, pod: Json, port: int, path: str, **query: str) -> str:
    page = await api.get(
        f"/api/v1/namespaces/{namespace_of(pod)}/pods/{name_of(pod)}:{port}/proxy{path}", **query
    )
    return page.decode(errors="replace")


def _port(pod: Json, name: str, default: int) -> int:
    ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", ()))
    return next((port["containerPort"] for port in ports if port.get("name") == name), default)
