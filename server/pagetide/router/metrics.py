"""The router's Prometheus metrics. Each is labeled by pool, and the autoscaler sums over the labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from pagetide.http.auth import Tenant
from pagetide.http.metrics import Histogram
from pagetide.protocol.router import Usage

if TYPE_CHECKING:
    from pagetide.router.pool import BackendPool
    from pagetide.router.registry import PoolRegistry


def _create_queue_time_histogram() -> Histogram:
    return Histogram("pagetide_router_queue_time_seconds", "Time from arrival to the first backend")


@dataclass(slots=True)
class PoolMetrics:
    num_requests: int = 0
    num_in_flight: int = 0
    num_rejections: int = 0
    num_backend_failures: int = 0
    queue_time: Histogram = field(default_factory=_create_queue_time_histogram)
    tenant_tokens: Counter[tuple[str, str]] = field(default_factory=Counter)  # by tenant name and token type

    @property
    def has_counted_requests(self) -> bool:
        """A request that changes pools is counted on arrival in one, and may finish in another."""
        return bool(
            self.num_requests
            or self.num_in_flight
            or self.num_rejections
            or self.num_backend_failures
            or self.tenant_tokens
        )

    def record_usage(self, tenant: Tenant, usage: Usage) -> None:
        self.tenant_tokens[tenant.name, "prompt"] += usage.prompt_tokens
        self.tenant_tokens[tenant.name, "cached"] += usage.cached_tokens
        self.tenant_tokens[tenant.name, "output"] += usage.output_tokens


class RouterCollector:
    def __init__(self, registry: PoolRegistry, prefill_registry: PoolRegistry | None) -> None:
        self._registry = registry
        self._prefill_registry = prefill_registry

    def collect(self) -> Iterator[Metric]:
        pools = self._registry.exported_pools
        yield from _collect_queue_metrics(pools, "pagetide_router", "vllm:num_requests_waiting")
        yield _collect_queue_times(pools)
        yield _collect_tenant_tokens(pools)
        if self._prefill_registry:
            prefix = "pagetide_router_prefill"
            pools = self._prefill_registry.exported_pools
            yield from _collect_queue_metrics(pools, prefix, f"{prefix}_waiting_requests")


def _collect_queue_metrics(pools: Sequence[BackendPool], prefix: str, waiting_name: str) -> list[Metric]:
    def create_gauge(name: str, documentation: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(name, documentation, labels=["model_name"])

    def create_counter(name: str, documentation: str) -> CounterMetricFamily:
        return CounterMetricFamily(name, documentation, labels=["model_name"])

    waiting = create_gauge(waiting_name, "Requests in the router's queue")
    waiting_tokens = create_gauge(f"{prefix}_waiting_tokens", "Estimated prompt tokens of queued requests")
    in_flight = create_gauge(f"{prefix}_requests_in_flight", "Requests that a backend is processing")
    backends = create_gauge(f"{prefix}_backends", "Backends that accept requests")
    requests = create_counter(f"{prefix}_requests", "Requests that need a backend")
    rejections = create_counter(f"{prefix}_refusals", "Requests that the queue rejected")
    failures = create_counter(f"{prefix}_losses", "Request attempts that ended in a backend failure")
    for pool in pools:
        labels = [pool.name]
        waiting.add_metric(labels, len(pool.queue))
        waiting_tokens.add_metric(labels, sum(request.num_prompt_tokens for request in pool.queue))
        in_flight.add_metric(labels, pool.metrics.num_in_flight)
        backends.add_metric(labels, len(pool.serving_backends))
        requests.add_metric(labels, pool.metrics.num_requests)
        rejections.add_metric(labels, pool.metrics.num_rejections)
        failures.add_metric(labels, pool.metrics.num_backend_failures)
    return [waiting, waiting_tokens, in_flight, backends, requests, rejections, failures]


def _collect_queue_times(pools: Sequence[BackendPool]) -> Metric:
    family, *others = (pool.metrics.queue_time.collect({"model_name": pool.name}) for pool in pools)
    family.samples += [sample for other in others for sample in other.samples]
    return family


def _collect_tenant_tokens(pools: Sequence[BackendPool]) -> Metric:
    family = CounterMetricFamily(
        "pagetide_tenant_tokens",
        "Tokens of finished requests. Prompt tokens include cached tokens",
        labels=["tenant", "model_name", "type"],
    )
    for pool in pools:
        for (tenant_name, token_type), num_tokens in pool.metrics.tenant_tokens.items():
            family.add_metric([tenant_name, pool.name, token_type], num_tokens)
    return family
