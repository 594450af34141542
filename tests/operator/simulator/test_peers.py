"""Each peer autoscaler against its published rules."""

import pytest

from pagetide_operator.simulator.engine import PoolMetrics
from pagetide_operator.simulator.inputs import L4, build_default_spec
from pagetide_operator.simulator.peers import Hpa, Kpa, KubeAi, Wva
from pagetide_operator.simulator.scenario import Scenario

pytestmark = pytest.mark.unit

SPEC = build_default_spec(5)
SCENARIO = Scenario([], L4.to_hardware(SPEC), SPEC, startup_seconds=20, slo_seconds=5)


def make_metrics(ready, kv=0.0, running=0, waiting=0, waiting_tokens=0):
    return PoolMetrics(
        ready=ready,
        kv_tokens=int(kv * ready * L4.kv_tokens),
        running=running,
        waiting=waiting,
        waiting_tokens=waiting_tokens,
        request_seconds=Kpa.period * (running + waiting),
    )


@pytest.mark.parametrize(
    ("current", "metrics", "expected"),
    [
        pytest.param(10, make_metrics(10, kv=0.54), 10, id="within the tolerance"),
        pytest.param(10, make_metrics(10, kv=0.7), 14, id="proportional"),
        pytest.param(14, make_metrics(10, kv=0.7), 14, id="pending pods count as 0"),
        pytest.param(2, make_metrics(2, waiting=400), 6, id="by at most 4 pods"),
        pytest.param(10, make_metrics(10, kv=0.1, waiting=400), 20, id="or 100%, on the highest metric"),
    ],
)
def test_hpa_scales_up(current, metrics, expected):
    hpa = Hpa(SCENARIO, window=300, kv=0.5, queue=4)
    assert hpa.recommend_replicas(0, current, metrics, 0) == expected


def test_hpa_keeps_highest_recommendation_in_stabilization_window():
    hpa = Hpa(SCENARIO, window=300, kv=0.5)
    replicas = [hpa.recommend_replicas(0, 8, make_metrics(8, kv), 0) for kv in [0.5] + [0.125] * 20]
    assert replicas == [8] * 20 + [2]


def test_kpa_stays_in_panic_mode_for_one_window_then_halves():
    kpa, replicas = Kpa(SCENARIO, target=10, window=60), {}
    for now in range(0, 200, 2):
        metrics = make_metrics(2 if now < 70 else 8, running=80 if 60 <= now < 70 else 20)
        replicas[now] = kpa.recommend_replicas(now, 0, metrics, 0)
    assert [replicas[now] for now in (58, 60, 64, 120, 140)] == [2, 4, 8, 8, 4]


def test_wva_scales_every_30_seconds_on_one_minute_peak():
    wva = Wva(SCENARIO, kv=0.8, up=0.85, down=0.7)
    assert wva.recommend_replicas(5, 2, make_metrics(2, kv=1, waiting=2, waiting_tokens=40_000), 0) == 2
    assert wva.recommend_replicas(30, 2, make_metrics(2), 0) == 5
    replicas = [wva.recommend_replicas(now, 5, make_metrics(5, kv=0.2), 0) for now in range(35, 95, 5)]
    assert replicas[5::6] == [5, 2]


def test_kubeai_follows_moving_average_and_delays_scale_down():
    kubeai, running_counts = KubeAi(SCENARIO, target=10, window=20), (40, 80, 20, 20, 20, 20, 20)
    replicas = [kubeai.recommend_replicas(0, 4, make_metrics(4, running=n), 0) for n in running_counts]
    assert replicas == [4, 6, 5, 4, 4, 4, 2]
