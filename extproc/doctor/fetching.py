"""Reads from the API server all that the checks need. It changes nothing."""

import json
import posixpath
from collections.abc import Iterable
from itertools import pairwise

from extproc.config import ConfigError, parse_config
from extproc.config.upstreams import Pool
from extproc.doctor.findings import Finding, not_checked, problem
from extproc.doctor.objects import (
    Installation,
    Json,
    Snapshot,
    Unreadable,
    dig,
    labels_of,
    resolve,
    service_selects,
    title,
)
from extproc.fleet.kubernetes_api import KubernetesApi, KubernetesError
from extproc.fleet.pods import role_of

SIDECAR_LABEL = "app.kubernetes.io/name=llm-extproc"
CONTROLLER_LABEL = "control-plane=envoy-gateway"
PAGE_SIZE = 500

_GATEWAY_API = "/apis/gateway.networking.k8s.io/v1"
_ENVOY = "/apis/gateway.envoyproxy.io/v1alpha1"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/namespaces/{}/localsubjectaccessreviews"
_COLLECTIONS = {
    "Deployment": ("/apis/apps/v1", "deployments"),
    "Pod": ("/api/v1", "pods"),
    "Service": ("/api/v1", "services"),
    "Namespace": ("/api/v1", "namespaces"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "InferencePool": ("/apis/inference.networking.k8s.io/v1", "inferencepools"),
    "EndpointSlice": ("/apis/discovery.k8s.io/v1", "endpointslices"),
    "BackendTLSPolicy": (_GATEWAY_API, "backendtlspolicies"),
    "HTTPRoute": (_GATEWAY_API, "httproutes"),
    "Gateway": (_GATEWAY_API, "gateways"),
    "GatewayClass": (_GATEWAY_API, "gatewayclasses"),
    "EnvoyProxy": (_ENVOY, "envoyproxies"),
    "EnvoyExtensionPolicy": (_ENVOY, "envoyextensionpolicies"),
    "BackendTrafficPolicy": (_ENVOY, "backendtrafficpolicies"),
    "ClientTrafficPolicy": (_ENVOY, "clienttrafficpolicies"),
    "SecurityPolicy": (_ENVOY, "securitypolicies"),
}
# `Pod` here means Envoy's pods. Model servers' pods are in `Installation.pods`.
_SELECTORS = {
    "Deployment": SIDECAR_LABEL,
    "Pod": "gateway.envoyproxy.io/owning-gateway-name",
    "EndpointSlice": "endpointslice.kubernetes.io/managed-by!=endpointslice-controller.k8s.io",  # not pods'
}


class Fetcher:
    """Fills a Snapshot from the API server. `findings` gets what could not be read, and why."""

    def __init__(self, api: KubernetesApi) -> None:
        self.snapshot = Snapshot()
        self.findings: list[Finding] = []
        self._api = api

    async def fetch(self, namespace: str | None) -> list[Installation]:
        """Finds the sidecars, in one namespace or all, and reads what surrounds them."""
        if namespace:
            self.snapshot.objects["Deployment"] = await self._list("Deployment", namespace, SIDECAR_LABEL)
        else:
            await self._gather("Deployment", [self._api.namespace])
        installations = [
            Installation(each) for each in self.snapshot.visible("Deployment") if _sidecar_of(each)
        ]
        for installation in installations:
            await self._read_config(installation)
        near = {each.namespace for each in installations}
        near |= {pool.namespace for each in installations for pool in each.config.pools if pool.namespace}
        for kind in _COLLECTIONS if installations else ():
            if kind != "Deployment":
                await self._gather(kind, sorted(near))
            if kind == "HTTPRoute":
                routes = self.snapshot.visible(kind)
                near |= {resolve(ref, each)[0] for each in routes for ref in dig(each, "spec.parentRefs", ())}
        try:
            self.snapshot.controllers = await self._list("Deployment", "", CONTROLLER_LABEL)
        except KubernetesError as error:
            self.findings.append(not_checked("cluster", f"Envoy Gateway's version: {error}"))
        for installation in installations:
            installation.services = [
                service
                for service in self.snapshot.visible("Service")
                if service["metadata"]["namespace"] == installation.namespace
                and service_selects(service, installation.pod_labels)
            ]
            await self._read_replicas(installation)
            for pool in installation.config.pools:
                if pool.endpoints is None or (pool.prefill and pool.prefill.selector):
                    await self._read_pods(installation, pool)
                    await self._review_rights(
                        installation, f"pool {pool.name}", _watched_for(pool, installation)
                    )
            if name := _variables(installation.deployment).get("EXTPROC_CONFIG_MAP"):
                watched = [{"resource": "configmaps", "name": name, "namespace": installation.namespace}]
                await self._review_rights(installation, f"ConfigMap {installation.namespace}/{name}", watched)
        return installations

    async def _list(self, kind: str, namespace: str, selector: str) -> list[Json]:
        group, plural = _COLLECTIONS[kind]
        path = f"{group}/namespaces/{namespace}/{plural}" if namespace else f"{group}/{plural}"
        items: list[Json] = []
        query: dict[str, str | int] = {"labelSelector": selector, "limit": PAGE_SIZE}
        while True:
            page = json.loads(await self._api.get(path, **query))
            items += [item | {"kind": kind} for item in page["items"]]
            query["continue"] = dig(page, "metadata.continue")
            if not query["continue"]:
                return items

    async def _gather(self, kind: str, fallback_namespaces: Iterable[str]) -> None:
        """Lists a kind in the whole cluster, or else in those namespaces in which the user may look."""
        found = self.snapshot.objects[kind] = []
        for namespace in ("", *fallback_namespaces):
            try:
                found += await self._list(kind, namespace, _SELECTORS.get(kind, ""))
            except KubernetesError as error:
                if error.status == 404 and not namespace:
                    self.snapshot.missing_crds.add(kind)
                    return
                if error.status not in (403, 404):
                    raise
                self.snapshot.only_in.setdefault(kind, set())
            else:
                if not namespace:
                    return
                self.snapshot.only_in[kind].add(namespace)

    async def _read_config(self, installation: Installation) -> None:
        subject = title(installation.deployment)
        if (source := _config_source(installation.deployment)) is None:
            self.findings.append(not_checked(subject, "Its settings and pools: they are not in a ConfigMap."))
            return
        name, key = source
        try:
            found = await self._api.get(f"/api/v1/namespaces/{installation.namespace}/configmaps/{name}")
            installation.config = parse_config(json.loads(found)["data"][key].encode(), source=key)
        except (KubernetesError, ConfigError, KeyError) as error:
            if isinstance(error, KubernetesError) and error.status != 404:
                self.findings.append(not_checked(subject, f"Its settings and pools: {error}"))
            else:
                text = f"The key {key} of its ConfigMap {name} is missing or not valid: {error}"
                self.findings.append(problem(subject, text, "Correct it, or run `helm upgrade` again."))

    async def _read_replicas(self, installation: Installation) -> None:
        selector = ",".join(
            map("=".join, dig(installation.deployment, "spec.selector.matchLabels", {}).items())
        )
        try:
            installation.replicas = await self._list("Pod", installation.namespace, selector or SIDECAR_LABEL)
        except KubernetesError as error:
            self.findings.append(not_checked(title(installation.deployment), f"Its running state: {error}"))

    async def _read_pods(self, installation: Installation, pool: Pool) -> None:
        subject = f"pool {pool.name}"
        namespace = pool.namespace or installation.namespace
        try:
            selector = pool.selector or ""
            if pool.inference_pool:
                if not (found := self.snapshot.find("InferencePool", namespace, pool.inference_pool)):
                    text = f"There is no InferencePool {namespace}/{pool.inference_pool}."
                    self.findings.append(problem(subject, text, "Create it, or correct `inferencePool`."))
                    return
                selector = ",".join(map("=".join, dig(found, "spec.selector.matchLabels", {}).items()))
            own = await self._list("Pod", namespace, selector) if pool.endpoints is None else []
            prefillers = [pod for pod in own if role_of(labels_of(pod)) == "prefill"]
            if pool.prefill and pool.prefill.selector:
                prefillers += await self._list("Pod", namespace, pool.prefill.selector)
            if pool.prefill or prefillers:
                installation.prefillers[pool] = prefillers
            if pool.endpoints is None:
                installation.pods[pool] = [
                    pod for pod in own if role_of(labels_of(pod)) and pod not in prefillers
                ]
        except (KubernetesError, Unreadable) as error:
            if isinstance(error, KubernetesError) and error.status == 400:
                self.findings.append(problem(subject, str(error), "Correct its `selector`."))
            else:
                self.findings.append(not_checked(subject, f"Its pods: {error}"))

    async def _review_rights(self, installation: Installation, subject: str, watched: list[Json]) -> None:
        """Asks the API server whether the sidecar may watch these, which covers every kind of authoriser."""
        home = installation.namespace
        account = {
            "user": f"system:serviceaccount:{home}:{installation.account}",
            "groups": ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{home}"],
        }
        try:
            for resource in watched:
                path = _ACCESS_REVIEWS.format(resource["namespace"])
                for verb in ("list", "watch"):
                    right = resource | {"verb": verb}
                    review = await self._api.post(path, {"spec": account | {"resourceAttributes": right}})
                    if not dig(json.loads(review), "status.allowed"):
                        installation.denied.append(right)
        except KubernetesError as error:
            self.findings.append(not_checked(subject, f"The sidecar's right to watch it: {error}"))


def _watched_for(pool: Pool, installation: Installation) -> list[Json]:
    """What the sidecar watches to follow a pool, as the resourceAttributes of an access review."""
    watched = [{"resource": "pods"}]
    if name := pool.inference_pool:
        watched.append({"resource": "inferencepools", "group": "inference.networking.k8s.io", "name": name})
    return [each | {"namespace": pool.namespace or installation.namespace} for each in watched]


def _variables(deployment: Json) -> dict[str, str]:
    """The sidecar's variables. One that comes from a Secret is empty."""
    return {each["name"]: each.get("value", "") for each in dig(_sidecar_of(deployment), "env", ())}


def _words(container: Json) -> list[str]:
    return [*container.get("command", ()), *container.get("args", ())]


def _sidecar_of(deployment: Json) -> Json | None:
    containers: list[Json] = dig(deployment, "spec.template.spec.containers")
    return next((each for each in containers if "serve" in _words(each)), None)


def _config_source(deployment: Json) -> tuple[str, str] | None:
    """The ConfigMap and the key that are mounted as the sidecar's file."""
    container = _sidecar_of(deployment) or {}
    words = [part for word in _words(container) for part in word.split("=", 1)]
    path = dict(pairwise(words)).get("--config") or _variables(deployment).get("EXTPROC_CONFIG", "")
    volumes = {each["name"]: each for each in dig(deployment, "spec.template.spec.volumes", ())}
    for mount in container.get("volumeMounts", ()):
        source = dig(volumes.get(mount["name"]), "configMap")
        if source and mount["mountPath"].rstrip("/") in (path, posixpath.dirname(path)):
            file = mount.get("subPath") or posixpath.basename(path)
            return source["name"], {each["path"]: each["key"] for each in source.get("items", ())}.get(
                file, file
            )
    return None
