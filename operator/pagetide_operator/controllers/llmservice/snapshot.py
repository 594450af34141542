"""The cluster's state after one reconcile. The autoscaler, the status and the metrics read it."""

from dataclasses import dataclass, field

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.status import RolloutStatus
from pagetide_operator.controllers.llmservice.pod_errors import ConditionReason
from pagetide_operator.controllers.llmservice.pods import Pools
from pagetide_operator.controllers.llmservice.routing import Routing


@dataclass
class Snapshot:
    owner: Object  # The LLMService.
    pools: Pools = field(default_factory=Pools)
    error: ConditionReason | None = None  # Why the spec could not be applied.
    has_client_service: bool = True
    routing: Routing = field(default_factory=Routing)
    rollout: RolloutStatus | None = None
    commits: dict[str, str] | None = None
    is_pinning: bool = False  # A server may be waiting for its commit.
    single_node_claims: list[str] = field(default_factory=list)
