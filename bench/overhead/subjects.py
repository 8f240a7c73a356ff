"""The gateways under measurement, each started afresh in front of the same pods."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import httpx2 as httpx
import psutil

from bench.overhead.pods import MODEL
from extproc.local import bootstrap
from extproc.local.children import free_address
from testkit.product import EXTPROC, Envoy, Sidecar, client_for, processor_of
from testkit.waiting import wait_for

ENVOY, FLOOR, OURS, SGLANG, EXTERNAL = "Envoy alone", "floor", "llm-extproc", "sglang-router", "external"
BASELINE = "baseline"  # llm-extproc at an earlier commit
RUNNING_USAGE = "running-usage"  # llm-extproc with `requests.continuousUsage`, as when enforcing
NGHTTP2 = "nghttp2"  # llm-extproc on that transport
LARGER_CHUNKS = "nghttp2-8"  # the same, with 8 tokens in a chunk
AGEING = "ageing"  # llm-extproc with `grpc.maxConnectionAgeSeconds`
ALIAS = "alias"
BYPASS = "/bypass"  # a path on which Envoy does not call the processor

# The subjects that are llm-extproc, and their settings. By default, a busy one asks for larger chunks.
SETTINGS: dict[str, dict[str, Any]] = {
    BASELINE: {},
    OURS: {"requests": {"tokensPerChunk": 1}},
    RUNNING_USAGE: {"requests": {"tokensPerChunk": 1, "continuousUsage": True}},
    AGEING: {"requests": {"tokensPerChunk": 1}, "grpc": {"maxConnectionAgeSeconds": 60}},
    NGHTTP2: {"requests": {"tokensPerChunk": 1}, "grpc": {"transport": "nghttp2"}},
    LARGER_CHUNKS: {"requests": {"tokensPerChunk": 8}, "grpc": {"transport": "nghttp2"}},
}


@dataclass
class Subject:
    address: str
    process: psutil.Process | None  # the processor, or the router
    envoy: psutil.Process | None
    tokens_per_chunk: int = 1
    admin_address: str | None = None


@dataclass
class External:
    address: str
    pid: int
    full_duplex: bool


@contextmanager
def background(*arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def start(
    name: str, pods: list[str], external: External | None, command: Sequence[str] = EXTPROC
) -> Iterator[Subject]:
    """`command` runs llm-extproc, where that is the subject."""
    with ExitStack() as stack:
        if name == SGLANG:
            subject = _start_sglang(stack, pods)
        else:
            subject = _start_envoy(stack, name, pods, external, command)
        with closing(client_for(subject.address)) as client:
            wait_for(lambda: _answers(client), 120, f"{name} to answer")
        yield subject


def _start_envoy(
    stack: ExitStack, name: str, pods: list[str], external: External | None, command: Sequence[str]
) -> Subject:
    processor: Any = SimpleNamespace(grpc_address=free_address(), api_address=free_address(), config={})
    pid = None
    if name in SETTINGS:
        alias = {"name": ALIAS, "targets": [{"model": MODEL}]}
        config: dict[str, Any] = {"pools": [{"name": "default", "endpoints": pods}], "models": [alias]}
        if name != BASELINE:  # or opening thousands of streams on a slow machine ends in refusals
            config["admission"] = {"maxLagSeconds": 60}
        processor = Sidecar(config | SETTINGS[name], command=command)
        pid = stack.enter_context(closing(processor)).process.pid
    elif name == FLOOR:
        pid = stack.enter_context(background("bench.overhead.floor", processor.grpc_address)).pid
    elif name == EXTERNAL and external:
        processor.grpc_address, pid = external.address, external.pid

    def adjust(manager: bootstrap.Json, _clusters: list[bootstrap.Json]) -> None:
        settings = processor_of(manager)
        settings["failure_mode_allow"] = False  # a bypass must not pass for speed
        if name in SETTINGS:
            routes = manager["route_config"]["virtual_hosts"][0]["routes"]
            bypass = {"match": {"path": BYPASS}, **bootstrap.without_filters(bootstrap.EXT_PROC)}
            routes.insert(0, routes[-1] | bypass)
        if name == EXTERNAL and external and external.full_duplex:
            for direction in ("request", "response"):
                settings["processing_mode"][f"{direction}_body_mode"] = "FULL_DUPLEX_STREAMED"
                settings["processing_mode"][f"{direction}_trailer_mode"] = "SEND"
        if name == ENVOY:
            manager["http_filters"] = [
                each for each in manager["http_filters"] if each["name"] != bootstrap.EXT_PROC
            ]

    envoy = stack.enter_context(closing(Envoy([processor], {"default": pods}, adjust)))
    tokens_per_chunk = processor.config.get("requests", {}).get("tokensPerChunk", 1)
    process = psutil.Process(pid) if pid else None
    admin_address = getattr(processor, "admin_address", None)
    return Subject(envoy.address, process, psutil.Process(envoy.process.pid), tokens_per_chunk, admin_address)


def _start_sglang(stack: ExitStack, pods: list[str]) -> Subject:
    address = free_address()
    router = background(
        "sglang_router.launch_router",
        *("--host", "127.0.0.1", "--port", address.split(":")[1], "--policy", "cache_aware"),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_address().split(":")[1]),
        *("--worker-urls", *(f"http://{pod}" for pod in pods)),
    )
    process = psutil.Process(stack.enter_context(router).pid)

    def knows_every_pod() -> bool:
        with suppress(httpx.TransportError), closing(client_for(address)) as client:
            return sum(worker["is_healthy"] for worker in client.get("/workers").json()["workers"]) == len(
                pods
            )
        return False

    wait_for(knows_every_pod, 120)
    return Subject(address, process, None)


def _answers(client: httpx.Client) -> bool:
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}
    with suppress(httpx.TransportError):
        return client.post("/v1/chat/completions", json=body).is_success
    return False
