"""Prefillers apart from decoders, and data-parallel ranks, in virtual time."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

from testkit.simulation import pairs, workloads
from testkit.simulation.playback import Policy, Result, Simulation
from testkit.simulation.policies import Clock, Production
from testkit.simulation.ranks import OnePod, OnePodUnsteered

MAX_RATIO = 1.05
MIN_SHARE_OF_HITS = 0.95
PAIR_ROWS = (("long prompts", 1), ("short prompts", 1), ("mixed", 1), ("long prompts", 2), ("mixed", 2))
TRADE_OFF_WEIGHTS = (3, 6, 10, 15, 22, 33)

Times = tuple[float, float]  # mean seconds to the first token, and for each later one


def print_pairs(seeds: Sequence[int]) -> bool:
    """Says whether `cheaper` was within 5% of the best other rule on both measures, on every row."""
    print(f"\nMean milliseconds to the first token / for each later token, over seeds {list(seeds)}\n")
    print("| Workload | " + " | ".join(pairs.RULES) + " | Against the best of each |")
    print("|---" * (len(pairs.RULES) + 2) + "|")
    rivals = {}
    all_met = True
    for name, load in PAIR_ROWS:
        ours, *rivals[name, load] = cells = [_times(name, load, rule, seeds) for rule in pairs.RULES.values()]
        ratios = _against_best(ours, rivals[name, load])
        met = max(ratios) <= MAX_RATIO
        all_met &= met
        times = " | ".join(f"{first * 1000:,.0f} / {each * 1000:.2f}" for first, each in cells)
        label = name if load == 1 else f"{name}, {load} × the load"
        print(f"| {label} | {times} | {_shown(ratios)}{'' if met else ' MISSED'} |", flush=True)
    _print_trade_off({name: rivals[name, 1] for name in ("long prompts", "mixed")}, seeds)
    return all_met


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


def _print_trade_off(rivals: dict[str, list[Times]], seeds: Sequence[int]) -> None:
    print(
        "\nThe same ratios for a rule that knows every backlog and reply, by its weight on the first token\n"
    )
    print("| Workload | " + " | ".join(map(str, TRADE_OFF_WEIGHTS)) + " |")
    print("|---" * (len(TRADE_OFF_WEIGHTS) + 1) + "|")
    for name, others in rivals.items():
        rules = [partial(pairs.Informed, weight=weight) for weight in TRADE_OFF_WEIGHTS]
        cells = [_shown(_against_best(_times(name, 1, rule, seeds), others)) for rule in rules]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _against_best(ours: Times, others: Sequence[Times]) -> list[float]:
    return [ours[at] / min(other[at] for other in others) for at in (0, 1)]


def _shown(ratios: Sequence[float]) -> str:
    return " / ".join(f"{ratio:.2f}" for ratio in ratios)


def _times(name: str, load: float, rule: Callable[[Clock], Policy], seeds: Sequence[int]) -> Times:
    first_tokens = []
    per_token = []
    for seed in seeds:
        workload = pairs.WORKLOADS[name](seed, load)
        result = Simulation(workload, rule, seed).run()
        later_tokens = statistics.fmean(call.output_tokens - 1 for call in workload.calls)
        first_tokens.append(result.first_token)
        per_token.append((result.end_to_end - result.first_token) / later_tokens)
    return statistics.fmean(first_tokens), statistics.fmean(per_token)
