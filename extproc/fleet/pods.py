"""A pool of pods, chosen by a label selector or by an InferencePool."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import msgspec
import structlog
from msgspec import Raw, Struct

from extproc.config.upstreams import Pool
from extproc.domain.address import join_address
from extproc.fleet.endpoint import Member, Role
from extproc.fleet.watch import Freshness, Resource, Watch

CORDON_ANNOTATION = "llm-extproc/cordon"
# The Inference Extension's way for a pod to say which of the pool's ports it serves.
ACTIVE_PORTS_ANNOTATION = "inference.networking.k8s.io/active-ports"
ROLE_LABEL = "llm-d.ai/role"
_ROLES: dict[str, Role] = {"prefill": "prefill", "prefill-decode": "both", "both": "both"}
PODS = "/api/v1/namespaces/{}/pods"
INFERENCE_POOLS = "/apis/inference.networking.k8s.io/v1/namespaces/{}/inferencepools"

log = structlog.get_logger()


class Selection(NamedTuple):
    selector: str
    ports: tuple[int, ...]


class _Condition(Struct):
    type: str
    status: str


class _PodStatus(Struct):
    phase: str = ""
    ip: str = msgspec.field(default="", name="podIP")
    conditions: list[_Condition] = []


class _Container(Struct):
    image: str = ""


class _PodSpec(Struct, rename="camel"):
    containers: list[_Container] = []
    init_containers: list[_Container] = []


class _Pod(Resource):
    spec: _PodSpec = msgspec.field(default_factory=_PodSpec)
    status: _PodStatus = msgspec.field(default_factory=_PodStatus)


def role_of(labels: Mapping[str, str]) -> Role | None:
    """None for a pod that only encodes images, and so can serve no part of a request for us."""
    label = labels.get(ROLE_LABEL, "")
    return None if label == "encode" else _ROLES.get(label.removeprefix("encode-"), "decode")


def is_helper(image: str) -> bool:
    """Whether a container is llm-d's proxy, which calls prefillers itself."""
    return "llm-d" in image and "sidecar" in image


def members_of(ports: tuple[int, ...], raw_pod: Raw) -> list[Member] | None:
    """One for each port, or None if the pod must get no new requests."""
    pod = msgspec.json.decode(raw_pod, type=_Pod)
    metadata, status = pod.metadata, pod.status
    ready = _Condition("Ready", "True") in status.conditions and status.phase not in ("Failed", "Succeeded")
    role = role_of(metadata.labels)
    if role is None or not ready or not status.ip or metadata.deletion_timestamp:
        return None
    if (listed := metadata.annotations.get(ACTIVE_PORTS_ANNOTATION)) is not None:
        active = {entry.strip() for entry in listed.split(",")}
        ports = tuple(port for port in ports if str(port) in active)
    cordoned = metadata.annotations.get(CORDON_ANNOTATION, "").strip().lower() == "true"
    has_helper = any(is_helper(each.image) for each in (*pod.spec.init_containers, *pod.spec.containers))
    return [
        Member(metadata.uid, join_address(status.ip, port), metadata.name, cordoned, role, has_helper)
        for port in ports
    ]


def selection_of(raw_inference_pool: Raw) -> Selection:
    spec = msgspec.json.decode(raw_inference_pool)["spec"]
    selector = ",".join(f"{key}={value}" for key, value in sorted(spec["selector"]["matchLabels"].items()))
    return Selection(selector, tuple(port["number"] for port in spec["targetPorts"]))


class PodSource:
    def __init__(
        self, pool: Pool, publish: Callable[[list[Member]], None], strict_certificates: bool
    ) -> None:
        self._pool, self._publish, self._strict = pool, publish, strict_certificates
        # Of each watch that is running, by its collection.
        self.freshness = {INFERENCE_POOLS if pool.inference_pool else PODS: Freshness()}

    async def run(self) -> None:
        if self._pool.selector:
            await self._follow_pods(Selection(self._pool.selector, self._pool.ports))
        else:
            await self._follow_inference_pool()

    async def _follow_pods(self, selection: Selection) -> None:
        await Watch[list[Member]](
            PODS,
            self._pool.namespace,
            {"labelSelector": selection.selector},
            partial(members_of, selection.ports),
            lambda pods: self._publish([member for members in pods for member in members]),
            self.freshness.setdefault(PODS, Freshness()),
            {"pool": self._pool.name},
            self._strict,
        ).run()

    async def _follow_inference_pool(self) -> None:
        pool = self._pool
        current: list[Selection] | None = None
        following: asyncio.Task[None] | None = None

        def select(found: list[Selection]) -> None:
            nonlocal current, following
            if found == current:
                return
            current = found
            if following:
                following.cancel()
            if found:
                following = group.create_task(self._follow_pods(found[0]))
            else:
                log.warning("no such InferencePool", pool=pool.name, inference_pool=pool.inference_pool)
                self.freshness.pop(PODS, None)
                self._publish([])

        async with asyncio.TaskGroup() as group:
            await Watch(
                INFERENCE_POOLS,
                pool.namespace,
                {"fieldSelector": f"metadata.name={pool.inference_pool}"},
                selection_of,
                select,
                self.freshness[INFERENCE_POOLS],
                {"pool": pool.name},
                self._strict,
            ).run()
