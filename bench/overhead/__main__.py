"""`make bench`."""

import argparse
import asyncio
import compileall
import resource
import statistics
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple

import aiohttp
import uvloop

from bench.overhead import pods
from bench.overhead.subjects import (
    AGEING,
    BASELINE,
    ENVOY,
    EXTERNAL,
    FLOOR,
    LARGER_CHUNKS,
    NGHTTP2,
    OURS,
    RUNNING_USAGE,
    SETTINGS,
    SGLANG,
    External,
    Subject,
    background,
    start,
)
from bench.overhead.workloads import WORKLOADS, Client, Figures, Workload
from testkit.product import EXTPROC
from testkit.releases import NoSuchCommit, command_at, tree_at


class Target(NamedTuple):
    """The most that a subject's figure may be, over that of `base` if there is one."""

    workload: str
    subject: str
    figure: str
    base: str | None
    limit: float


TARGETS = (
    Target("chunk", OURS, "cpu", FLOOR, 1.2),
    Target("injected", OURS, "cpu", FLOOR, 1.2),
    Target("alias", OURS, "cpu", FLOOR, 1.4),
    *(Target(workload, RUNNING_USAGE, "cpu", OURS, 1.15) for workload in ("chunk", "injected", "alias")),
    Target("fast", NGHTTP2, "cpu", SGLANG, 0.7),
    Target("fast", LARGER_CHUNKS, "all_cpu", SGLANG, 0.5),
    Target("fast", LARGER_CHUNKS, "cpu", BASELINE, 0.1),
    Target("small", OURS, "cpu", FLOOR, 1.6),
    Target("small", NGHTTP2, "cpu", BASELINE, 0.3),
    Target("large", OURS, "cpu", SGLANG, 1.5),
    Target("large", NGHTTP2, "cpu", SGLANG, 1),
    *(Target("largest", subject, "stall", None, 0.05) for subject in (OURS, NGHTTP2)),
    Target("idle", OURS, "cpu", None, 0.1),
    Target("streams", OURS, "stream_memory_later", None, 50_000),
)
MAX_BASELINE_RATIO = 1.05
ROUNDS = 5
QUICK_ROUNDS = 3
# A figure's heading, and what it is multiplied by.
COLUMNS = {
    "cpu": ("own CPU µs", 1e6),
    "envoy_cpu": ("Envoy CPU µs", 1e6),
    "all_cpu": ("together µs", 1e6),
    "stall": ("longest gap ms", 1e3),
    "own_stall": ("own part ms", 1e3),
    "envoy_stall": ("Envoy's ms", 1e3),
    "p50": ("p50 µs", 1e6),
    "p99": ("p99 µs", 1e6),
    "base_memory": ("MB at rest", 1e-6),
    "stream_memory": ("KB a stream", 1e-3),
    "stream_memory_later": ("KB 20 s later", 1e-3),
}

Rounds = dict[str, list[Figures]]  # by subject


async def measure(workload: Workload, name: str, subject: Subject, warm_up_requests: int) -> Figures:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(300)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        client = Client(http, subject, workload.model if name in SETTINGS else pods.MODEL)
        await client.send_all([client.body() for _ in range(warm_up_requests)], 4)
        await asyncio.sleep(0.2)
        return await workload.run(client)


def run(key: str, options: argparse.Namespace, external: External | None) -> Rounds:
    workload = WORKLOADS[key]
    rounds: Rounds = defaultdict(list)
    with ExitStack() as stack:
        addresses = pods.addresses(workload.pods, options.pod_port)
        subjects = []
        for name in options.subjects:
            if name in workload.leaves_out:
                continue
            command = command_at(options.baseline) if name == BASELINE else EXTPROC
            subjects.append((name, stack.enter_context(start(name, addresses, external, command))))
        # In turns, back and forth, so that a busy moment or a drift falls on every subject alike.
        for number in range(1 if workload.once else options.rounds * workload.repeats):
            for name, subject in subjects:
                rounds[name].append(uvloop.run(measure(workload, name, subject, 20 if number else 300)))
            subjects.reverse()
    return rounds


