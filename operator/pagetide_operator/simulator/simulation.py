"""One simulation: a trace replayed through a router and a Deployment, which an autoscaler scales."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pagetide_operator.autoscaler import policy
from pagetide_operator.autoscaler.observation import (
    Observation,
    QueueMetrics,
    ReplicaMetrics,
    compute_miss_rate,
)
from pagetide_operator.simulator.deployment import Deployment
from pagetide_operator.simulator.engine import Engine
from pagetide_operator.simulator.routers import Router
from pagetide_operator.simulator.scenario import Scenario


class Autoscaler:
    """The base class keeps a fixed replica count."""

    period = 60.0  # seconds between calls of `decide_replicas`

    def __init__(self, scenario: Scenario, initial_replicas: int | None = None) -> None:
        self.scenario = scenario
        min_replicas = scenario.spec.autoscaling.min_replicas
        self.initial_replicas = min_replicas if initial_replicas is None else initial_replicas

    def decide_replicas(self, now: float, deployment: Deployment, router: Router) -> int:
        return deployment.replicas

    def get_deletion_cost(self, pod: Engine) -> int:
        return 0


class ScalingEvent(NamedTuple):
    time: float
    reason: str


class PagetideAutoscaler(Autoscaler):
    """Calls the operator's `compute_scaling_decision` with the metrics that it would scrape."""

    period = 1.0

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.events: list[ScalingEvent] = []
        self._state = policy.State()

    def decide_replicas(self, now: float, deployment: Deployment, router: Router) -> int:
        pods = [pod for pod in deployment.list_pods() if not pod.is_draining]
        queue = QueueMetrics(
            waiting=router.waiting,
            in_flight=sum(pod.running + pod.waiting for pod in pods),
            accepted=router.accepted,
            waiting_tokens=router.waiting_tokens,
        )
        observation = Observation(
            time=now,
            targets=self.scenario.spec.autoscaling,
            replicas=deployment.replicas,
            replica_metrics={str(pod.id): self._get_metrics(pod) for pod in pods if pod.ready_time <= now},
            is_routed=True,
            queue_metrics={"router": queue},
            startup_seconds=self.scenario.startup_seconds,
            max_num_seqs=self.scenario.hardware.max_num_seqs,
        )
        decision = policy.compute_scaling_decision(observation, self._state)
        self._state = decision.state
        if decision.replicas != deployment.replicas:
            self.events.append(ScalingEvent(now, decision.reason))
        return decision.replicas

    def get_deletion_cost(self, pod: Engine) -> int:
        return self._get_metrics(pod).deletion_cost

    def _get_metrics(self, pod: Engine) -> ReplicaMetrics:
        hardware = self.scenario.hardware
        return ReplicaMetrics(
            kv_cache_usage=pod.kv_tokens / hardware.kv_tokens,
            running=pod.running,
            waiting=pod.waiting,
            waiting_tokens=pod.waiting_tokens,
            max_num_seqs=hardware.max_num_seqs,
            seconds_per_step=hardware.per_step,
            seconds_per_token=hardware.per_token * compute_miss_rate(pod.cache_hits, pod.cache_queries),
            seconds_per_all_experts=hardware.per_all_experts,
            expert_ratio=hardware.expert_ratio,
            busy_seconds=pod.busy_seconds,
            expert_seconds=pod.expert_seconds,
            steps=pod.steps,
            finished=pod.finished,
        )


@dataclass(frozen=True, kw_only=True)
class SimulationResult:
    ttfts: np.ndarray  # of `Scenario.accepted`; infinite for a request that the router rejected
    pod_lifetimes: np.ndarray  # [pods, 2]: creation and termination times
    replica_hours: float
    slo_miss: float  # the fraction of all requests that violated the TTFT SLO
    ttft_p50: float
    ttft_p99: float
    num_rejected: int
    last_token_time: float


def run_simulation(
    autoscaler: Autoscaler,
    router_type: type[Router],
    on_progress: Callable[[float], object] = lambda now: None,
) -> SimulationResult:
    """Replica-hours accrue until every request has arrived and received its first token."""
    scenario = autoscaler.scenario
    deployment = Deployment(scenario, autoscaler.initial_replicas)
    router = router_type(scenario, deployment)
    duration = scenario.duration
    for tick in itertools.count():
        router.run_until(now := tick * autoscaler.period)
        on_progress(now)
        if now >= duration and not router.waiting and not deployment.engines["running"].any():
            break
        if (replicas := autoscaler.decide_replicas(now, deployment, router)) != deployment.replicas:
            deployment.set_replicas(replicas, now, autoscaler.get_deletion_cost)

    first_token_times = deployment.requests["first_token_time"]
    ttfts = first_token_times - deployment.requests["arrival"]
    end_time = first_token_times.max(initial=duration, where=first_token_times < np.inf)
    pod_lifetimes = deployment.get_pod_lifetimes().clip(max=end_time)
    all_ttfts = np.append(ttfts, np.full(len(scenario.trace) - len(ttfts), np.inf))
    p50, p99 = np.quantile(all_ttfts, (0.5, 0.99), method="inverted_cdf").tolist()
    return SimulationResult(
        ttfts=ttfts,
        pod_lifetimes=pod_lifetimes,
        replica_hours=float(np.diff(pod_lifetimes).sum() / 3600),
        slo_miss=float((all_ttfts > scenario.slo_seconds).mean()),
        ttft_p50=p50,
        ttft_p99=p99,
        num_rejected=int(np.isinf(all_ttfts).sum()),
        last_token_time=deployment.last_token_time,
    )
