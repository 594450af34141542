"""`compute_scaling_decision`, on scripted observations. The simulator's tests run it in a closed loop."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pagetide_operator.api.v1alpha1.autoscaling import Autoscaling
from pagetide_operator.autoscaler.observation import Observation, QueueMetrics, ReplicaMetrics
from pagetide_operator.autoscaler.policy import State, compute_scaling_decision

pytestmark = pytest.mark.unit

IDLE_QUEUE = QueueMetrics(waiting=0, in_flight=0, accepted=7)


def make_replica(
    kv_cache_usage=0.3, running=32, waiting=0, *, finished=0, compute_fraction=0.0, waiting_tokens=0
):
    """The counters are increments per second. `compute_fraction` is the part of a step that is not fixed."""
    busy_seconds = float(running > 0)
    return ReplicaMetrics(
        kv_cache_usage=kv_cache_usage,
        running=running,
        waiting=waiting,
        waiting_tokens=waiting_tokens,
        max_num_seqs=32,
        seconds_per_step=(1 - compute_fraction) / 10,
        seconds_per_token=0.001,
        busy_seconds=busy_seconds,
        steps=10 * busy_seconds,
        finished=finished,
    )


IDLE = make_replica(0, 0)


class FakePool:
    """Calls `compute_scaling_decision` once per simulated second, and applies the decision."""

    def __init__(self, replicas=1, startup_seconds=20, **targets):
        self.replicas, self.startup_seconds = replicas, startup_seconds
        self.targets = Autoscaling(**{"max_replicas": 64} | targets)
        self.time, self.state, self.reasons, self.counters = 0, State(), [], {}

    def run_for(self, seconds, *replicas, failed_scrapes=0, routers=None, **fields):
        """None in `replicas` is a replica whose scrape fails. Returns the final replica count."""
        for _ in range(seconds):
            self.time += 1
            observation = Observation(
                time=self.time,
                targets=self.targets,
                replicas=self.replicas,
                replica_metrics={
                    name: self._add_counters(name, metrics)
                    for name, metrics in enumerate(replicas)
                    if metrics
                },
                failed_scrapes=failed_scrapes + replicas.count(None),
                is_routed=routers is not None,
                queue_metrics=dict(zip("ab", routers or [], strict=False)),
                startup_seconds=self.startup_seconds,
                **fields,
            )
            decision = compute_scaling_decision(observation, self.state)
            if decision.replicas != self.replicas:
                self.reasons.append(decision.reason)
            self.replicas, self.state = decision.replicas, decision.state
        return self.replicas

    def _add_counters(self, name, metrics):
        previous = self.counters.get(name, ReplicaMetrics())
        totals = {
            key: getattr(previous, key) + getattr(metrics, key)
            for key in ("busy_seconds", "steps", "finished")
        }
        self.counters[name] = metrics._replace(**totals)
        return self.counters[name]


@pytest.mark.parametrize(
    ("replicas", "expected"),
    [
        pytest.param([make_replica(0.8, 10)] * 3, 3, id="KV usage on target"),
        pytest.param([make_replica(0.95, 10)] * 3, 4, id="KV usage over target"),
        pytest.param([make_replica(0.95, 1)], 1, id="one request cannot use two replicas"),
        pytest.param([make_replica(waiting=4, finished=20)], 1, id="queue on target"),
        pytest.param([make_replica(waiting=5, finished=20)], 2, id="a queue at low KV usage"),
        pytest.param([make_replica(waiting=100, finished=20)], 4, id="one scale-up, sized by the batch"),
        pytest.param([make_replica(waiting=30, finished=20), IDLE], 2, id="a queue beside an idle replica"),
        pytest.param(
            [make_replica(0.32, 2, 3, compute_fraction=1, waiting_tokens=90_000)],
            3,
            id="a few long prompts at low KV usage",
        ),
    ],
)
def test_decide_scales_up_within_three_observations(replicas, expected):
    assert FakePool(len(replicas)).run_for(3, *replicas) == expected


def test_decide_adds_replicas_for_lower_target_ttft():
    slow = make_replica(0.1, 2, 4, finished=1, compute_fraction=1)
    assert FakePool(target_time_to_first_token="1m").run_for(60, slow) == 1
    assert FakePool(target_time_to_first_token="2s").run_for(60, slow) == 2


def test_decide_counts_starting_replicas_as_capacity():
    pool = FakePool()
    pool.run_for(900, make_replica(0.94, 20, 41, finished=20))
    assert pool.reasons == [
        "1 -> 3: KV 94% (target 80%), 41 waiting; the queue stands over its target of 4 a replica"
    ]


def test_decide_ignores_transient_queue():
    pool = FakePool()
    for _ in range(10):
        pool.run_for(5, make_replica(0.1, 4, finished=20))
        pool.run_for(1, make_replica(0.1, 4, 30, finished=20))
    assert pool.reasons == []


@pytest.mark.parametrize(("delay", "seconds"), [(None, 600), (60, 60), (2000, 2000)])
def test_decide_scales_down_only_with_full_history(delay, seconds):
    pool = FakePool(4, scale_down_delay_seconds=delay)
    assert pool.run_for(seconds, *[IDLE] * 4) == 4
    assert pool.run_for(1, *[IDLE] * 4) == 1


def test_decide_keeps_burst_baseline_for_ten_minutes():
    pool = FakePool(8)
    pool.run_for(500, *[IDLE] * 8)
    pool.run_for(30, *[make_replica(0.1, 4, finished=4, compute_fraction=1)] * 4, *[IDLE] * 4)
    assert pool.run_for(500, *[IDLE] * 8) == 4
    assert pool.run_for(250, *[IDLE] * 4) == 1


def test_decide_removes_pending_replicas_when_load_falls():
    pool = FakePool()
    assert pool.run_for(5, make_replica(waiting=100, finished=20)) == 4
    assert pool.run_for(100, IDLE) == 1


def test_decide_keeps_replicas_when_metrics_are_missing():
    assert FakePool(3).run_for(1000, IDLE, IDLE, None) == 3
    assert FakePool(3).run_for(1000) == 3
    pool = FakePool(3)
    pool.run_for(10, IDLE, IDLE, IDLE)
    pool.time += 1000
    assert pool.run_for(500, IDLE, IDLE, IDLE) == 3


def test_decide_scales_up_on_partial_metrics():
    assert FakePool(2).run_for(3, make_replica(waiting=100, finished=20), None) == 4


def test_decide_ignores_counter_jumps_after_failed_scrape_or_restart():
    pool, steady = FakePool(2), make_replica(0.5, 16, finished=1)
    for _ in range(20):
        pool.run_for(10, steady, steady)
        pool.run_for(10, steady, None)
    pool.counters.clear()
    pool.run_for(10, steady, steady)
    assert pool.reasons == []


def test_decide_computes_no_rate_below_min_sample_interval():
    pool = FakePool()
    for step in range(100):
        pool.run_for(1, make_replica(0.3, 8, finished=1))
        pool.time -= 0.999 * (step % 2)
    assert pool.reasons == []


def test_decide_applies_new_bounds_immediately():
    low, high = FakePool(1, min_replicas=3), FakePool(9, max_replicas=4)
    low.run_for(1)
    high.run_for(1, *[make_replica(0.9, 32, 50)] * 9)
    assert low.reasons + high.reasons == ["1 -> 3: minReplicas is 3", "9 -> 4: maxReplicas is 4"]


def test_decide_counts_requests_queued_in_routers():
    pool = FakePool()
    pool.run_for(600, make_replica(finished=20), routers=[QueueMetrics(60, 16, 76), QueueMetrics(40, 16, 56)])
    assert [reason.partition(";")[0] for reason in pool.reasons] == [
        "1 -> 4: KV 30% (target 80%), 100 waiting"
    ]


def test_decide_scales_to_zero_and_back_to_one():
    pool = FakePool(4, min_replicas=0)
    pool.run_for(60, *[make_replica(0.7, 16, finished=4, compute_fraction=1)] * 4, routers=[IDLE_QUEUE])
    assert pool.run_for(299, *[IDLE] * 4, routers=[IDLE_QUEUE]) >= 4
    assert pool.run_for(1, *[IDLE] * 4, routers=[IDLE_QUEUE]) == 0
    assert pool.run_for(10, routers=[IDLE_QUEUE]) == 0
    assert pool.run_for(10, routers=[QueueMetrics(1, 0, 8)]) == 1


def test_decide_keeps_replica_for_requests_between_observations():
    pool = FakePool(min_replicas=0)
    for accepted in range(1, 6):
        assert pool.run_for(200, IDLE, routers=[QueueMetrics(0, 0, accepted)]) == 1


@pytest.mark.parametrize(
    ("routers", "failed_scrapes", "replicas"),
    [
        pytest.param([IDLE_QUEUE, QueueMetrics(1, 0, 1)], 0, 1, id="a request waits"),
        pytest.param([QueueMetrics(1, 0, 8)], 1, 1, id="and the scrape of the other router fails"),
        pytest.param([QueueMetrics(0, 0, 8)], 0, 1, id="its client disconnected immediately"),
        pytest.param([QueueMetrics(0, 0, 0)], 0, 0, id="a router restarted"),
        pytest.param(
            [IDLE_QUEUE, QueueMetrics(0, 0, 50)], 0, 0, id="first scrape of a router with a nonzero counter"
        ),
        pytest.param([], 2, 0, id="every router scrape fails"),
    ],
)
def test_decide_scales_from_zero_on_first_request(routers, failed_scrapes, replicas):
    pool = FakePool(0, min_replicas=0)
    assert pool.run_for(5, routers=[IDLE_QUEUE]) == 0
    assert pool.run_for(1, routers=routers, failed_scrapes=failed_scrapes) == replicas


@pytest.mark.parametrize(("max_num_seqs", "initial_replicas"), [(32, 3), (256, 1)])
def test_decide_sizes_cold_start_by_max_num_seqs_until_measured(max_num_seqs, initial_replicas):
    pool = FakePool(0, min_replicas=0)
    assert pool.run_for(2, routers=[QueueMetrics(100, 0, 100)], max_num_seqs=max_num_seqs) == initial_replicas
    assert (
        pool.run_for(60, routers=[QueueMetrics(100, 0, 100)], max_num_seqs=max_num_seqs) == initial_replicas
    )
    assert (
        pool.run_for(
            3, make_replica(finished=20), routers=[QueueMetrics(68, 32, 100)], max_num_seqs=max_num_seqs
        )
        == 3
    )


def test_decide_keeps_first_replica_while_it_starts():
    assert FakePool(4, min_replicas=0).run_for(1000, routers=[IDLE_QUEUE]) == 1


def test_decide_removes_failing_replica_when_idle():
    pool = FakePool(min_replicas=0)
    assert pool.run_for(400, routers=[QueueMetrics(100, 0, 100)], max_num_seqs=4, is_failing=True) == 1
    assert pool.run_for(299, routers=[QueueMetrics(0, 0, 100)], is_failing=True) == 1
    assert pool.run_for(1, routers=[QueueMetrics(0, 0, 100)], is_failing=True) == 0


def test_decide_keeps_replicas_when_router_metrics_are_missing():
    assert FakePool(2, min_replicas=0).run_for(1000, IDLE, IDLE, routers=[IDLE_QUEUE], failed_scrapes=1) == 2
    assert FakePool(2, min_replicas=0).run_for(1000, IDLE, IDLE, routers=[]) == 2


def test_decide_keeps_one_replica_without_router():
    assert FakePool(2, min_replicas=0).run_for(1000, IDLE, IDLE) == 1
    assert FakePool(0, min_replicas=0).run_for(1) == 1


@settings(derandomize=True, deadline=None, max_examples=30, phases=[Phase.generate])
@given(
    clients=st.integers(0, 400),
    max_num_seqs=st.integers(1, 64),
    kv_per_request=st.floats(0.001, 0.2),
    initial_replicas=st.integers(1, 16),
)
def test_decide_converges_within_bounds_and_targets(clients, max_num_seqs, kv_per_request, initial_replicas):
    pool = FakePool(initial_replicas, startup_seconds=1, max_replicas=16, scale_down_delay_seconds=5)
    max_num_seqs = min(max_num_seqs, int(1 / kv_per_request))
    replica_counts = []
    for _ in range(200):
        request_counts = [len(range(index, clients, pool.replicas)) for index in range(pool.replicas)]
        replicas = [
            make_replica(
                min(n, max_num_seqs) * kv_per_request,
                min(n, max_num_seqs),
                max(n - max_num_seqs, 0),
                finished=min(n, max_num_seqs),
            )
            for n in request_counts
        ]
        replica_counts.append(pool.run_for(1, *replicas))
    assert len(set(replica_counts[150:])) == 1
    assert 1 <= min(replica_counts) <= max(replica_counts) <= 16
    if pool.replicas < 16:
        assert sum(metrics.waiting for metrics in replicas) <= 4 * pool.replicas
        assert sum(metrics.kv_cache_usage for metrics in replicas) <= 0.801 * pool.replicas
