"""Translates the failures of a pool's pods into condition reasons and messages."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pagetide.errors import ExitReason
from pagetide.protocol.exit_reasons import parse_exit_message
from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.controllers.llmservice.pods import (
    Pool,
    get_container_status,
    get_eviction_message,
    is_ready,
    is_scheduled,
)


class ConditionReason(NamedTuple):
    reason: str
    message: str


class TimedError(NamedTuple):
    error: ConditionReason
    since: str


# In each table, the first pattern that occurs in a message applies.
_SCHEDULING_ERRORS = {
    r"persistentvolumeclaim .* not found|unbound immediate": ConditionReason(
        "VolumeMissing", "A PersistentVolumeClaim is missing or unbound"
    ),
    r"Insufficient [-.\w]+/": ConditionReason("NoGPUFree", "No node has enough free GPUs"),
    r"": ConditionReason("Unschedulable", "No node meets the pod's requirements"),
}
_WAITING_ERRORS = {
    r"^(ErrImage|ImagePull|InvalidImage)": ConditionReason(
        "ImagePullFailed", "The image {image} cannot be pulled"
    ),
    r"^CreateContainerConfigError .*[Ss]ecret": ConditionReason(
        "SecretMissing", "A Secret, or its key, is missing"
    ),
}
# Servers of 0.3.0 report no reason code. Their messages are frozen, and an upgrade leaves them running.
_REASONS_BY_0_3_0_MESSAGE = {
    r"is gated": ExitReason.MODEL_GATED,
    r"is neither a folder nor on the Hub|has no revision": ExitReason.MODEL_NOT_FOUND,
    r"(?i)out of memory|for lack of memory": ExitReason.OUT_OF_MEMORY,
}
_LOG_PREFIX = re.compile(r"^[-\d]+ [:,\d]+ [A-Z]+ ")  # The timestamp and the level.
_NO_CAPACITY = re.compile(r"Insufficient |Too many pods|anti-affinity|ReadWriteOncePod|exceeded quota")
_SCHEDULER_SUFFIX = re.compile(r" (?:no new claims|preemption:)|(?<=[.]) not found")


def is_scheduling_error(error: ConditionReason) -> bool:
    """Whether the pod may still be scheduled later, with no change to the spec."""
    return error.reason in ("NoGPUFree", "Unschedulable", "QuotaExceeded")


def is_capacity_error(error: ConditionReason) -> bool:
    """Whether deleting another pod may allow the pod to be scheduled."""
    return is_scheduling_error(error) and bool(_NO_CAPACITY.search(error.message))


def get_pool_errors(pool: Pool, now: str) -> Iterator[ConditionReason]:
    if creation_error := get_creation_error(pool):
        yield creation_error.error
    yield from filter(None, (get_pod_error(pool.role, pod) for pod in pool.current + pool.outdated))
    evicted = pool.list_recent_evictions(now)
    # A single eviction is routine while other pods are ready.
    if len(evicted) > 1 or (evicted and not any(map(is_ready, pool.current))):
        yield get_eviction_error(evicted[0])


def get_eviction_error(pod: Object) -> ConditionReason:
    default = "A pod was evicted, probably for exceeding its ephemeral-storage limit. See its Events"
    return ConditionReason(pod["status"].get("reason", "Evicted"), get_eviction_message(pod) or default)


def get_creation_error(pool: Pool) -> TimedError | None:
    """Return why the ReplicaSet cannot create pods."""
    for condition in pool.deployment.get("status", {}).get("conditions", []):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            message = condition["message"]
            reason = "QuotaExceeded" if "exceeded quota" in message else condition["reason"]
            return TimedError(ConditionReason(reason, message), condition["lastTransitionTime"])
    return None


def get_pod_error(role: str, pod: Object) -> ConditionReason | None:
    if is_ready(pod):
        return None
    status = pod.get("status", {})
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            detail = _SCHEDULER_SUFFIX.split(condition.get("message", ""))[0]
            if error := _match_first(_SCHEDULING_ERRORS, detail):
                return ConditionReason(error.reason, f"{error.message}: {detail}")
    errors = (_get_container_error(role, container) for container in status.get("containerStatuses", []))
    return next(filter(None, errors), None)


def is_persistently_failing(role: str, pod: Object) -> bool:
    """Whether `pod` is scheduled and failing, and is not running its first or second attempt."""
    container = get_container_status(pod)
    is_stuck = container.get("restartCount", 0) > 1 or "waiting" in container.get("state", {})
    return is_scheduled(pod) and is_stuck and get_pod_error(role, pod) is not None


def _get_container_error(role: str, container: Object) -> ConditionReason | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    if error := _match_first(_WAITING_ERRORS, f"{waiting.get('reason')} {waiting.get('message')}"):
        summary = error.message.format(image=container["image"])
        return ConditionReason(error.reason, f"{summary}: {waiting.get('message', '')}")
    if terminated := state.get("terminated") or container.get("lastState", {}).get("terminated"):
        return _get_termination_error(role, terminated)
    return ConditionReason(waiting["reason"], waiting["message"]) if "message" in waiting else None


def _get_termination_error(role: str, terminated: Object) -> ConditionReason:
    default_reason = f"{role.title()}Failed"
    if terminated.get("reason") == "OOMKilled":
        message = f"The {role} was OOM-killed: increase the memory in its resources"
        return ConditionReason(ExitReason.OUT_OF_MEMORY.value, message)
    if (signal := terminated["exitCode"] - 128) > 0:  # Its log does not explain a signal.
        return ConditionReason(default_reason, f"The {role} was terminated by signal {signal}")
    reported = parse_exit_message(terminated.get("message", ""))
    message = _summarize_log(reported.text) or f"The {role} exited with code {terminated['exitCode']}"
    reason = reported.reason or _match_first(_REASONS_BY_0_3_0_MESSAGE, message)
    return ConditionReason(reason.value if reason else default_reason, message)


def _summarize_log(log: str) -> str:
    """Return the last line of `log`. If that only reports a child's exit status, start at its cause."""
    lines = [_LOG_PREFIX.sub("", line) for line in log.splitlines() if line.strip()]
    start = len(lines) - 1
    while start > 0 and "exited with status" in lines[start]:
        start -= 1
    return " / ".join(lines[start:])


def _match_first[Value](table: dict[str, Value], message: str) -> Value | None:
    return next((value for pattern, value in table.items() if re.search(pattern, message)), None)
