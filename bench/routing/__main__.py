"""Compares routing policies against modelled pods. Exits with 1 if a target is missed."""

import argparse
import sys
from pathlib import Path

from bench.routing import agents, compare, costs, large_fleet, replay, topologies
from testkit.simulation.workloads import conversation, shared_prefixes

PARTS = ("table", "chart", "pairs", "ranks", "agents", "costs", "large-fleet", "replay", "agents-replay")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.routing", description=__doc__)
    parser.add_argument("--trace", type=Path, help="a Mooncake trace: JSON lines with `hash_ids`")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    # Weights and thresholds were chosen on seeds 101 to 103.
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4])
    parser.add_argument("--chart", type=Path, default=Path("bench/results/routing.png"))
    parser.add_argument("--routers", nargs="+", choices=replay.ROUTERS, default=list(replay.ROUTERS))
    parser.add_argument("--speed", type=float, default=2.5, help="how much faster than life the replay runs")
    options = parser.parse_args()
    if options.speed <= 0:
        parser.error("--speed must be above 0")
    try:
        traced = options.trace and conversation(options.trace, options.seeds[0], compare.TRACE_RATE)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.trace} is not a Mooncake trace: {error!r}")

    makers, met = compare.workloads(options.trace), []
    if "table" in options.only:
        met.append(compare.print_table(makers, options.seeds))
    if "chart" in options.only:
        name, maker = next(iter(makers.items()))
        compare.draw_chart(name, maker, options.seeds[:2], options.chart)
    if "pairs" in options.only:
        met.append(topologies.print_pairs(options.seeds))
    if "ranks" in options.only:
        met.append(topologies.print_ranks(options.seeds))
    if "large-fleet" in options.only:
        met.append(large_fleet.print_figures())
    if "agents" in options.only:
        met.append(agents.print_table(options.seeds))
    if "costs" in options.only:
        met.append(costs.print_figures())
    if "replay" in options.only:
        workload = traced or shared_prefixes(options.seeds[0])
        met.append(replay.print_table(workload, options.routers, options.speed, has_targets=bool(traced)))
    if "agents-replay" in options.only:
        met.append(agents.print_replay(options.seeds[0]))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
