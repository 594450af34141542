"""Validates the simulator: profiles a real CPU server, then predicts its performance on other traffic."""

import os
from dataclasses import replace

from benchmarks.context import Row, log_progress
from benchmarks.processes import run_pinned
from pagetide.bench.summary import summarize_run
from pagetide.bench.workloads import LoadPattern, Workload, generate_seed
from pagetide.protocol.traces import TraceRequest
from pagetide_operator.simulator.inputs import Profile, build_default_spec, fetch_profile
from pagetide_operator.simulator.routers import LeastLoadedRouter
from pagetide_operator.simulator.scenario import Scenario
from pagetide_operator.simulator.simulation import Autoscaler, SimulationResult, run_simulation

_PROFILING_WORKLOADS = (
    Workload(32, 32, (16, 400), (16, 96)),
    Workload(2, 4, (200, 1600), (16, 48)),
    Workload(1, 3, (32, 300), (32, 32)),
)
_VALIDATION_WORKLOADS = {
    "chat": Workload(1, 40, (64, 512), (32, 256)),
    "long prompts": Workload(1, 5, (1000, 2500), (16, 16)),
}
_LOAD_FACTORS = {"all at once": 100, "half of capacity": 0.5}  # arrival rate over predicted capacity


def validate_simulator(model: str) -> list[Row]:
    cores = sorted(os.sched_getaffinity(0))
    with run_pinned("pagetide", "serve", model, "--port", "0", "--device", "cpu", cores=cores) as server:
        for workload in _PROFILING_WORKLOADS:
            server.send_load(workload.build_load(generate_seed()))
        profile, rows = fetch_profile(server.url), []
        for name, workload in _VALIDATION_WORKLOADS.items():
            for label, load_factor in _LOAD_FACTORS.items():
                log_progress(f"Sending {name}")
                load = workload.build_load(generate_seed())
                burst = _simulate_load(profile, replace(load, concurrency=None))
                capacity = workload.num_requests / burst.last_token_time
                load = load.with_poisson_arrivals(load_factor * capacity)
                simulated = _simulate_load(profile, load)
                measured = summarize_run(server.send_load(load))
                assert measured.ttft_p50 is not None
                output_tokens = sum(request.output_tokens for request in load.requests)
                rows.append(
                    {
                        "traffic": f"{name}, {label}",
                        "output_tokens_per_second": measured.output_tokens_per_second,
                        "simulated_tokens_per_second": output_tokens / simulated.last_token_time,
                        "ttft_p50_ms": 1000 * measured.ttft_p50,
                        "simulated_ttft_p50_ms": 1000 * simulated.ttft_p50,
                    }
                )
    return rows


def _simulate_load(profile: Profile, load: LoadPattern) -> SimulationResult:
    trace = [
        TraceRequest(request.arrival, request.prompt_tokens, request.output_tokens)
        for request in load.requests
    ]
    spec = build_default_spec(5)
    scenario = Scenario(trace, profile.to_hardware(spec), spec, startup_seconds=0, slo_seconds=5)
    return run_simulation(Autoscaler(scenario), LeastLoadedRouter)
