"""`pagetide simulate --compare` for each trace and startup time, and the policy without Pagetide's router."""

from collections.abc import Iterator
from pathlib import Path

from pagetide_operator.simulator.comparison import (
    ResultRow,
    run_comparison,
    select_best_peers,
    select_smallest_fixed,
)
from pagetide_operator.simulator.inputs import L4, build_default_spec, load_trace
from pagetide_operator.simulator.routers import LeastLoadedRouter, PagetideRouter
from pagetide_operator.simulator.scenario import Scenario
from pagetide_operator.simulator.simulation import PagetideAutoscaler, SimulationResult, run_simulation

SLO_SECONDS = 5
COLUMNS = (
    "Traffic",
    "Startup",
    "Pagetide",
    "Best peer",
    "Violation ratio",
    "Without our router",
    "Cost vs. fixed",
)


def generate_table_lines(
    sources: list[str], startup_times: list[float], multiplier: float, seed: int
) -> Iterator[str]:
    yield _format_row(*COLUMNS)
    yield "|---" * len(COLUMNS) + "|"
    spec = build_default_spec(SLO_SECONDS)
    for source in sources:
        trace = load_trace(source, multiplier, seed)
        for startup_seconds in startup_times:
            scenario = Scenario(trace, L4.to_hardware(spec), spec, startup_seconds, SLO_SECONDS)
            result = run_simulation(PagetideAutoscaler(scenario), PagetideRouter)
            pagetide = ResultRow.from_result("pagetide", "", result)
            others = run_comparison(scenario, pagetide)
            best = next(iter(select_best_peers(pagetide, others)), None)
            fixed = select_smallest_fixed(pagetide, others)
            yield _format_row(
                Path(source).stem,
                f"{startup_seconds:g} s",
                _format_result(pagetide),
                f"{best.policy} {_format_result(best)}" if best else "none as cheap",
                f"{pagetide.slo_miss / best.slo_miss:.2f}" if best and best.slo_miss else "-",
                _format_result(run_simulation(PagetideAutoscaler(scenario), LeastLoadedRouter)),
                f"{pagetide.replica_hours / fixed.replica_hours:.0%}" if fixed else "-",
            )


def _format_result(result: ResultRow | SimulationResult) -> str:
    return f"{result.replica_hours:.2f} h, {result.slo_miss:.2%}, {result.ttft_p99:.1f} s"


def _format_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
