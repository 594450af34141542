"""Computes an LLMService's status, as a pure function of the cluster's state."""

from collections.abc import Iterator
from typing import Literal

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.status import AutoscalerStatus, Condition, Status
from pagetide_operator.controllers.llmservice.pod_errors import ConditionReason, get_pool_errors
from pagetide_operator.controllers.llmservice.pods import is_running, is_scheduled
from pagetide_operator.controllers.llmservice.snapshot import Snapshot
from pagetide_operator.manifests.common import get_selector, get_service_url

_SCALED_TO_ZERO = ConditionReason("ScaledToZero", "No replica is running. The next request starts one")
_WAKING = ConditionReason("Waking", "The router queues requests while a replica starts")
_UNCONFINED = ConditionReason("Unconfined", "No volume restricts the replicas to one node")
_ASLEEP_AFTER_FAILURE = "AsleepAfterFailure"


def build_status(snapshot: Snapshot, autoscaler: AutoscalerStatus, now: str) -> Status:
    owner, servers, prefill = snapshot.owner, snapshot.pools.servers, snapshot.pools.prefill
    generation = owner["metadata"]["generation"]
    previous = Status.model_validate(owner.get("status", {}))
    transition_times = {(old.type, old.status): old.last_transition_time for old in previous.conditions}

    def build_condition(type: str, is_met: bool, reason: ConditionReason) -> Condition:
        status: Literal["True", "False"] = "True" if is_met else "False"
        return Condition(
            type=type,
            status=status,
            reason=reason.reason,
            message=reason.message,
            observed_generation=generation,
            last_transition_time=transition_times.get((type, status), now),
        )

    counts = _format_ready_counts(snapshot)
    error = next(_get_errors(snapshot, now), None)
    failure = _get_failure_before_scale_to_zero(snapshot, previous)
    ready = None if failure else _get_ready_reason(snapshot, previous, counts, has_error=bool(error))
    rollback = _get_rollback_reason(snapshot)
    rolled_out = ConditionReason("RolledOut", counts) if not rollback and _is_up_to_date(snapshot) else None
    volume_error = _get_volume_error(snapshot)
    return Status(
        observed_generation=generation,
        url=get_service_url(owner) if snapshot.has_client_service else None,
        desired_replicas=servers.desired,
        ready_replicas=len(servers.ready),
        replicas=len(servers.pods),
        desired_prefill_replicas=prefill.desired if prefill.deployment else None,
        ready_prefill_replicas=len(prefill.ready) if prefill.deployment else None,
        selector=",".join(map("=".join, get_selector(owner, "server").items())),
        kv_cache_utilization=autoscaler.kv_cache_utilization,
        waiting_requests=autoscaler.waiting_requests,
        startup_seconds=autoscaler.startup_seconds or previous.startup_seconds,
        last_scale=autoscaler.last_scale or previous.last_scale,
        commits=(previous.commits if snapshot.commits is None else snapshot.commits) or None,
        rollout=snapshot.rollout or previous.rollout,
        conditions=[
            build_condition(
                "Ready", bool(ready), ready or failure or error or ConditionReason("Starting", counts)
            ),
            build_condition(
                "UpToDate",
                bool(rolled_out),
                rolled_out or rollback or error or ConditionReason("Progressing", counts),
            ),
            build_condition("Scalable", not volume_error, volume_error or _UNCONFINED),
        ],
    )


def _format_ready_counts(snapshot: Snapshot) -> str:
    nouns = {"server": "servers", "router": "routers", "prefill": "prefill servers"}
    counts = [f"{len(pool.ready)} of {pool.desired} {nouns[pool.role]}" for pool in snapshot.pools.deployed]
    return f"{' and '.join(counts) or 'No pods'} are ready"


def _get_ready_reason(
    snapshot: Snapshot, previous: Status, counts: str, *, has_error: bool
) -> ConditionReason | None:
    routed, servers = snapshot.routing.routed, snapshot.pools.servers
    if not servers.deployment or (routed and not snapshot.pools.routers.ready):
        return None
    if servers.ready:
        return ConditionReason("Serving", counts)
    if not routed:
        return None
    if servers.desired == 0:
        return _SCALED_TO_ZERO
    # A cold start is routine, and should trigger no alert unless it fails.
    was_at_zero = any(old.reason in (_SCALED_TO_ZERO.reason, _WAKING.reason) for old in previous.conditions)
    return _WAKING if was_at_zero and not has_error else None


def _get_failure_before_scale_to_zero(snapshot: Snapshot, previous: Status) -> ConditionReason | None:
    """Scaling to zero fixes nothing, so a replica's failure is reported until the next start or edit."""
    servers = snapshot.pools.servers
    if servers.desired or not (
        servers.deployment and snapshot.routing.routed and snapshot.pools.routers.ready
    ):
        return None
    last = next((condition for condition in previous.conditions if condition.type == "Ready"), None)
    if not last or last.status == "True" or last.reason == "Starting":
        return None
    is_edited = last.observed_generation != snapshot.owner["metadata"]["generation"]
    if last.reason == _ASLEEP_AFTER_FAILURE:
        return None if is_edited else ConditionReason(last.reason, last.message)
    if not previous.desired_replicas:  # The routers failed, not a replica.
        return None
    message = f"The next request retries. {last.reason}: {last.message}"
    return ConditionReason(_ASLEEP_AFTER_FAILURE, message)


def _is_up_to_date(snapshot: Snapshot) -> bool:
    pools = snapshot.pools
    if snapshot.error or not snapshot.routing.is_converged or not pools.servers.deployment:
        return False
    return all(_is_rolled_out(pool.deployment) for pool in pools.deployed)


def _is_rolled_out(deployment: Object) -> bool:
    status = deployment.get("status", {})
    return status.get("observedGeneration") == deployment["metadata"]["generation"] and all(
        status.get(count, 0) == deployment["spec"]["replicas"]
        for count in ("replicas", "updatedReplicas", "readyReplicas")
    )


def _get_rollback_reason(snapshot: Snapshot) -> ConditionReason | None:
    if snapshot.rollout and (failure := snapshot.rollout.failure):
        message = f"The new pods failed, so the last ready revision runs instead. {failure}"
        return ConditionReason("RolledBack", message)
    return None


def _get_volume_error(snapshot: Snapshot) -> ConditionReason | None:
    if not (claims := " and ".join(snapshot.single_node_claims)):
        return None
    return ConditionReason(
        "VolumeNotShared",
        f"Only one node can mount {claims}, so replicas on other nodes cannot start: use ReadWriteMany",
    )


def _get_errors(snapshot: Snapshot, now: str) -> Iterator[ConditionReason]:
    """Yield the errors that keep pods from being ready, the most fundamental first."""
    if snapshot.error:
        yield snapshot.error
    for pool in snapshot.pools.deployed:
        yield from get_pool_errors(pool, now)
    if volume_error := _get_volume_error(snapshot):
        # Such a pod's status is only ContainerCreating. The attach error is in an Event.
        scheduled = list(filter(is_scheduled, snapshot.pools.servers.pods))
        attached_nodes = {pod["spec"]["nodeName"] for pod in scheduled if is_running(pod)}
        if attached_nodes and any(pod["spec"]["nodeName"] not in attached_nodes for pod in scheduled):
            yield volume_error
