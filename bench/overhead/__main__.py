"""`make bench`."""

import argparse
import asyncio
import resource
import statistics
from collections import defaultdict
from contextlib import ExitStack

import aiohttp
import uvloop

from bench.overhead import pods
from bench.overhead.subjects import ENVOY, EXTERNAL, FLOOR, OURS, SGLANG, External, Subject, background, start
from bench.overhead.workloads import WORKLOADS, Client, Figures, Workload

# For each workload: the figure, whose it is divided by, and the most it may be.
TARGETS = {
    "chunk": ("cpu", FLOOR, 1.2),
    "injected": ("cpu", FLOOR, 1.2),
    "alias": ("cpu", FLOOR, 1.4),
    "small": ("cpu", FLOOR, 1.6),
    "large": ("cpu", SGLANG, 1.5),
    "idle": ("cpu", None, 0.1),
    "streams": ("stream_memory_later", None, 50_000),
}
# A figure's heading, and what it is multiplied by.
COLUMNS = {
    "cpu": ("own CPU µs", 1e6),
    "envoy_cpu": ("Envoy CPU µs", 1e6),
    "p50": ("added p50 µs", 1e6),
    "p99": ("added p99 µs", 1e6),
    "base_memory": ("MB at rest", 1e-6),
    "stream_memory": ("KB a stream", 1e-3),
    "stream_memory_later": ("KB 20 s later", 1e-3),
}


async def measure(workload: Workload, name: str, subject: Subject) -> Figures:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(300)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        client = Client(http, subject, workload.model if name == OURS else pods.MODEL)
        await client.send_all([client.body() for _ in range(200)], 4)
        await asyncio.sleep(0.2)
        return await workload.run(client)


def run(key: str, options: argparse.Namespace, external: External | None) -> None:
    workload = WORKLOADS[key]
    rounds: dict[str, list[Figures]] = defaultdict(list)
    with ExitStack() as stack:
        addresses = pods.addresses(workload.pods, options.pod_port)
        subjects = {name: stack.enter_context(start(name, addresses, external)) for name in options.subjects}
        # In turns, so that a busy moment on the machine falls on every subject alike.
        for _ in range(1 if workload.once else options.rounds):
            for name, subject in subjects.items():
                rounds[name].append(uvloop.run(measure(workload, name, subject)))
    report(key, rounds)


def report(key: str, rounds: dict[str, list[Figures]]) -> None:
    medians = {
        name: {figure: statistics.median(each[figure] for each in runs) for figure in runs[0]}
        for name, runs in rounds.items()
    }
    figures = [figure for figure in COLUMNS if any(figure in each for each in medians.values())]
    print(f"\n{WORKLOADS[key].title:34}" + "".join(f"{COLUMNS[figure][0]:>15}" for figure in figures))
    for name, values in medians.items():
        added = {
            each: values[each] - medians.get(ENVOY, {}).get(each, 0)
            for each in values.keys() & {"p50", "p99"}
        }
        cells = (
            f"{(values | added)[each] * COLUMNS[each][1]:,.0f}" if each in values else "" for each in figures
        )
        print(f"  {name:32}" + "".join(f"{cell:>15}" for cell in cells))

    figure, base, limit = TARGETS[key]
    if OURS in rounds and (base is None or base in rounds):
        divisors = [each[figure] for each in rounds[base]] if base else [1] * len(rounds[OURS])
        results = sorted(ours[figure] / divisor for ours, divisor in zip(rounds[OURS], divisors, strict=True))
        result = statistics.median(results)
        scale = f" × {base} (rounds: {results[0]:.2f} to {results[-1]:.2f})" if base else ""
        print(
            f"  {'met' if result <= limit else 'MISSED'}: {result:,.2f}{scale}; target {limit:,}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    everyone = [ENVOY, FLOOR, OURS, SGLANG]
    parser.add_argument("--subjects", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pod-port", type=int, default=21000, help="pods are 127.0.1.1, 127.0.1.2 ... on it")
    parser.add_argument("--external", metavar="HOST:PORT", help="another ext_proc server to measure")
    parser.add_argument("--external-pid", type=int)
    parser.add_argument("--external-full-duplex", action="store_true", help="it needs full-duplex body modes")
    options = parser.parse_args()
    external = None
    if options.external:
        if not options.external_pid:
            parser.error("--external needs --external-pid")
        external = External(options.external, options.external_pid, options.external_full_duplex)
        options.subjects.append(EXTERNAL)

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("Simulated pods. CPU is for each chunk, request or idle second; latency is over Envoy alone's.")
    with background("bench.overhead.pods", max(each.pods for each in WORKLOADS.values()), options.pod_port):
        for key in options.workloads:
            run(key, options, external)


main()
