"""`make bench`."""

import argparse
import asyncio
import compileall
import resource
import statistics
from collections import defaultdict
from contextlib import ExitStack

import aiohttp
import uvloop

from bench.overhead import pods
from bench.overhead.subjects import (
    BASELINE,
    ENVOY,
    EXTERNAL,
    FLOOR,
    OURS,
    RUNNING_USAGE,
    SGLANG,
    External,
    Subject,
    background,
    start,
)
from bench.overhead.workloads import WORKLOADS, Client, Figures, Workload
from testkit.product import EXTPROC
from testkit.releases import NoSuchCommit, command_at, tree_at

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
MAX_BASELINE_RATIO = 1.05
MAX_RUNNING_USAGE_RATIO = 1.15
ROUNDS = 5
QUICK_ROUNDS = 3
# A figure's heading, and what it is multiplied by.
COLUMNS = {
    "cpu": ("own CPU µs", 1e6),
    "envoy_cpu": ("Envoy CPU µs", 1e6),
    "p50": ("p50 µs", 1e6),
    "p99": ("p99 µs", 1e6),
    "base_memory": ("MB at rest", 1e-6),
    "stream_memory": ("KB a stream", 1e-3),
    "stream_memory_later": ("KB 20 s later", 1e-3),
}

Rounds = dict[str, list[Figures]]  # by subject


async def measure(workload: Workload, name: str, subject: Subject) -> Figures:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(300)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        client = Client(
            http, subject, workload.model if name in (OURS, BASELINE, RUNNING_USAGE) else pods.MODEL
        )
        await client.send_all([client.body() for _ in range(200)], 4)
        await asyncio.sleep(0.2)
        return await workload.run(client)


def run(key: str, options: argparse.Namespace, external: External | None) -> Rounds:
    workload = WORKLOADS[key]
    rounds: Rounds = defaultdict(list)
    with ExitStack() as stack:
        addresses = pods.addresses(workload.pods, options.pod_port)
        subjects = []
        for name in options.subjects:
            command = command_at(options.baseline) if name == BASELINE else EXTPROC
            subjects.append((name, stack.enter_context(start(name, addresses, external, command))))
        # In turns, back and forth, so that a busy moment or a drift falls on every subject alike.
        for _ in range(1 if workload.once else options.rounds):
            for name, subject in subjects:
                rounds[name].append(uvloop.run(measure(workload, name, subject)))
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

    figure, base, limit = TARGETS[key]
    if OURS in rounds and (base is None or base in rounds):
        report_target(ratios(rounds, figure, base), base, limit)
    if OURS in rounds and RUNNING_USAGE in rounds:
        results = ratios(rounds, figure, OURS, RUNNING_USAGE)
        report_target(results, f"{OURS}, with running usage", MAX_RUNNING_USAGE_RATIO)


def report_target(results: list[float], base: str | None, limit: float) -> None:
    result = statistics.median(results)
    scale = f" × {base} (rounds: {results[0]:.2f} to {results[-1]:.2f})" if base else ""
    print(f"  {'met' if result <= limit else 'MISSED'}: {result:,.2f}{scale}; target {limit:,}", flush=True)


def report_against_baseline(commit: str, results: dict[str, Rounds]) -> None:
    print(f"\nToday's code over {commit}: the median of the rounds' ratios, and their range")
    for key, rounds in results.items():
        figure = TARGETS[key][0]
        each = ratios(rounds, figure, BASELINE)
        ratio = statistics.median(each)
        spread = f"{each[0]:.2f} to {each[-1]:.2f}" if len(each) > 1 else "one round"
        verdict = "" if ratio <= MAX_BASELINE_RATIO else f"  WORSE than {MAX_BASELINE_RATIO}"
        print(f"  {WORKLOADS[key].title:34}{COLUMNS[figure][0]:15}{ratio:6.2f} × ({spread}){verdict}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    everyone = [ENVOY, FLOOR, SGLANG, OURS]
    parser.add_argument("--subjects", nargs="+", choices=[*everyone, RUNNING_USAGE])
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
    print(f"Simulated pods. CPU is for each chunk, request or idle second; latency is {latency}.")
    results = {}
    with background("bench.overhead.pods", max(each.pods for each in WORKLOADS.values()), options.pod_port):
        for key in options.workloads:
            results[key] = run(key, options, external)
            report(key, results[key])
    if options.baseline:
        report_against_baseline(options.baseline, results)


main()
