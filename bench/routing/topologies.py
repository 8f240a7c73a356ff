"""Prefillers apart from decoders, and data-parallel ranks, in virtual time."""

import statistics
from collections.abc import Sequence

from testkit.simulation import pairs, workloads
from testkit.simulation.playback import Result, Simulation
from testkit.simulation.policies import Production
from testkit.simulation.ranks import OnePod, OnePodUnsteered

MAX_RATIO = 1.05
MIN_SHARE_OF_HITS = 0.95
PAIR_ROWS = (("long prompts", 1), ("short prompts", 1), ("mixed", 1), ("long prompts", 2), ("mixed", 2))


def print_pairs(seeds: Sequence[int]) -> bool:
    """Says whether `cheaper` was within 5% of the best other rule on both measures, on every row."""
    print("\nMean milliseconds to the first token / for each later token\n")
    print("| Workload | " + " | ".join(pairs.RULES) + " | Against the best of each |")
    print("|---" * (len(pairs.RULES) + 2) + "|")
    met = True
    for name, load in PAIR_ROWS:
        ours, *others = cells = [_times(name, load, rule, seeds) for rule in pairs.RULES]
        ratios = [ours[at] / min(other[at] for other in others) for at in (0, 1)]
        met &= max(ratios) <= MAX_RATIO
        times = " | ".join(f"{first * 1000:,.0f} / {each * 1000:.2f}" for first, each in cells)
        label = name if load == 1 else f"{name}, {load} × the load"
        print(f"| {label} | {times} | {ratios[0]:.2f} / {ratios[1]:.2f} |", flush=True)
    return met


def print_ranks(seeds: Sequence[int]) -> bool:
    """Says whether one pod of 8 ranks had 95% of the cache hits of 8 pods."""
    print("\nShare of prompt tokens found in a cache\n")
    print("| Workload | 8 pods | 8 ranks, picked | 8 ranks, left to the pod |\n|---|---|---|---|")
    met = True
    for name in ("shared prefixes", "agents"):
        hits = [
            Result.mean(
                [Simulation(workloads.GENERATED[name](seed, 1), policy, seed).run() for seed in seeds]
            ).cache_hits
            for policy in (Production, OnePod, OnePodUnsteered)
        ]
        met &= hits[1] >= MIN_SHARE_OF_HITS * hits[0]
        print(f"| {name} | " + " | ".join(f"{each:.1%}" for each in hits) + " |", flush=True)
    return met


def _times(name: str, load: float, rule: str, seeds: Sequence[int]) -> tuple[float, float]:
    first_tokens = []
    per_token = []
    for seed in seeds:
        workload = pairs.WORKLOADS[name](seed, load)
        result = Simulation(workload, pairs.RULES[rule], seed).run()
        later_tokens = statistics.fmean(call.output_tokens - 1 for call in workload.calls)
        first_tokens.append(result.first_token)
        per_token.append((result.end_to_end - result.first_token) / later_tokens)
    return statistics.fmean(first_tokens), statistics.fmean(per_token)
