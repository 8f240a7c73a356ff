"""Which policies apply to a route's rule, worked out as Envoy Gateway does."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from extproc.doctor.objects import (
    Json,
    Snapshot,
    conflict_order,
    dig,
    labels_of,
    merged,
    name_of,
    namespace_of,
    resolve,
    selects,
    title,
)


@dataclass
class RouteBinding:
    """A rule of an HTTPRoute, as attached to one listener of a Gateway."""

    snapshot: Snapshot
    gateway: Json
    listener: Json
    route: Json
    rule: Json
    hostnames: set[str]

    def policies_by_level(self, kind: str) -> list[list[Json]]:
        """The policies on the rule, the route, the listener and the Gateway. At each, the first one wins."""
        parts = ((self.route, self.rule.get("name", "")), (self.gateway, self.listener["name"]))
        places = [(target, section) for target, part in parts for section in (part, None)]
        policies = sorted(self.snapshot.visible(kind), key=conflict_order)
        return [[each for each in policies if self._targets(each, *place)] for place in places]

    def policies(self, kind: str) -> list[Json]:
        """The policies in force: the nearest, then the Gateway's if the nearest merges with it."""
        levels = self.policies_by_level(kind)
        own = [level[0] for level in levels[:2] if level][:1]
        inherited = [level[0] for level in levels[2:] if level][:1]
        return own if own and not dig(own[0], "spec.mergeType") else own + inherited

    def settings(self, kind: str) -> Json:
        """The merged spec of the policies in force."""
        spec: Json = {}
        for policy in reversed(self.policies(kind)):
            spec = merged(spec, policy["spec"])
        return spec

    def require(self, kind: str) -> None:
        """Raises Unreadable if a policy of this kind may be hidden, so that no setting is called missing."""
        for holder in (self.route, self.gateway):
            self.snapshot.within(kind, namespace_of(holder))

    def subject(self, kind: str) -> str:
        """The object to edit for a setting of this kind of policy."""
        if policies := self.policies(kind):
            return title(policies[0])
        return f"{title(self.gateway if kind == 'ClientTrafficPolicy' else self.route)}, which has no {kind}"

    def _targets(self, policy: Json, target: Json, section: str | None) -> bool:
        beside = namespace_of(policy) == namespace_of(target)
        wanted = (target["kind"], name_of(target), section)
        for ref in filter(None, [dig(policy, "spec.targetRef"), *dig(policy, "spec.targetRefs", ())]):
            if beside and (ref["kind"], ref["name"], ref.get("sectionName")) == wanted:
                return True
        for selector in dig(policy, "spec.targetSelectors", ()) if section is None else ():
            if selector["kind"] == target["kind"] and selects(selector, labels_of(target)):
                scope = dig(selector, "namespaces.from", "Same")
                if scope == "Selector":
                    labels = self.snapshot.namespace_labels(namespace_of(target))
                    if selects(dig(selector, "namespaces.selector", {}), labels):
                        return True
                elif beside or scope == "All":
                    return True
        return False


def route_bindings(snapshot: Snapshot) -> Iterator[RouteBinding]:
    """Every rule of every HTTPRoute, once for each listener that it attaches to."""
    gateways = {(namespace_of(each), name_of(each)): each for each in snapshot.visible("Gateway")}
    for route in snapshot.visible("HTTPRoute"):
        for parent in dig(route, "spec.parentRefs", ()):
            gateway = gateways.get(resolve(parent, route), {}) if parent["kind"] == "Gateway" else {}
            for listener in dig(gateway, "spec.listeners", ()):
                asked = parent.get("sectionName", listener["name"]), parent.get("port", listener["port"])
                hostnames = _shared_hostnames(
                    listener.get("hostname", "*"), dig(route, "spec.hostnames") or ["*"]
                )
                speaks_http = listener["protocol"] in ("HTTP", "HTTPS")
                if speaks_http and hostnames and asked == (listener["name"], listener["port"]):
                    for rule in dig(route, "spec.rules", ()):
                        yield RouteBinding(snapshot, gateway, listener, route, rule, hostnames)


def _shared_hostnames(of_listener: str, of_route: list[str]) -> set[str]:
    narrower = {name for name in of_route if fnmatchcase(name, of_listener)}
    return narrower | {of_listener for name in of_route if fnmatchcase(of_listener, name)}
