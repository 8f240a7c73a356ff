"""Kubernetes objects as fetched, and how to read them."""

from dataclasses import dataclass, field
from typing import Any

from kubernetes.utils import parse_duration, parse_quantity

from extproc.config.schema import Config
from extproc.config.upstreams import Pool

Json = dict[str, Any]


class Unreadable(Exception):
    """A check needs objects that the user may not see."""


@dataclass
class Snapshot:
    """The cluster's objects, and how much of each kind the user was allowed to see."""

    objects: dict[str, list[Json]] = field(default_factory=dict)  # by kind
    controllers: list[Json] = field(default_factory=list)  # Envoy Gateway's Deployments
    missing_crds: set[str] = field(default_factory=set)
    # For each kind that could not be listed everywhere, the namespaces in which it could.
    only_in: dict[str, set[str]] = field(default_factory=dict)

    def visible(self, kind: str) -> list[Json]:
        return self.objects.get(kind, [])

    def within(self, kind: str, namespace: str) -> list[Json]:
        """All objects of a kind in a namespace, which is empty for cluster-wide kinds. Raises Unreadable."""
        if kind in self.only_in and namespace not in self.only_in[kind]:
            raise Unreadable(f"you may not list {kind} objects" + (namespace and f" in {namespace}"))
        return [each for each in self.visible(kind) if namespace_of(each) == namespace]

    def find(self, kind: str, namespace: str, name: str) -> Json | None:
        return next((each for each in self.within(kind, namespace) if name_of(each) == name), None)

    def slices_of(self, namespace: str, service: str) -> list[Json]:
        """A Service's EndpointSlices, other than those that Kubernetes makes of its pods."""
        slices = self.within("EndpointSlice", namespace)
        return [each for each in slices if labels_of(each).get("kubernetes.io/service-name") == service]

    def namespace_labels(self, name: str) -> Json:
        return labels_of(self.find("Namespace", "", name) or {})


@dataclass
class Installation:
    """One Deployment of the sidecar, with its config, its Services, its own pods and its pools'."""

    deployment: Json
    # Until the file is read, the checks assume the least.
    config: Config = field(default_factory=lambda: Config(meter_only=True))
    services: list[Json] = field(default_factory=list)
    replicas: list[Json] = field(default_factory=list)  # its own pods
    pods: dict[Pool, list[Json]] = field(default_factory=dict)  # of the pools whose pods could be listed
    prefillers: dict[Pool, list[Json]] = field(default_factory=dict)  # of those that split; not in `pods`
    denied: list[Json] = field(default_factory=list)  # the resourceAttributes that its account lacks

    @property
    def namespace(self) -> str:
        return namespace_of(self.deployment)

    @property
    def account(self) -> str:
        return str(dig(self.deployment, "spec.template.spec.serviceAccountName", "default"))

    @property
    def pod_labels(self) -> Json:
        return labels_of(self.deployment["spec"]["template"])

    def is_named_by(self, reference: Json, holder: Json) -> bool:
        """Whether a backend reference in `holder` names one of the sidecar's Services."""
        return reference.get("kind", "Service") == "Service" and any(
            resolve(reference, holder) == (self.namespace, name_of(service)) for service in self.services
        )


def dig(value: Any, path: str, default: Any = None) -> Any:
    """The value at a dotted path, or the default where any step is absent."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return default if value is None else value


def name_of(item: Json) -> str:
    return str(item["metadata"]["name"])


def namespace_of(item: Json) -> str:
    return str(dig(item, "metadata.namespace", ""))


def labels_of(item: Json) -> Json:
    return dict(dig(item, "metadata.labels", {}))


def is_ready(pod: Json) -> bool:
    conditions = {each["type"]: each["status"] for each in dig(pod, "status.conditions", ())}
    return conditions.get("Ready") == "True" and not dig(pod, "metadata.deletionTimestamp")


def envoy_pods(snapshot: Snapshot, gateway: Json) -> list[Json]:
    owner = {
        f"gateway.envoyproxy.io/owning-gateway-{key}": gateway["metadata"][key]
        for key in ("name", "namespace")
    }
    return [pod for pod in snapshot.visible("Pod") if selects({"matchLabels": owner}, labels_of(pod))]


def title(item: Json) -> str:
    return f"{item['kind']} {namespace_of(item)}/{name_of(item)}"


def resolve(reference: Json, holder: Json) -> tuple[str, str]:
    """The namespace and name that a reference in `holder` points to."""
    return reference.get("namespace") or namespace_of(holder), reference.get("name", "")


def conflict_order(item: Json) -> tuple[str, str, str]:
    """A sort key that puts first the object that Gateway API lets win a conflict: the oldest."""
    return dig(item, "metadata.creationTimestamp", ""), namespace_of(item), name_of(item)


def selects(selector: Json, labels: Json) -> bool:
    """Whether a label selector matches."""

    def holds(term: Json) -> bool:
        present = term["key"] in labels and (not term.get("values") or labels[term["key"]] in term["values"])
        return present == (term["operator"] in ("In", "Exists"))

    wanted: Json = selector.get("matchLabels", {})
    return wanted.items() <= labels.items() and all(map(holds, selector.get("matchExpressions", ())))


def service_selects(service: Json, labels: Json) -> bool:
    selector = dig(service, "spec.selector")
    return bool(selector) and selects({"matchLabels": selector}, labels)


def seconds(duration: str) -> float:
    return float(parse_duration(duration).total_seconds())


def size(quantity: str | int) -> int:
    return int(parse_quantity(quantity))  # type: ignore[no-untyped-call]


def merged(base: Any, patch: Any) -> Any:
    """`patch` laid over `base`. Lists are replaced, as both merge types do with those that we read."""
    if not (isinstance(base, dict) and isinstance(patch, dict)):
        return patch
    return base | {key: merged(base.get(key), value) for key, value in patch.items()}
