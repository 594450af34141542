"""Runs the policy for one LLMService: observes its pods, and sets its replica count."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime

import aiohttp

from pagetide.config.engine import DEFAULT_MAX_NUM_SEQS
from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.api.v1alpha1.status import ScaleEvent
from pagetide_operator.autoscaler.observation import DEFAULT_STARTUP_SECONDS, Observation, QueueMetrics
from pagetide_operator.autoscaler.policy import State, compute_scaling_decision
from pagetide_operator.autoscaler.scrape import (
    parse_prefill_queue_metrics,
    parse_queue_metrics,
    parse_replica_metrics,
    scrape_metrics,
)
from pagetide_operator.controllers.llmservice.pod_errors import is_persistently_failing
from pagetide_operator.controllers.llmservice.pods import Pool, is_ready
from pagetide_operator.controllers.llmservice.snapshot import Snapshot
from pagetide_operator.kube.client import ApiError, KubeClient, post_event
from pagetide_operator.manifests.common import PORT

logger = logging.getLogger(__name__)

DELETION_COST_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
_GPU_TARGET_QUEUED_TOKENS, _CPU_TARGET_QUEUED_TOKENS = 16384, 2048


@dataclass
class ScalerMetrics:
    """The latest observation and scaling event, for the status and the operator's metrics. None: unknown."""

    kv_cache_usage: float | None = None  # the replicas' mean, 0 to 1
    waiting: int | None = None  # in routers and replicas
    startup_seconds: float | None = None  # from PodScheduled to Ready
    last_scale: ScaleEvent | None = None


class Scaler:
    """Scales the server pool."""

    _reason_prefix = ""

    def __init__(self, kube: KubeClient, http: aiohttp.ClientSession) -> None:
        self._kube, self._http = kube, http
        self._state = State()
        self._startup_estimator = _StartupTimeEstimator()
        self.metrics = ScalerMetrics()

    async def reconcile_replicas(self, snapshot: Snapshot, spec: Spec, now: str) -> int:
        """Sets the replica count, in the cluster and in `snapshot`. Returns the change."""
        pool, metrics = self._get_pool(snapshot), self.metrics
        if not pool.deployment:
            return 0
        estimate = metrics.startup_seconds or snapshot.owner.get("status", {}).get("startupSeconds")
        metrics.startup_seconds = self._startup_estimator.update_estimate(pool.pods, estimate)
        observation = await self._observe_pool(snapshot, spec)
        num_scraped = len(observation.replica_metrics)
        metrics.kv_cache_usage = observation.total_kv_cache_usage / num_scraped if num_scraped else None
        metrics.waiting = observation.waiting if num_scraped or observation.queue_metrics else None
        decision = compute_scaling_decision(observation, self._state)
        self._state = decision.state
        if decision.replicas == observation.replicas or not spec.autoscaling.enabled:
            return 0
        if 0 < decision.replicas < len(pool.ready):
            await asyncio.gather(*(self._set_deletion_cost(pod, observation) for pod in pool.ready))
        await self._kube.set_replicas(pool.deployment, decision.replicas)
        pool.deployment["spec"]["replicas"] = decision.replicas
        reason = self._reason_prefix + decision.reason
        metrics.last_scale = ScaleEvent(time=now, reason=reason)
        logger.info("Scaled %s", reason)
        post_event(snapshot.owner, "Normal", "Scaled", reason)
        return decision.replicas - observation.replicas

    def _get_pool(self, snapshot: Snapshot) -> Pool:
        return snapshot.pools.servers

    def _parse_queue_metrics(self, text: str) -> QueueMetrics | None:
        return parse_queue_metrics(text)

    async def _set_deletion_cost(self, pod: Object, observation: Observation) -> None:
        """A ReplicaSet deletes unready pods first, and then those with the lowest cost."""
        name = pod["metadata"]["name"]
        replica = observation.replica_metrics.get(name)
        cost = replica.deletion_cost if replica else 0
        try:
            await self._kube.set_annotations(pod, {DELETION_COST_ANNOTATION: str(cost)})
        except ApiError as error:  # Not fatal: any deleted pod drains its requests.
            logger.warning("Failed to set the deletion cost of pod %s: %s", name, error)

    async def _observe_pool(self, snapshot: Snapshot, spec: Spec) -> Observation:
        pool = self._get_pool(snapshot)
        servers, routers = pool.ready, snapshot.pools.routers.started
        replica_metrics, queue_metrics = await asyncio.gather(
            self._scrape_pods(servers, parse_replica_metrics),
            self._scrape_pods(routers, self._parse_queue_metrics),
        )
        # The failing pods of a new revision are kept, because they trigger its rollback.
        can_roll_back = snapshot.rollout and snapshot.rollout.can_roll_back
        is_failing = bool(pool.pods) and all(is_persistently_failing(pool.role, pod) for pod in pool.pods)
        return Observation(
            time=time.monotonic(),
            targets=spec.autoscaling,
            replicas=pool.desired,
            replica_metrics=replica_metrics,
            failed_scrapes=len(servers) + len(routers) - len(replica_metrics) - len(queue_metrics),
            is_routed=snapshot.routing.routed,
            queue_metrics=queue_metrics,
            startup_seconds=self.metrics.startup_seconds or DEFAULT_STARTUP_SECONDS,
            max_num_seqs=spec.engine.max_num_seqs or DEFAULT_MAX_NUM_SEQS["cuda" if spec.gpus else "cpu"],
            is_failing=is_failing and not can_roll_back,
        )

    async def _scrape_pods[T](self, pods: list[Object], parse: Callable[[str], T | None]) -> dict[str, T]:
        """Returns metrics by pod name, without the pods whose scrape failed."""
        hosts = {pod["metadata"]["name"]: host for pod in pods if (host := pod["status"].get("podIP"))}
        texts = await asyncio.gather(*(scrape_metrics(self._http, host, PORT) for host in hosts.values()))
        return {name: metrics for name, text in zip(hosts, texts, strict=True) if (metrics := parse(text))}


