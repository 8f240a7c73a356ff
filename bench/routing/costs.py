"""What routing costs in CPU time: a pick, idle probing, and hearing of another replica's request."""

import json
import os
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import psutil

from extproc.app.replication import BATCH_SECONDS
from extproc.cluster.connection import Cluster
from extproc.domain.membership import HEARTBEAT_SECONDS
from extproc.formats.request import read_request
from extproc.routing.replication.events import TOPIC
from testkit.pods import Pod, Script, in_background
from testkit.product import Sidecar, Up, chat, pool
from testkit.programs import ROOT
from testkit.routing import Replica, Rig, outcome
from testkit.services import Valkey
from testkit.simulation.workloads import Call

MEASURE_SECONDS = 10
# Fewer requests a second would be lost in the noise. At this rate each event still has its own message.
MIN_PEER_RATE = 30


def print_figures() -> bool:
    """Says whether every target was met."""
    print(f"\nCPU time, at load average {os.getloadavg()[0]:.1f}\n")
    pick, parse = _time_pick(pods=100, tokens=100_000)
    ratio = pick / parse
    print(
        f"A pick among 100 pods for 100,000 tokens: {pick * 1e6:.0f} µs, {ratio:.1f} × json.loads (target 3)"
    )
    print(f"A pick among 8 pods for 50 tokens: {_time_pick(pods=8, tokens=50)[0] * 1e6:.0f} µs")
    idle = _idle_cores(pods=100)
    print(f"The whole sidecar, idle beside 100 vLLM pods: {idle:.3f} cores (target 0.1)\n")

    print("| Traffic | Its own request | Another's | Replicas at half efficiency | Their requests/s |")
    print("|---|---|---|---|---|")
    for name, tokens, chunks in (
        ("12,000 tokens in, 300 streamed", 12_000, 300),
        ("50 in, unstreamed", 50, 0),
    ):
        own, others = _replica_costs(tokens, chunks)
        cells = f"{own * 1e3:.1f} ms | {others * 1e3:.3f} ms | {1 + own / others:.0f} | {0.5 / others:.0f}"
        print(f"| {name} | {cells} |", flush=True)
    return ratio <= 3 and idle <= 0.1


def _prompt(number: int, tokens: int) -> bytes:
    """Its first half is the same in every prompt."""
    blocks = tokens // 512 + 1
    ids = [*range(blocks // 2), *range((number + 1) * blocks, (number + 2) * blocks)]
    return Call(0, ids, tokens, 1).text()


def _time_pick(pods: int, tokens: int) -> tuple[float, float]:
    """Medians of the whole pick, with every pod holding half of the prompt, and of parsing the body."""
    rig = Rig([f"pod{number}" for number in range(pods)])
    for number, endpoint in enumerate(rig.pods()):
        rig.place(b'[{"role": "user", "content": "' + _prompt(number, tokens), on=[endpoint.address])
    picks, parses = [], []
    for number in range(pods, pods + 300):
        body = json.dumps(chat(_prompt(number, tokens).decode())).encode()
        prompt = read_request(body).prompt
        began = time.thread_time()
        lease = rig.submit(*prompt).lease
        picked = time.thread_time()
        json.loads(body)
        parses.append(time.thread_time() - picked)
        picks.append(picked - began)
        lease.release(outcome())
    return statistics.median(picks), statistics.median(parses)


def _cpu_seconds(sidecar: Sidecar, work: Callable[[], object]) -> tuple[float, float]:
    """The sidecar's CPU time while `work` runs, and the time that passed."""
    process, began = psutil.Process(sidecar.process.pid), time.monotonic()
    before = sum(process.cpu_times()[:2])
    work()
    return sum(process.cpu_times()[:2]) - before, time.monotonic() - began


def _cores_at_rest(sidecar: Sidecar) -> float:
    time.sleep(2)
    used, elapsed = _cpu_seconds(sidecar, partial(time.sleep, MEASURE_SECONDS))
    return used / elapsed


def _idle_cores(pods: int) -> float:
    page = (ROOT / "tests/data/captures/vllm/metrics-idle.txt").read_bytes()
    with ExitStack() as stack:
        servers = [stack.enter_context(closing(Pod())) for _ in range(pods)]
        for server in servers:
            server.pages["/metrics"] = Script([page], headers={"content-length": str(len(page))})
        sidecar = stack.enter_context(closing(Sidecar({"pools": [pool(*servers)]})))
        cores = _cores_at_rest(sidecar)
        assert sidecar.metric("extproc_endpoint_load_known") == pods
        return cores


def _replica_costs(tokens: int, chunks: int) -> tuple[float, float]:
    """A real replica's CPU seconds for a request of its own, and for one of a peer that is half busy."""
    with ExitStack() as stack:
        valkey = stack.enter_context(closing(Valkey()))
        pod = stack.enter_context(closing(Pod(token_seconds=0.005)))
        replica = stack.enter_context(closing(Up({"pools": [pool(pod)]}, "--valkey", valkey.url)))
        at_rest = _cores_at_rest(replica)

        def ask(number: int) -> None:
            body = chat(_prompt(number, tokens).decode(), stream=bool(chunks), max_tokens=chunks or 1)
            replica.http.post("/v1/chat/completions", json=body).raise_for_status()

        def seconds_each(count: int, work: Callable[[], object]) -> float:
            used, elapsed = _cpu_seconds(replica, work)
            return (used - at_rest * elapsed) / count

        count = 64 if chunks else 1500
        with ThreadPoolExecutor(16) as threads:
            own = seconds_each(count, lambda: list(threads.map(ask, range(count))))
        count = round(MEASURE_SECONDS * max(0.5 / own, MIN_PEER_RATE))
        others = seconds_each(count, partial(_act_as_peer, valkey.url, count, tokens, bool(chunks)))
        assert replica.metric("extproc_peers_in_step") == 1
        return own, others


def _act_as_peer(url: str, count: int, tokens: int, stream: bool) -> None:
    """Sends the production code's messages for `count` requests, batched as a replica batches them."""
    rig = Replica("peer", "abcdefgh", time.monotonic)
    replicator = rig.replicator
    cluster = Cluster(url)
    open_leases = deque(rig.place() for _ in range(20))
    steps = deque(
        step for number in range(count) for step in ((number, "place"), (0, "start"), (0, "finish"))
    )
    began = sent_at = time.monotonic()
    while steps or replicator.has_backlog:
        while steps and 3 * count - len(steps) <= 3 * count * (time.monotonic() - began) / MEASURE_SECONDS:
            number, step = steps.popleft()
            if step == "place":
                open_leases.append(rig.place(_prompt(number, tokens), stream=stream))
            elif step == "finish":
                open_leases.popleft().release(outcome(output=300, duration=3))
            elif stream:
                open_leases[-1].first_token()
        while replicator.has_backlog or time.monotonic() - sent_at > HEARTBEAT_SECONDS:
            in_background(cluster.client.publish(cluster.channel(TOPIC), replicator.next_message()))
            sent_at = time.monotonic()
        time.sleep(BATCH_SECONDS)
    in_background(cluster.close())
