"""The policy's input: the metrics of one pool of replicas, sampled about once a second."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pagetide_operator.api.v1alpha1.autoscaling import Autoscaling

DEFAULT_STARTUP_SECONDS = 30.0  # Used until a pod's startup has been measured.


class ReplicaMetrics(NamedTuple):
    # Gauges.
    kv_cache_usage: float = 0.0  # 0 to 1
    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0
    # Capacity, as measured by the engine's cost model.
    max_num_seqs: int = 1
    seconds_per_step: float = 0.0  # the fixed cost of a step, independent of the batch
    seconds_per_token: float = 0.0  # for a prompt token, scaled by the prefix cache's miss rate
    seconds_per_all_experts: float = 0.0  # this and the next are as in `StepCost`
    expert_ratio: float = 0.0
    # Counters since the replica started.
    busy_seconds: float = 0.0
    expert_seconds: float = 0.0  # the part of `busy_seconds` that went into reading experts
    steps: int = 0
    finished: int = 0

    @property
    def deletion_cost(self) -> int:
        return self.running + self.waiting


def compute_miss_rate(hits: float, queries: float) -> float:
    """The fraction of prompt tokens that missed the prefix cache."""
    return 1 - hits / max(1, queries, hits)


class QueueMetrics(NamedTuple):
    """One router's requests for the pool."""

    waiting: int
    in_flight: int
    accepted: int  # A counter, so it reveals requests that start and finish between two observations.
    waiting_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Observation:
    time: float  # seconds, on any monotonic clock
    targets: Autoscaling
    replicas: int  # desired: includes starting and unschedulable pods
    replica_metrics: Mapping[str, ReplicaMetrics]  # by pod name
    failed_scrapes: int = 0  # of ready replicas and running routers
    is_routed: bool = False  # Requests arrive through routers.
    queue_metrics: Mapping[str, QueueMetrics] = field(default_factory=dict)  # by router pod name
    startup_seconds: float = DEFAULT_STARTUP_SECONDS
    target_queued_tokens: int | None = None  # per replica
    max_num_seqs: int | None = None  # from the spec, so it is known before any replica is ready
    is_failing: bool = False  # Every replica is scheduled, and repeatedly fails to start.

    @property
    def running(self) -> int:
        return sum(replica.running for replica in self.replica_metrics.values())

    @property
    def waiting_in_routers(self) -> int:
        return sum(queue.waiting for queue in self.queue_metrics.values())

    @property
    def waiting(self) -> int:
        """In routers and replicas."""
        return self.waiting_in_routers + sum(replica.waiting for replica in self.replica_metrics.values())

    @property
    def waiting_tokens(self) -> int:
        """In routers and replicas."""
        in_replicas = sum(replica.waiting_tokens for replica in self.replica_metrics.values())
        return in_replicas + sum(queue.waiting_tokens for queue in self.queue_metrics.values())

    @property
    def total_kv_cache_usage(self) -> float:
        """Summed over the replicas."""
        return sum(replica.kv_cache_usage for replica in self.replica_metrics.values())

    @property
    def has_pending_replicas(self) -> bool:
        """Whether some of the desired replicas are not ready."""
        return self.replicas > len(self.replica_metrics) + self.failed_scrapes

    @property
    def has_missing_metrics(self) -> bool:
        entry_points = self.queue_metrics if self.is_routed else self.replica_metrics
        return bool(self.failed_scrapes) or not entry_points
