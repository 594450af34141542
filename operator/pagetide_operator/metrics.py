"""The operator's Prometheus metrics. They are read from the controllers at each scrape, so none is stale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prometheus_client import Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.api.v1alpha1.status import Status
from pagetide_operator.controllers.llmservice.pods import is_scheduled
from pagetide_operator.controllers.llmservice.scaler import ScalerMetrics
from pagetide_operator.controllers.llmservice.snapshot import Snapshot
from pagetide_operator.kube.watch_cache import NamespacedName, WatchCache

RECONCILE_SECONDS = Histogram(
    "pagetide_operator_reconcile_duration_seconds", "Duration of one reconcile of one LLMService"
)
_LABELS = ["namespace", "service"]
_GAUGES = {
    "desired_replicas": "Desired number of replicas",
    "ready_replicas": "Number of ready replicas",
    "min_replicas": "The autoscaler's lower bound",
    "max_replicas": "The autoscaler's upper bound",
    "gpus": "GPUs allocated to the service's pods, including draining pods",
    "kv_cache_usage_ratio": "Mean KV cache utilization of the replicas",
    "kv_cache_usage_target_ratio": "Target KV cache utilization",
    "waiting_requests": "Requests queued in routers and replicas",
    "waiting_requests_target": "Target number of queued requests per replica",
    "time_to_first_token_target_seconds": "Target time to first token",
    "startup_seconds": "Time from a pod being scheduled until it is ready",
}


@dataclass
class ServiceMetrics:
    """A controller's latest observations, and its counters."""

    scaler_metrics: ScalerMetrics
    spec: Spec | None = None
    snapshot: Snapshot | None = None
    status: Status | None = None
    error_count: int = 0
    scale_events: dict[str, int] = field(default_factory=lambda: {"up": 0, "down": 0})

    def get_gauge_values(self) -> dict[str, float | None]:
        if not (self.spec and self.snapshot and self.status):
            return {}
        targets = self.spec.autoscaling
        pods = [pod for pool in self.snapshot.pools for pod in pool.pods + pool.draining if is_scheduled(pod)]
        limits = [
            container["resources"].get("limits", {})
            for pod in pods
            for container in pod["spec"]["containers"]
        ]
        return {
            "desired_replicas": self.status.desired_replicas,
            "ready_replicas": self.status.ready_replicas,
            "min_replicas": targets.min_replicas,
            "max_replicas": targets.max_replicas,
            "gpus": sum(int(limit.get(self.spec.gpu_resource, 0)) for limit in limits),
            "kv_cache_usage_ratio": self.scaler_metrics.kv_cache_usage,
            "kv_cache_usage_target_ratio": targets.target_kv_cache_utilization / 100,
            "waiting_requests": self.scaler_metrics.waiting,
            "waiting_requests_target": targets.target_queue_depth,
            "time_to_first_token_target_seconds": targets.target_ttft_seconds,
            "startup_seconds": self.status.startup_seconds,
        }


class OperatorCollector(Collector):
    def __init__(
        self, get_service_metrics: Callable[[], dict[NamespacedName, ServiceMetrics]], cache: WatchCache
    ) -> None:
        self._get_service_metrics, self._cache = get_service_metrics, cache

    def collect(self) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"pagetide_service_{name}", description, labels=_LABELS)
            for name, description in _GAUGES.items()
        }
        conditions = GaugeMetricFamily(
            "pagetide_service_condition", "1 if the condition is True", labels=[*_LABELS, "type", "reason"]
        )
        scale_events = CounterMetricFamily(
            "pagetide_service_scale_events", "Changes to the desired replicas", labels=[*_LABELS, "direction"]
        )
        errors = CounterMetricFamily("pagetide_service_reconcile_errors", "Failed reconciles", labels=_LABELS)
        for key, metrics in self._get_service_metrics().items():
            for name, value in metrics.get_gauge_values().items():
                if value is not None:
                    gauges[name].add_metric(key, value)
            for condition in metrics.status.conditions if metrics.status else []:
                conditions.add_metric([*key, condition.type, condition.reason], condition.status == "True")
            for direction, count in metrics.scale_events.items():
                scale_events.add_metric([*key, direction], count)
            errors.add_metric(key, metrics.error_count)
        watch_progress = GaugeMetricFamily(
            "pagetide_operator_watch_progress_timestamp_seconds",
            "When the watch was last verified to be current",
            labels=["kind"],
        )
        for kind, timestamp in self._cache.synced_at.items():
            watch_progress.add_metric([kind], timestamp)
        yield from (*gauges.values(), conditions, scale_events, errors, watch_progress)
