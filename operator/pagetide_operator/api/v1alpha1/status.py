"""The LLMService status. It is stored, and other versions of the operator read it."""

from typing import Literal

from pydantic import Field

from pagetide_operator.api.v1alpha1.schema import Object, Schema, Timestamp, build_list_map_keys


class Condition(Schema):
    type: str
    """Ready, UpToDate or Scalable."""
    status: Literal["True", "False"]
    """Whether the condition is met."""
    reason: str
    """The cause of the status, as one CamelCase word."""
    message: str
    """The cause of the status, in human-readable form."""
    observed_generation: int
    """The metadata.generation that the condition is based on."""
    last_transition_time: Timestamp
    """When the condition's status last changed."""


class ScaleEvent(Schema):
    time: Timestamp
    """When the replica count changed."""
    reason: str
    """The old and new replica counts, and the cause of the change."""


class AutoscalerStatus(Schema):
    """The status fields that the autoscaler measures."""

    kv_cache_utilization: int | None = None
    """The replicas' mean KV cache utilization, in percent. Updated at most every 10 s."""
    waiting_requests: int | None = None
    """The number of requests queued in routers and replicas. Updated at most every 10 s."""
    startup_seconds: float | None = None
    """The time from a replica being scheduled until it is ready, including any download."""
    last_scale: ScaleEvent | None = None
    """The autoscaler's latest change to a replica count."""


class RolloutStatus(Schema):
    revision: int = Field(alias="release")
    """The revision that the spec specifies. The ControllerRevision NAME-REVISION stores its pod templates."""
    last_ready: int | None = None
    """The latest revision whose pods became ready."""
    failure: str | None = None
    """Why `release` was rolled back to `lastReady`."""
    in_place: dict[str, int] | None = None
    """For each component that is being replaced in place, the minimum number of ready pods."""

    @property
    def active_revision(self) -> int:
        return self.last_ready if self.failure and self.last_ready else self.revision

    @property
    def can_roll_back(self) -> bool:
        return self.last_ready not in (None, self.active_revision)


class Status(AutoscalerStatus):
    observed_generation: int | None = None
    """The metadata.generation that the status is based on."""
    url: str | None = None
    """The base URL for OpenAI clients in the cluster."""
    desired_replicas: int | None = None
    """The desired number of replicas."""
    ready_replicas: int | None = None
    """The number of ready replicas."""
    replicas: int | None = None
    """The number of replicas that exist and are not terminating."""
    desired_prefill_replicas: int | None = None
    """The desired number of prefill replicas."""
    ready_prefill_replicas: int | None = None
    """The number of ready prefill replicas."""
    selector: str | None = None
    """The label selector of the replicas' pods, for an HPA."""
    commits: dict[str, str] | None = None
    """The commit that every replica loads, for each Hub model as NAME@REVISION."""
    rollout: RolloutStatus | None = None
    """The revisions of the pod templates in use."""
    conditions: list[Condition] = Field([], json_schema_extra=build_list_map_keys("type"))
    """Ready: the service can respond to requests. UpToDate: every desired pod is ready and has the current
    spec. Scalable: no volume restricts the replicas to one node."""

    def is_spec_applied(self, owner: Object) -> bool:
        """Whether the Deployments matched the current generation of `owner` when this status was written."""
        has_failed = any(
            condition.reason in ("Refused", "ReconcileFailed", "RolledBack") for condition in self.conditions
        )
        return self.observed_generation == owner["metadata"]["generation"] and not has_failed
