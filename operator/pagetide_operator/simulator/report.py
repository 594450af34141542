"""Formats simulation results as a table, JSON or a plot."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from pagetide_operator.simulator.comparison import ResultRow, select_best_peers, select_smallest_fixed
from pagetide_operator.simulator.scenario import Scenario
from pagetide_operator.simulator.simulation import SimulationResult

_NUM_HISTOGRAM_BINS = 240


def format_json(rows: Sequence[ResultRow]) -> str:
    """JSON has no infinity, so it is written as 1e999, which parsers overflow to infinity."""
    objects = [json.dumps(row._asdict()).replace("Infinity", "1e999") for row in rows]
    return "[\n  " + ",\n  ".join(objects) + "\n]"


def print_table(
    scenario: Scenario, result: SimulationResult, pagetide: ResultRow, others: list[ResultRow]
) -> None:
    console, bounds = Console(markup=False, highlight=False), scenario.spec.autoscaling
    console.print(
        f"Simulated: {len(scenario.trace):,} requests in {scenario.duration / 60:,.1f} minutes, "
        f"{bounds.min_replicas} to {bounds.max_replicas} replicas "
        f"that start in {scenario.startup_seconds:g} s.\n"
        f"An SLO violation is a time to first token (TTFT) over {scenario.slo_seconds:g} s. "
        f"Pagetide's median TTFT is {result.ttft_p50:.2f} s.",
        soft_wrap=True,
    )
    console.print(_describe_pod_counts(result, bounds.max_replicas), soft_wrap=True)
    if num_too_long := len(scenario.trace) - len(scenario.accepted):
        console.print(f"{num_too_long:,} requests are too long for a replica, and count as SLO violations.")
    if num_rejected := result.num_rejected - num_too_long:
        console.print(f"Pagetide's router rejected {num_rejected:,} requests, which count as SLO violations.")

    table = Table("Policy", "Setting", box=box.SIMPLE_HEAD)
    for heading in "Replica-hours", "SLO violations", "TTFT p99":
        table.add_column(heading, justify="right")
    smallest_fixed = select_smallest_fixed(pagetide, others)
    sections = {
        "": [pagetide],
        "Tuned, at no more cost": select_best_peers(pagetide, others),
        "Default settings": [row for row in others if row.default],
        "Fixed, no more violations": [smallest_fixed] if smallest_fixed else [],
    }
    for title, rows in sections.items():
        if title and rows:
            table.add_row("", title, style="bold")
        for row in rows:
            p99 = f"{row.ttft_p99:,.1f} s" if row.ttft_p99 < math.inf else "inf"
            table.add_row(row.policy, row.setting, f"{row.replica_hours:,.2f}", f"{row.slo_miss:.2%}", p99)
        table.add_section()
    console.print(table)


def _count_pods_over_time(result: SimulationResult) -> tuple[np.ndarray, np.ndarray]:
    """Returns a step function: the pod count in each interval, and the intervals' edges in seconds."""
    created, terminated = np.sort(result.pod_lifetimes, axis=0).T
    edges = np.union1d(result.pod_lifetimes, [0])
    return created.searchsorted(edges[:-1], "right") - terminated.searchsorted(edges[:-1], "right"), edges


def _describe_pod_counts(result: SimulationResult, max_replicas: int) -> str:
    pod_counts, edges = _count_pods_over_time(result)
    text = f"The pool peaks at {pod_counts.max(initial=0)} pods"
    if seconds_at_limit := np.diff(edges)[pod_counts >= max_replicas].sum():
        text += f", and is at maxReplicas for {seconds_at_limit / 60:,.1f} minutes"
    return f"{text}."


def plot_run(path: Path, scenario: Scenario, result: SimulationResult) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(11, 7), layout="constrained")
    rate_axes, replica_axes, ttft_axes = figure.subplots(3, 1, sharex=True)
    arrivals, end = scenario.requests["arrival"] / 60, max(scenario.duration, 1) / 60
    request_counts, edges = np.histogram(arrivals, _NUM_HISTOGRAM_BINS, (0, end))
    rate_axes.stairs(request_counts / np.diff(edges) / 60, edges, fill=True)
    rate_axes.set(ylabel="Requests per second", title="Simulated")

    pod_counts, edges = _count_pods_over_time(result)
    replica_axes.stairs(pod_counts, edges / 60, fill=True, color="C2")
    replica_axes.set(ylabel="Billed replicas")

    is_violation = result.ttfts > scenario.slo_seconds
    for mask, color in (~is_violation, "C0"), (is_violation, "C3"):
        ttft_axes.plot(arrivals[mask], result.ttfts[mask], ".", color=color, ms=2, rasterized=True)
    ttft_axes.axhline(scenario.slo_seconds, color="C3", linewidth=1)
    ttft_axes.set(xlabel="Minutes", ylabel="Time to first token (s)", yscale="log")
    figure.savefig(path, dpi=100)


def plot_comparison(path: Path, scenario: Scenario, pagetide: ResultRow, others: list[ResultRow]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for policy in dict.fromkeys(row.policy for row in others):
        points = [(row.replica_hours, row.slo_miss) for row in others if row.policy == policy]
        axes.plot(*zip(*points, strict=True), "k.-" if policy == "fixed" else ".", label=policy, alpha=0.7)
    axes.plot(pagetide.replica_hours, pagetide.slo_miss, "*", color="purple", ms=16, label="pagetide")
    axes.set_yscale("symlog", linthresh=0.001, linscale=0.3)
    axes.set(
        title=f"Simulated, with a startup time of {scenario.startup_seconds:g} s. Each point is one setting",
        xlabel="Replica-hours",
        ylabel=f"SLO violations (TTFT over {scenario.slo_seconds:g} s)",
        xlim=(0, 2.5 * pagetide.replica_hours),
        ylim=(0, 1),
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)
