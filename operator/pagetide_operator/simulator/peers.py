"""Other stacks' autoscalers, from their published rules. Their metrics have no lag, which favors them.

A constructor's parameter names, and a class's name in lower case, appear in `pagetide simulate --json`.
"""

from collections import deque
from math import ceil, floor, inf

from pagetide_operator.simulator.deployment import Deployment
from pagetide_operator.simulator.engine import PoolMetrics, collect_pool_metrics
from pagetide_operator.simulator.routers import Router
from pagetide_operator.simulator.scenario import Scenario
from pagetide_operator.simulator.simulation import Autoscaler


class PeerAutoscaler(Autoscaler):
    def decide_replicas(self, now: float, deployment: Deployment, router: Router) -> int:
        """Gives every peer an activator, which queues requests at zero replicas and starts one pod."""
        metrics = PoolMetrics(*collect_pool_metrics(deployment.engines, now))
        desired = self.recommend_replicas(now, deployment.replicas, metrics, router.waiting)
        bounds = self.scenario.spec.autoscaling
        return min(max(desired, bounds.min_replicas, min(router.waiting, 1)), bounds.max_replicas)

    def recommend_replicas(self, now: float, current: int, metrics: PoolMetrics, queued: int) -> int:
        """`queued` counts the requests in the activator."""
        raise NotImplementedError


class Hpa(PeerAutoscaler):
    """Kubernetes' HorizontalPodAutoscaler, and so KEDA, on mean KV cache usage, mean queue depth, or both."""

    period = 15.0
    TOLERANCE = 0.1

    def __init__(self, scenario: Scenario, window: float, kv: float = inf, queue: float = inf) -> None:
        super().__init__(scenario)
        self._target_kv_tokens, self._target_queue_depth = kv * scenario.hardware.kv_tokens, queue
        self._stabilization_window = deque([self.initial_replicas], maxlen=ceil(window / self.period))

    def recommend_replicas(self, now: float, current: int, metrics: PoolMetrics, queued: int) -> int:
        required = max(metrics.kv_tokens / self._target_kv_tokens, metrics.waiting / self._target_queue_depth)
        desired = ceil(required)
        if (
            not metrics.ready
            or abs(required / metrics.ready - 1) <= self.TOLERANCE
            or (required > metrics.ready and required / current <= 1 + self.TOLERANCE)
        ):
            desired = current
        self._stabilization_window.append(desired)
        if desired > current:
            return min(desired, max(current + 4, 2 * current))
        return min(current, max(self._stabilization_window))


class Kpa(PeerAutoscaler):
    """Knative's pod autoscaler. `target` is its concurrency target times its target utilization."""

    period = 2.0
    PANIC_THRESHOLD = 2

    def __init__(self, scenario: Scenario, target: float, window: float) -> None:
        super().__init__(scenario)
        self._target, self._window = target, window
        self._stable_average = _MovingAverage(window / self.period)
        self._panic_average = _MovingAverage(window / 10 / self.period)
        self._panic_time, self._panic_replicas = -inf, 0

    def recommend_replicas(self, now: float, current: int, metrics: PoolMetrics, queued: int) -> int:
        required = (metrics.request_seconds / self.period + queued) / self._target
        ready = max(1, metrics.ready)
        stable = ceil(self._stable_average.add_sample(required))
        panic = ceil(self._panic_average.add_sample(required))
        desired = max(stable, floor(ready / 2))
        if panic >= self.PANIC_THRESHOLD * ready:
            self._panic_time = now
        is_panic_mode = now - self._panic_time <= self._window
        self._panic_replicas = max(self._panic_replicas, desired, panic) if is_panic_mode else 0
        return max(desired, self._panic_replicas)


class Wva(PeerAutoscaler):
    """llm-d's workload variant autoscaler, V2, which compares demand and supply in KV tokens."""

    period = 5.0  # Prometheus' scrape interval
    DECISION_INTERVAL = 30
    SATURATED_QUEUE_DEPTH = 5

    def __init__(self, scenario: Scenario, kv: float, up: float, down: float) -> None:
        super().__init__(scenario)
        self._target_kv_tokens = kv * scenario.hardware.kv_tokens
        self._scale_up_threshold, self._scale_down_threshold = up, down
        self._last_minute: deque[PoolMetrics] = deque(maxlen=int(60 / self.period))
        self._compute_limits: deque[float] = deque(maxlen=10)

    def recommend_replicas(self, now: float, current: int, metrics: PoolMetrics, queued: int) -> int:
        self._last_minute.append(metrics)
        if now % self.DECISION_INTERVAL or not metrics.ready:
            return current
        peak = max(self._last_minute, key=lambda sample: sample.kv_tokens)
        demand = peak.kv_tokens + max(sample.waiting_tokens for sample in self._last_minute)
        if peak.kv_tokens and peak.waiting >= self.SATURATED_QUEUE_DEPTH * peak.ready:
            self._compute_limits.append(peak.kv_tokens / peak.ready)
        supply = self._target_kv_tokens
        if self._compute_limits:
            supply = min(supply, sum(self._compute_limits) / len(self._compute_limits))
        if (required := ceil(demand / self._scale_up_threshold / supply)) > current:
            return required
        return current - max(0, floor(metrics.ready - demand / self._scale_down_threshold / supply))


class KubeAi(PeerAutoscaler):
    """KubeAI's autoscaler, on a moving average of active requests."""

    period = 10.0
    SCALE_DOWN_DELAY_SECONDS = 30

    def __init__(self, scenario: Scenario, target: float, window: float) -> None:
        super().__init__(scenario)
        self._target, self._average = target, _MovingAverage(window / self.period)
        self._overprovisioned_seconds = 0.0

    def recommend_replicas(self, now: float, current: int, metrics: PoolMetrics, queued: int) -> int:
        desired = ceil(self._average.add_sample((metrics.running + metrics.waiting + queued) / self._target))
        self._overprovisioned_seconds = (
            self._overprovisioned_seconds + self.period if desired < current else 0
        )
        return current if 0 < self._overprovisioned_seconds <= self.SCALE_DOWN_DELAY_SECONDS else desired


class _MovingAverage:
    def __init__(self, max_samples: float) -> None:
        self._samples: deque[float] = deque(maxlen=ceil(max_samples))

    def add_sample(self, value: float) -> float:
        """Returns the new average."""
        self._samples.append(value)
        return sum(self._samples) / len(self._samples)
