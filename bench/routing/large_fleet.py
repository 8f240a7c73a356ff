"""What a sidecar pays to follow 500 simulated vLLM pods with 500 adapters each."""

import json
import os
import time
from contextlib import ExitStack, closing

import psutil

from extproc.fleet.probes import MODELS_INTERVAL_SECONDS
from testkit.pods import Pod, json_reply
from testkit.product import Sidecar, pool
from testkit.programs import ROOT
from testkit.waiting import wait_for

PODS = 500
ADAPTERS = 500
MAX_START_SECONDS = 8
MAX_MEGABYTES = 200
MAX_CHANGE_SECONDS = 1

_CAPTURES = ROOT / "tests/data/captures/vllm"


def print_figures() -> bool:
    """Says whether every target was met."""
    metrics = json_reply((_CAPTURES / "metrics-idle.txt").read_bytes())
    with ExitStack() as stack:
        pods = [stack.enter_context(closing(Pod())) for _ in range(PODS)]
        _list_adapters(pods, ADAPTERS)
        for pod in pods:
            pod.pages["/metrics"] = metrics
        sidecar = stack.enter_context(closing(Sidecar({"pools": [pool(*pods)]}, wait=False)))
        process = psutil.Process(sidecar.process.pid)
        wait_for(lambda: all(map(_listings, pods)), 600, "every pod to be probed")
        sidecar.wait_until_ready()
        start = sum(process.cpu_times()[:2])
        at_rest, seconds = _one_round(process, pods)
        _list_adapters(pods, ADAPTERS + 1)
        changing, longer = _one_round(process, pods)
        change = changing - at_rest * longer / seconds
        megabytes = process.memory_info().rss / 1e6
    print(f"\n{PODS} pods with {ADAPTERS} adapters each, at load average {os.getloadavg()[0]:.1f}\n")
    print(f"Until ready: {start:.1f} CPU s (target {MAX_START_SECONDS})")
    print(f"Memory: {megabytes:.0f} MB (target {MAX_MEGABYTES}). At rest: {at_rest / seconds:.2f} cores")
    print(f"One more adapter on every pod: {change:.2f} CPU s more (target {MAX_CHANGE_SECONDS})")
    return start < MAX_START_SECONDS and megabytes < MAX_MEGABYTES and change < MAX_CHANGE_SECONDS


def _list_adapters(pods: list[Pod], count: int) -> None:
    """Each pod has them in an order of its own, and with its own time."""
    [base] = json.loads((_CAPTURES / "models.json").read_bytes())["data"]
    adapter = base | {"parent": base["id"], "max_model_len": None}
    cards = [json.dumps(adapter | {"id": f"adapter-{at}", "root": f"/loras/{at}"}) for at in range(count)]
    for at, pod in enumerate(pods):
        page = '{"data": [' + ",".join([json.dumps(base), *cards[at:], *cards[:at]]) + "]}"
        pod.pages["/v1/models"] = json_reply(page.replace(str(base["created"]), str(at)).encode())


def _listings(pod: Pod) -> int:
    return sum(probe.path == "/v1/models" for probe in pod.probes)


def _one_round(process: psutil.Process, pods: list[Pod]) -> tuple[float, float]:
    """The CPU seconds and the seconds until every pod's list has been read again."""
    for pod in pods:
        pod.probes.clear()
    before = sum(process.cpu_times()[:2])
    began = time.monotonic()
    time.sleep(MODELS_INTERVAL_SECONDS)
    wait_for(lambda: all(map(_listings, pods)), 600, "every list to be read")
    return sum(process.cpu_times()[:2]) - before, time.monotonic() - began
