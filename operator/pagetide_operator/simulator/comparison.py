"""Simulates the peer autoscalers and fixed replica counts on one scenario, in parallel.

Each peer is tuned by a coarse sweep of its main parameter, then by bisection around Pagetide's cost.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from math import log, sqrt
from typing import Any, NamedTuple

import numpy as np

from pagetide.config.host import count_usable_cores
from pagetide_operator.simulator.peers import Hpa, Kpa, KubeAi, PeerAutoscaler, Wva
from pagetide_operator.simulator.routers import LeastLoadedRouter
from pagetide_operator.simulator.scenario import Scenario
from pagetide_operator.simulator.simulation import Autoscaler, SimulationResult, run_simulation

NUM_COARSE_RUNS, NUM_FINE_RUNS = 6, 14
FINE_COST_RATIO = 1.15  # The fine pass covers costs within this factor of Pagetide's.

_worker_scenario: Scenario  # Sent to each worker process once, not with each job.


class ResultRow(NamedTuple):
    """The fields are the keys of `--json`."""

    policy: str
    setting: str
    default: bool
    replica_hours: float
    slo_miss: float
    ttft_p99: float

    @classmethod
    def from_result(
        cls, policy: str, setting: str, result: SimulationResult, *, default: bool = False
    ) -> ResultRow:
        return cls(policy, setting, default, result.replica_hours, result.slo_miss, result.ttft_p99)


class ParameterSweep(NamedTuple):
    peer: type[PeerAutoscaler]
    parameter: str
    bounds: tuple[float, float]
    fixed_settings: Mapping[str, Any]


SWEEPS = [
    *(ParameterSweep(Hpa, "kv", (0.01, 0.95), {"window": window}) for window in (60, 300, 900)),
    *(ParameterSweep(Hpa, "queue", (0.05, 200), {"window": window}) for window in (60, 300, 900)),
    *(ParameterSweep(Hpa, "kv", (0.01, 0.95), {"queue": queue, "window": 300}) for queue in (2, 8, 32)),
    *(ParameterSweep(Kpa, "target", (0.25, 200), {"window": window}) for window in (20, 60, 180, 600)),
    *(
        ParameterSweep(Wva, "kv", (0.02, 1), {"up": up, "down": down})
        for up, down in ((0.85, 0.7), (1, 0.9), (1, 0.5))
    ),
    *(ParameterSweep(KubeAi, "target", (0.25, 200), {"window": window}) for window in (30, 120, 600)),
]
# HPA has no default target, so it gets the two defaults of an LLMService.
DEFAULT_SETTINGS: dict[type[PeerAutoscaler], dict[str, Any]] = {
    Hpa: {"kv": 0.8, "queue": 4, "window": 300},
    Kpa: {"target": 70, "window": 60},
    Wva: {"kv": 0.8, "up": 0.85, "down": 0.7},
    KubeAi: {"target": 100, "window": 600},
}
NUM_JOBS = len(SWEEPS) + 1


def run_comparison(
    scenario: Scenario, pagetide: ResultRow, on_job_done: Callable[[], object] = lambda: None
) -> list[ResultRow]:
    jobs = [
        partial(_run_defaults_and_fixed, pagetide),
        *(partial(_run_sweep, sweep, pagetide.replica_hours) for sweep in SWEEPS),
    ]
    rows: dict[tuple[str, str], ResultRow] = {}
    num_workers = min(count_usable_cores(), len(jobs))
    with ProcessPoolExecutor(num_workers, initializer=_init_worker, initargs=(scenario,)) as executor:
        for job_rows in executor.map(_run_job, jobs):
            rows |= {(row.policy, row.setting): row for row in job_rows}
            on_job_done()
    return list(rows.values())


def select_best_peers(pagetide: ResultRow, rows: list[ResultRow]) -> list[ResultRow]:
    """For each peer, the setting with the fewest SLO violations that costs no more than `pagetide`."""
    best: dict[str, ResultRow] = {}
    for row in sorted(rows, key=lambda row: (row.slo_miss, row.ttft_p99)):
        if row.policy != "fixed" and row.replica_hours <= pagetide.replica_hours:
            best.setdefault(row.policy, row)
    return list(best.values())


def select_smallest_fixed(pagetide: ResultRow, rows: list[ResultRow]) -> ResultRow | None:
    """The smallest fixed replica count with no more SLO violations than `pagetide`."""
    return next((row for row in rows if row.policy == "fixed" and row.slo_miss <= pagetide.slo_miss), None)


def _init_worker(scenario: Scenario) -> None:
    global _worker_scenario
    _worker_scenario = scenario


def _run_job(job: Callable[[Scenario], Iterable[ResultRow]]) -> list[ResultRow]:
    return list(job(_worker_scenario))


def _run_defaults_and_fixed(pagetide: ResultRow, scenario: Scenario) -> Iterator[ResultRow]:
    for peer, settings in DEFAULT_SETTINGS.items():
        yield _run_peer(scenario, peer, settings)
    bounds = scenario.spec.autoscaling
    for replicas in range(max(1, bounds.min_replicas), bounds.max_replicas + 1):
        result = run_simulation(Autoscaler(scenario, replicas), LeastLoadedRouter)
        yield ResultRow.from_result("fixed", f"replicas={replicas}", result)
        if result.slo_miss <= pagetide.slo_miss and result.replica_hours > 1.5 * pagetide.replica_hours:
            break


def _run_sweep(sweep: ParameterSweep, target_hours: float, scenario: Scenario) -> list[ResultRow]:
    def run_value(value: float) -> ResultRow:
        return _run_peer(scenario, sweep.peer, {sweep.parameter: value, **sweep.fixed_settings})

    def get_log_width(low: float, high: float) -> float:
        """0 for an interval whose costs are not within `FINE_COST_RATIO` of `target_hours`."""
        min_hours, max_hours = sorted((rows[low].replica_hours, rows[high].replica_hours))
        is_near = min_hours <= target_hours * FINE_COST_RATIO and max_hours >= target_hours / FINE_COST_RATIO
        return log(high / low) * is_near

    coarse_values = map(_round_to_3_digits, np.geomspace(*sweep.bounds, NUM_COARSE_RUNS))
    rows = {value: run_value(value) for value in coarse_values}
    for _ in range(NUM_FINE_RUNS):
        low, high = max(pairwise(sorted(rows)), key=lambda interval: get_log_width(*interval))
        if not get_log_width(low, high) or (middle := _round_to_3_digits(sqrt(low * high))) in rows:
            break
        rows[middle] = run_value(middle)
    return [rows[value] for value in sorted(rows)]


def _run_peer(scenario: Scenario, peer: type[PeerAutoscaler], settings: Mapping[str, Any]) -> ResultRow:
    result = run_simulation(peer(scenario, **settings), LeastLoadedRouter)
    setting = " ".join(f"{name}={value:g}" for name, value in settings.items())
    is_default = settings == DEFAULT_SETTINGS[peer]
    return ResultRow.from_result(peer.__name__.lower(), setting, result, default=is_default)


def _round_to_3_digits(value: float) -> float:
    return float(f"{value:.3g}")