class PrefillScaler(Scaler):
    """Scales the prefill pool, which has its own router queue, bounds, and target in queued tokens."""

    _reason_prefix = "prefill "

    async def reconcile_replicas(self, snapshot: Snapshot, spec: Spec, now: str) -> int:
        return await super().reconcile_replicas(snapshot, spec, now) if spec.prefill else 0

    def _get_pool(self, snapshot: Snapshot) -> Pool:
        return snapshot.pools.prefill

    def _parse_queue_metrics(self, text: str) -> QueueMetrics | None:
        return parse_prefill_queue_metrics(text)

    async def _observe_pool(self, snapshot: Snapshot, spec: Spec) -> Observation:
        assert spec.prefill
        bounds = spec.prefill.model_dump(include={"min_replicas", "max_replicas"})
        default_tokens = _GPU_TARGET_QUEUED_TOKENS if spec.gpus else _CPU_TARGET_QUEUED_TOKENS
        return replace(
            await super()._observe_pool(snapshot, spec),
            targets=spec.autoscaling.model_copy(update=bounds),
            target_queued_tokens=spec.prefill.target_queued_tokens or default_tokens,
        )


class _StartupTimeEstimator:
    """Measures each pod once, from PodScheduled to Ready. That includes image pulls and model downloads."""

    def __init__(self) -> None:
        self._was_ready: dict[str, bool] = {}  # by pod UID

    def update_estimate(self, pods: list[Object], estimate: float | None) -> float | None:
        """Moves `estimate` halfway to each new measurement, so that one slow download decays quickly."""
        was_ready, self._was_ready = self._was_ready, {}
        for pod in pods:
            uid = pod["metadata"]["uid"]
            self._was_ready[uid] = was_ready.get(uid) or is_ready(pod)
            # If a pod was ready when first seen, its last transition to Ready may not be its first.
            if was_ready.get(uid) is False and is_ready(pod) and not _has_restarted(pod):
                duration = _get_transition_time(pod, "Ready") - _get_transition_time(pod, "PodScheduled")
                seconds = max(1.0, duration.total_seconds())
                estimate = round((seconds + (estimate or seconds)) / 2, 1)
        return estimate


def _has_restarted(pod: Object) -> bool:
    return any(container["restartCount"] for container in pod["status"].get("containerStatuses", []))


def _get_transition_time(pod: Object, condition_type: str) -> datetime:
    times = {condition["type"]: condition["lastTransitionTime"] for condition in pod["status"]["conditions"]}
    return datetime.fromisoformat(times[condition_type])