def ratios(rounds: Rounds, figure: str, base: str | None, subject: str = OURS) -> list[float]:
    """A subject's figure over that of `base` in each round, ascending. With no base, the figure itself."""
    divisors = [each[figure] for each in rounds[base]] if base else [1] * len(rounds[subject])
    return sorted(ours[figure] / divisor for ours, divisor in zip(rounds[subject], divisors, strict=True))


def report(key: str, rounds: Rounds) -> None:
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

    for target in TARGETS:
        if target.workload == key and target.subject in rounds and target.base in (None, *rounds):
            report_target(target, ratios(rounds, target.figure, target.base, target.subject))


def report_target(target: Target, results: list[float]) -> None:
    result = statistics.median(results)
    verdict = "met" if result <= target.limit else "MISSED"
    scale = f" × {target.base} (rounds: {results[0]:.2f} to {results[-1]:.2f})" if target.base else ""
    text = f"{target.subject}'s {target.figure} is {result:,.3f}{scale}; target {target.limit:,}"
    print(f"  {verdict}: {text}", flush=True)


def report_against_baseline(commit: str, results: dict[str, Rounds]) -> None:
    print(f"\nToday's code over {commit}: the median of the rounds' ratios, and their range")
    for key, rounds in results.items():
        figure = next(target.figure for target in TARGETS if target.workload == key)
        each = ratios(rounds, figure, BASELINE)
        ratio = statistics.median(each)
        spread = f"{each[0]:.2f} to {each[-1]:.2f}" if len(each) > 1 else "one round"
        verdict = "" if ratio <= MAX_BASELINE_RATIO else f"  WORSE than {MAX_BASELINE_RATIO}"
        print(f"  {WORKLOADS[key].title:34}{COLUMNS[figure][0]:15}{ratio:6.2f} × ({spread}){verdict}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    everyone = [ENVOY, FLOOR, SGLANG, OURS, NGHTTP2, LARGER_CHUNKS]
    parser.add_argument("--subjects", nargs="+", choices=[*everyone, RUNNING_USAGE, AGEING])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--baseline", metavar="COMMIT", help="also measure this commit, and compare each row")
    parser.add_argument(
        "--quick", action="store_true", help=f"{QUICK_ROUNDS} rounds, beside only the baseline or the floor"
    )
    parser.add_argument("--pod-port", type=int, default=21000, help="pods are 127.0.1.1, 127.0.1.2 ... on it")
    parser.add_argument("--external", metavar="HOST:PORT", help="another ext_proc server to measure")
    parser.add_argument("--external-pid", type=int)
    parser.add_argument("--external-full-duplex", action="store_true", help="it needs full-duplex body modes")
    options = parser.parse_args()

    if options.rounds is None:
        options.rounds = QUICK_ROUNDS if options.quick else ROUNDS
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if options.subjects is None:
        few = [OURS] if options.baseline else [FLOOR, OURS]
        options.subjects = few if options.quick else everyone
    if options.baseline:
        if OURS not in options.subjects:
            parser.error(f"--baseline needs {OURS} among the subjects")
        try:
            # Compiling on import would count in the baseline's memory.
            compileall.compile_dir(tree_at(options.baseline) / "extproc", quiet=1)
        except NoSuchCommit as error:
            parser.error(str(error))
        options.subjects.append(BASELINE)
    if options.external:
        if not options.external_pid:
            parser.error("--external needs --external-pid")
        options.subjects.append(EXTERNAL)
    return options


def main() -> None:
    options = parse_options()
    external = None
    if options.external:
        external = External(options.external, options.external_pid, options.external_full_duplex)

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    latency = "over Envoy alone's" if ENVOY in options.subjects else "the whole request's"
    print(f"Simulated pods. CPU is for each token, request or idle second; latency is {latency}.")
    results = {}
    with background("bench.overhead.pods", max(each.pods for each in WORKLOADS.values()), options.pod_port):
        for key in options.workloads:
            results[key] = run(key, options, external)
            report(key, results[key])
    if options.baseline:
        report_against_baseline(options.baseline, results)


main()
