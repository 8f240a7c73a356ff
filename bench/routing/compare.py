"""Every policy on every workload, in virtual time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from extproc.telemetry import configure_logs
from testkit.simulation.playback import Result, Simulation
from testkit.simulation.policies import OURS, POLICIES
from testkit.simulation.workloads import GENERATED, Workload, conversation

TRACE = "conversation trace"
TRACE_RATE = 3
LOADS = (0.25, 0.5, 0.75, 1, 1.25)
TOLERANCE, TOLERANCE_SECONDS = 1.05, 0.01

Maker = Callable[[int, float], Workload]


def workloads(trace: Path | None) -> dict[str, Maker]:
    return ({TRACE: partial(_from_trace, trace)} if trace else {}) | GENERATED


def print_table(makers: dict[str, Maker], seeds: Sequence[int]) -> bool:
    """Says whether every target was met."""
    print(f"Mean seconds to first token / to the end, over seeds {list(seeds)}. The pods are modelled.\n")
    print("| Workload |", " | ".join(POLICIES), "| Against the best rival |")
    print("|---" * (len(POLICIES) + 2) + "|")
    all_met, rows = True, {}
    for name, maker in makers.items():
        row = rows[name] = _compare(maker, seeds, 1)
        ours, rivals = row[OURS], [result for policy, result in row.items() if policy != OURS]
        pairs = [
            (ours.first_token, min(rival.first_token for rival in rivals)),
            (ours.end_to_end, min(rival.end_to_end for rival in rivals)),
        ]
        met = all(mine <= max(best * TOLERANCE, best + TOLERANCE_SECONDS) for mine, best in pairs)
        cells = " | ".join(f"{each.first_token:.3f} / {each.end_to_end:.1f}" for each in row.values())
        ratios = " / ".join(f"{mine / best:.2f}" for mine, best in pairs)
        print(f"| {name} | {cells} | {ratios}{'' if met else ' MISSED'} |", flush=True)
        all_met &= met
    if TRACE in rows:
        all_met &= report_ratio("llm-d default", rows[TRACE][OURS], rows[TRACE]["llm-d default"], 0.70)
    return all_met


def report_ratio(rival: str, ours: Result, theirs: Result, target: float) -> bool:
    first_token, end_to_end = ours.first_token / theirs.first_token, ours.end_to_end / theirs.end_to_end
    met = first_token <= target and end_to_end <= 1
    print(
        f"\nOn the trace, against {rival}: first token {first_token:.2f} (target {target:.2f}), "
        f"end to end {end_to_end:.2f} (target 1.00){'' if met else ' MISSED'}"
    )
    return met


def draw_chart(name: str, maker: Maker, seeds: Sequence[int], path: Path) -> None:
    from matplotlib.figure import Figure  # only the chart needs `make bench-setup`
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    rows = [_compare(maker, seeds, load) for load in LOADS]
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Latency against load: {name}, modelled pods")
    titles = {"first_token": "Mean time to first token (s)", "end_to_end": "Mean end-to-end time (s)"}
    for axes, (measure, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for policy in POLICIES:
            style = {"color": "black", "linewidth": 2.5} if policy == OURS else {"linewidth": 1.2}
            values = [getattr(row[policy], measure) for row in rows]
            axes.plot(LOADS, values, marker="o", markersize=3, label=policy, **style)
        axes.set(
            xlabel="Request rate, as a multiple of the table's", ylabel=title, yscale="log", xticks=LOADS
        )
        axes.yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)),
            major_formatter=FormatStrFormatter("%g"),
            minor_formatter=NullFormatter(),
        )
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"\nThe chart is in {path}")


def _compare(maker: Maker, seeds: Sequence[int], load: float) -> dict[str, Result]:
    with ProcessPoolExecutor(initializer=configure_logs, initargs=("error",)) as workers:
        runs = list(workers.map(partial(_run_all, maker, load), seeds))
    return {policy: Result.mean([run[policy] for run in runs]) for policy in POLICIES}


def _run_all(maker: Maker, load: float, seed: int) -> dict[str, Result]:
    workload = maker(seed, load)
    return {name: Simulation(workload, policy, seed).run() for name, policy in POLICIES.items()}


def _from_trace(trace: Path, seed: int, load: float) -> Workload:
    return conversation(trace, seed, TRACE_RATE * load)
