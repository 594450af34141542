"""The simulator's timing and cost model, and the scaling policy in a closed loop."""

import math
from itertools import pairwise

import numpy as np
import pytest

from pagetide.protocol.traces import TraceRequest
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.simulator.comparison import ResultRow, run_comparison, select_best_peers
from pagetide_operator.simulator.inputs import L4
from pagetide_operator.simulator.routers import LeastLoadedRouter, PagetideRouter
from pagetide_operator.simulator.scenario import Scenario
from pagetide_operator.simulator.shapes import SHAPES, TrafficShape, generate_trace, scale_trace
from pagetide_operator.simulator.simulation import Autoscaler, PagetideAutoscaler, run_simulation

PER_STEP, PER_TOKEN = L4.per_step, L4.per_token


def make_scenario(trace, profile=L4, queue_timeout=None, **autoscaling):
    fields = {"autoscaling": {"maxReplicas": 64} | autoscaling, "router": {"queueTimeout": queue_timeout}}
    spec = Spec.model_validate({"model": {"name": "m"}} | fields)
    return Scenario(trace, profile.to_hardware(spec), spec, startup_seconds=20, slo_seconds=5)


@pytest.mark.parametrize("router_type", [PagetideRouter, LeastLoadedRouter])
def test_single_request_latency_matches_profile(router_type):
    profile = L4.model_copy(update={"per_kv_token": 1e-6})
    result = run_simulation(Autoscaler(make_scenario([TraceRequest(3, 1000, 50)], profile)), router_type)
    ttft = PER_STEP + 1000 * (PER_TOKEN + 1e-6)
    assert result.ttft_p50 == pytest.approx(ttft)
    assert result.last_token_time == pytest.approx(
        3 + ttft + 49 * (PER_STEP + PER_TOKEN) + 1e-6 * sum(range(1001, 1050))
    )


@pytest.mark.parametrize("router_type", [PagetideRouter, LeastLoadedRouter])
def test_preemption_serves_every_request_within_kv_cache(router_type):
    profile = L4.model_copy(update={"kv_tokens": 1000})
    result = run_simulation(Autoscaler(make_scenario([TraceRequest(0, 100, 700)] * 6, profile)), router_type)
    assert result.num_rejected == 0
    kv_bound_seconds = 6 * sum(range(100, 800)) / 1000 * PER_STEP
    assert kv_bound_seconds < result.last_token_time < 6 * 700 * (PER_STEP + 2 * PER_TOKEN)


@pytest.mark.parametrize("load", [0.1, 0.6])
def test_moe_work_per_request_measured_at_low_load_predicts_capacity(load):
    costs = {"per_step": 0.004, "per_token": 2e-5, "per_all_experts": 0.03, "expert_ratio": 1 / 32}
    profile = L4.model_copy(update=costs | {"kv_tokens": 10**6, "max_num_seqs": 64})
    saturated = make_scenario([TraceRequest(0, 500, 200)] * 2000, profile)
    seconds_per_request = run_simulation(Autoscaler(saturated), LeastLoadedRouter).last_token_time / 2000
    trace = [TraceRequest(index * seconds_per_request / load, 500, 200) for index in range(300)]
    autoscaler = PagetideAutoscaler(make_scenario(trace, profile, maxReplicas=1))
    run_simulation(autoscaler, PagetideRouter)
    assert autoscaler._state.history.averages.work_per_request == pytest.approx(seconds_per_request, rel=0.15)


def test_cached_prefix_is_not_recomputed():
    trace = [TraceRequest(0, 1100, 1, (1, 2, 3)), TraceRequest(9, 1100, 1, (1, 2, 4))]
    result = run_simulation(Autoscaler(make_scenario(trace), 3), PagetideRouter)
    assert result.ttfts[1] == pytest.approx(PER_STEP + 76 * PER_TOKEN)


def test_rejected_request_has_infinite_ttft():
    trace = [TraceRequest(0, 50_000, 1), TraceRequest(1, 10, 1)]
    too_long = run_simulation(PagetideAutoscaler(make_scenario(trace)), PagetideRouter)
    assert (too_long.slo_miss, too_long.ttft_p99, too_long.num_rejected) == (0.5, math.inf, 1)
    scenario = make_scenario(trace, queue_timeout=5, minReplicas=0)
    assert run_simulation(PagetideAutoscaler(scenario), PagetideRouter).num_rejected == 2


def test_replica_hours_include_starting_and_draining_pods():
    class ScriptedAutoscaler(Autoscaler):
        period = 10

        def decide_replicas(self, now, deployment, router):
            return 2 if 10 <= now < 40 else 1

    trace = [TraceRequest(0, 1, 3000), TraceRequest(35, 1, 1000), TraceRequest(100, 1, 1)]
    result = run_simulation(ScriptedAutoscaler(make_scenario(trace)), PagetideRouter)
    expected_seconds = 100 + (35 + 1000 * (PER_STEP + PER_TOKEN) - 10)
    assert result.replica_hours * 3600 == pytest.approx(expected_seconds, abs=0.2)


def test_scale_trace_preserves_traffic_shape():
    def count_arrivals(requests):
        return np.histogram([request.arrival for request in requests], 6, (0, 3600))[0]

    trace = generate_trace(SHAPES["spikes"], seed=1)
    assert scale_trace(trace, 1, seed=0) == trace
    for factor in 0.5, 2.5:
        scaled = scale_trace(trace, factor, seed=0)
        assert count_arrivals(scaled) == pytest.approx(factor * count_arrivals(trace), rel=0.1)


def test_policy_converges_on_steady_traffic_without_flapping():
    trace = generate_trace(TrafficShape(1500, lambda time, _: np.full(len(time), 3.0)), seed=7)
    autoscaler = PagetideAutoscaler(make_scenario(trace))
    result = run_simulation(autoscaler, PagetideRouter)
    assert len([event for event in autoscaler.events if event.time > 300]) <= 2
    assert (result.ttfts[1000:] > 5).mean() < 0.002


def test_idle_service_accrues_no_replica_hours():
    trace = [TraceRequest(0, 100, 10), TraceRequest(1500, 100, 10)]
    result = run_simulation(PagetideAutoscaler(make_scenario(trace, minReplicas=0)), PagetideRouter)
    assert result.replica_hours * 3600 == pytest.approx(20 + 300 + 20, abs=3)
    assert result.ttfts == pytest.approx([20, 20], abs=1)


def test_policy_halves_slo_violations_of_peers_tuned_to_equal_cost():
    scenario = make_scenario(generate_trace(SHAPES["spikes"]._replace(seconds=1800), seed=7))
    result = run_simulation(PagetideAutoscaler(scenario), PagetideRouter)
    pagetide = ResultRow.from_result("pagetide", "", result)
    others = run_comparison(scenario, pagetide)
    best_peers = select_best_peers(pagetide, others)
    assert len(best_peers) >= 3
    assert pagetide.slo_miss <= min(row.slo_miss for row in best_peers) / 2
    # The sweep must cover costs on both sides of Pagetide's densely.
    costs = sorted(row.replica_hours / pagetide.replica_hours for row in others)
    assert max(high - low for low, high in pairwise(costs) if low < 1.1 and high > 0.9) < 0.05
