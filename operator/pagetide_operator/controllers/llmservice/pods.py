"""An LLMService's pods, grouped by role."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import filterfalse
from typing import Self

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.manifests.common import BEHIND_ROUTER_LABEL, COMPONENT_LABEL, TEMPLATE_LABEL

# The labels and annotations that identify a pod's template.
_TEMPLATE_KEYS = [
    ("labels", TEMPLATE_LABEL),
    ("labels", BEHIND_ROUTER_LABEL),
    ("annotations", "kubectl.kubernetes.io/restartedAt"),
]
_SHUTDOWN = re.compile("node shutdown|node is shutting down")  # Not the pod's fault.
_REPLACEMENT_SECONDS = 60  # A pod created this soon after another terminated is its replacement.


@dataclass(frozen=True)
class Pool:
    """The pods of one role, and their Deployment."""

    role: str
    pods: list[Object] = field(default_factory=list)
    draining: list[Object] = field(default_factory=list)
    deployment: Object = field(default_factory=dict)  # Empty if there is none.
    evicted: list[Object] = field(default_factory=list)  # Or rejected by a kubelet's admission.

    @classmethod
    def from_pods(cls, role: str, pods: list[Object], now: str, deployment: Object) -> Self:
        pool = cls(role, deployment=deployment)
        for pod in pods:
            if pod["metadata"]["labels"].get(COMPONENT_LABEL) != role:
                continue
            # This is when its grace period ends. A pod that is still listed after that is on a lost node.
            deadline = pod["metadata"].get("deletionTimestamp")
            if pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
                # Containers are restarted in place, so a pod that nobody deleted was evicted by its kubelet.
                if not (deadline or _SHUTDOWN.search(get_eviction_message(pod))):
                    pool.evicted.append(pod)
            elif not deadline:
                pool.pods.append(pod)
            elif now < deadline:
                pool.draining.append(pod)
        return pool

    @property
    def desired(self) -> int:
        return self.deployment["spec"]["replicas"] if self.deployment else 0

    @property
    def ready(self) -> list[Object]:
        return list(filter(is_ready, self.pods))

    @property
    def started(self) -> list[Object]:
        """The pods that may have requests in flight, whether or not they accept new ones."""
        return [pod for pod in self.pods + self.draining if get_container_status(pod).get("started")]

    @property
    def current(self) -> list[Object]:
        return list(filter(self._is_current, self.pods))

    @property
    def outdated(self) -> list[Object]:
        return list(filterfalse(self._is_current, self.pods))

    def list_recent_evictions(self, now: str) -> list[Object]:
        """Return the chain of evicted pods that replaced each other since the last ready pod, newest first.

        Evicted pods are not garbage-collected, so most of `evicted` may be irrelevant.
        """
        ready = list(filter(is_ready, self.current))
        if not self.evicted or len(ready) >= self.desired:
            return []
        last_ready_at = max(map(_get_creation_time, ready), default="")
        since = min(map(_get_creation_time, filterfalse(is_ready, self.current)), default=now)
        chain = []
        for pod in sorted(filter(self._is_current, self.evicted), key=get_termination_time, reverse=True):
            if (
                _get_creation_time(pod) >= last_ready_at
                and get_elapsed_seconds(get_termination_time(pod), since) < _REPLACEMENT_SECONDS
            ):
                chain.append(pod)
                since = min(since, _get_creation_time(pod))
        return chain

    def has_template(self, template: Object) -> bool:
        """Whether the Deployment has `template`, with or without --behind-router."""
        if not self.deployment:
            return False
        live_labels = self.deployment["spec"]["template"]["metadata"]["labels"]
        return live_labels.get(TEMPLATE_LABEL) == template["metadata"]["labels"].get(TEMPLATE_LABEL)

    def _is_current(self, pod: Object) -> bool:
        template = self.deployment["spec"]["template"]
        return all(
            pod["metadata"].get(part, {}).get(key) == template["metadata"].get(part, {}).get(key)
            for part, key in _TEMPLATE_KEYS
        )


@dataclass(frozen=True)
class Pools:
    servers: Pool = field(default_factory=lambda: Pool("server"))
    routers: Pool = field(default_factory=lambda: Pool("router"))
    prefill: Pool = field(default_factory=lambda: Pool("prefill"))

    @classmethod
    def from_pods(cls, pods: list[Object], now: str, deployments: dict[str, Object]) -> Self:
        """`deployments` are by role."""

        def build_pool(role: str) -> Pool:
            return Pool.from_pods(role, pods, now, deployments.get(role, {}))

        return cls(servers=build_pool("server"), routers=build_pool("router"), prefill=build_pool("prefill"))

    def __iter__(self) -> Iterator[Pool]:
        return iter((self.servers, self.routers, self.prefill))

    @property
    def deployed(self) -> list[Pool]:
        return [pool for pool in self if pool.deployment]


def is_ready(pod: Object) -> bool:
    conditions = pod.get("status", {}).get("conditions", [])
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


def get_container_status(pod: Object) -> Object:
    """Return the main container's status, ignoring injected sidecars. Empty until it has one."""
    containers = pod.get("status", {}).get("containerStatuses", [])
    return next((status for status in containers if status["name"] in ("server", "router")), {})


def is_scheduled(pod: Object) -> bool:
    return "nodeName" in pod["spec"]


def is_running(pod: Object) -> bool:
    return "running" in get_container_status(pod).get("state", {})


def get_eviction_message(pod: Object) -> str:
    """An evicted pod that exits with 0 keeps the kubelet's message only after node-pressure eviction."""
    conditions = pod["status"].get("conditions", [])
    disruption: Object = next((item for item in conditions if item["type"] == "DisruptionTarget"), {})
    return (pod["status"].get("message") or disruption.get("message", "")).strip()


def get_termination_time(pod: Object) -> str:
    """Return the last transition, which is the removal of the sandbox. A rejected pod never had one."""
    changes = (item.get("lastTransitionTime") or "" for item in pod["status"].get("conditions", []))
    return max([_get_creation_time(pod), pod["status"].get("startTime", ""), *changes])


def get_elapsed_seconds(earlier: str, later: str) -> float:
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()


def _get_creation_time(pod: Object) -> str:
    return pod["metadata"]["creationTimestamp"]
