"""Decides from the pods whether a rollout is complete, has failed, or must replace pods in place.

The Deployments replace the pods. The decisions are stored in the status, so they survive an operator restart.
"""

from collections.abc import Iterator

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import RolloutPolicy
from pagetide_operator.api.v1alpha1.status import RolloutStatus
from pagetide_operator.controllers.llmservice import pod_errors
from pagetide_operator.controllers.llmservice.pod_errors import ConditionReason, TimedError
from pagetide_operator.controllers.llmservice.pods import (
    Pool,
    get_container_status,
    get_elapsed_seconds,
    get_termination_time,
    is_ready,
    is_running,
    is_scheduled,
)
from pagetide_operator.manifests.common import STARTUP_TIMEOUT_SECONDS


def get_max_unavailable(rollout: RolloutStatus, pool: Pool) -> int:
    min_ready = (rollout.in_place or {}).get(pool.role)
    return 0 if min_ready is None else max(1, pool.desired - min_ready)


def advance_rollout(
    rollout: RolloutStatus,
    pools: list[Pool],
    changed_roles: set[str],
    draining_roles: set[str],
    policy: RolloutPolicy,
    now: str,
) -> RolloutStatus:
    """Return the next status.

    `changed_roles` have a template that differs from the last ready revision's. `draining_roles` have a pod
    that is draining or has just terminated, which may still free capacity for a new pod.
    """
    in_place = {}
    for pool in pools:
        min_ready = (rollout.in_place or {}).get(pool.role)
        is_draining = pool.role in draining_roles
        if pool.role in changed_roles and rollout.last_ready and not rollout.failure:
            is_degraded = min_ready is not None and not is_draining and len(pool.ready) <= min_ready
            if error := _get_failure(pool, is_degraded, policy, now):
                failure = f"{error.reason}: {error.message}"
                return rollout.model_copy(update={"failure": failure, "in_place": None})
        if min_ready is None and not is_draining and policy.replace_in_place and _lacks_capacity(pool):
            min_ready = _get_min_ready(pool)
        if min_ready is not None and pool.desired and not _is_complete(pool):
            in_place[pool.role] = min_ready
    is_complete = not rollout.failure and all(
        _is_complete(pool) for pool in pools if pool.role in changed_roles
    )
    last_ready = rollout.revision if is_complete else rollout.last_ready
    return rollout.model_copy(update={"last_ready": last_ready, "in_place": in_place or None})


def _is_complete(pool: Pool) -> bool:
    return bool(pool.ready) and not pool.outdated


def _lacks_capacity(pool: Pool) -> bool:
    """Whether there is no capacity for a new pod, and no other new pod is about to replace an old one."""
    starting = [pod for pod in pool.current if not is_ready(pod)]
    if not pool.outdated or any(map(_is_scheduled_or_nominated, starting)):
        return False
    return any(pod_errors.is_capacity_error(timed.error) for timed in _get_blocking_errors(pool))


def _get_min_ready(pool: Pool) -> int:
    # Deleting an old pod that is scheduled but not ready frees capacity and costs no availability.
    has_unready_pod = any(_is_scheduled_or_nominated(pod) and not is_ready(pod) for pod in pool.outdated)
    return max(0, len(pool.ready) - (0 if has_unready_pod else 1))


def _get_failure(pool: Pool, is_degraded: bool, policy: RolloutPolicy, now: str) -> ConditionReason | None:
    """`is_degraded` means that an old pod has been deleted to free capacity."""
    for timed in _get_blocking_errors(pool):
        # Waiting to be scheduled is harmless while all old pods still serve.
        is_harmful = is_degraded or not pod_errors.is_scheduling_error(timed.error)
        if is_harmful and get_elapsed_seconds(timed.since, now) >= policy.rollback_after_seconds:
            return timed.error
    # Evictions must persist, because brief pressure on one node can evict several pods at once.
    if len(evicted := pool.list_recent_evictions(now)) > 1:
        latest, earliest = evicted[0], evicted[-1]
        duration = get_elapsed_seconds(get_termination_time(earliest), get_termination_time(latest))
        if duration >= policy.rollback_after_seconds:
            return pod_errors.get_eviction_error(latest)
    if not any(map(is_ready, pool.current)):
        for pod in pool.current:
            if (
                get_elapsed_seconds(pod.get("status", {}).get("startTime", now), now)
                > STARTUP_TIMEOUT_SECONDS
            ):
                message = f"The {pool.role} was not ready after {STARTUP_TIMEOUT_SECONDS} s"
                return ConditionReason("TimedOut", message)
    return None


def _get_blocking_errors(pool: Pool) -> Iterator[TimedError]:
    """Yield the errors that prevent the new pods from starting."""
    if creation_error := pod_errors.get_creation_error(pool):
        yield creation_error
    for pod in pool.current:
        container = get_container_status(pod)
        # The first crash, such as an interrupted download, gets a retry.
        is_retrying = is_running(pod) or (
            "terminated" in container.get("state", {}) and not container.get("restartCount")
        )
        if not is_retrying and (error := pod_errors.get_pod_error(pool.role, pod)):
            since = pod.get("status", {}).get("startTime", pod["metadata"]["creationTimestamp"])
            yield TimedError(error, since)


def _is_scheduled_or_nominated(pod: Object) -> bool:
    return is_scheduled(pod) or "nominatedNodeName" in pod.get("status", {})
