"""The LLMService spec. The CRD is generated from these models: docstrings become `kubectl explain`."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from pagetide.config.router import RouterConfig
from pagetide_operator.api.v1alpha1.autoscaling import Autoscaling
from pagetide_operator.api.v1alpha1.core import (
    EnvVar,
    LocalObjectReference,
    ResourceRequirements,
    SecretKeySelector,
    Toleration,
)
from pagetide_operator.api.v1alpha1.engine import MAX_TENSOR_PARALLEL_SIZE, Engine
from pagetide_operator.api.v1alpha1.schema import (
    Count,
    LabelValue,
    Object,
    ObjectName,
    Quantity,
    Schema,
    build_cel_rule,
    build_cel_rules,
    build_list_map_keys,
)

GROUP = "pagetide.io"
VERSION = "v1alpha1"
KIND = "LLMService"
PLURAL = "llmservices"

_KEY_PATTERN = "^([a-z0-9]([-.a-z0-9]*[a-z0-9])?/)?[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?$"
# Not \s, which is wider in pydantic: the operator must be able to read whatever the API server admits.
_URL_PATTERN = r"^https?://[^\t\n\f\r /@]+(/[^\t\n\f\r ]*)?$"
_RESERVED_KEY_PATTERN = (
    "^(pagetide[.]io/.*|app[.]kubernetes[.]io/(name|instance|component|managed-by)|pod-template-hash)$"
)
_KEY_RULES = {"a key must be a name, or prefix/name": f"self.all(key, key.matches('{_KEY_PATTERN}'))"}
_POD_KEY_RULES = _KEY_RULES | {
    "the operator sets pagetide.io/*, and app.kubernetes.io/name, instance, component and managed-by": (
        f"self.all(key, !key.matches('{_RESERVED_KEY_PATTERN}'))"
    ),
    "a pod's AppArmor and seccomp profiles cannot be changed": (
        "self.all(key, !key.matches('security[.](alpha|beta)[.]kubernetes[.]io/'))"
    ),
}
AnnotationValue = Annotated[str, Field(max_length=4096)]


class Volume(Schema):
    claim_name: ObjectName
    """A PersistentVolumeClaim in the LLMService's namespace. It is mounted read-only."""
    path: str | None = Field(
        default=None,
        max_length=1024,
        json_schema_extra=build_cel_rule(
            "!self.startsWith('/') && !('..' in self.split('/'))", "must be a relative path without '..'"
        ),
    )
    """The directory in the volume that contains config.json. Default: the volume's root."""


class Model(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rule(
            "!has(self.volume) || !(has(self.revision) || has(self.tokenSecretRef) || has(self.endpoint))",
            "revision, tokenSecretRef and endpoint apply to the Hub, not to a volume",
        )
    )

    name: str = Field(max_length=253, pattern=r"^[A-Za-z0-9_][-A-Za-z0-9_./]*$")
    """The model's name on the Hugging Face Hub, and the served model name."""
    revision: str | None = Field(default=None, min_length=1, max_length=253)
    """The Hub branch, tag or commit. It is resolved once, to the commit in the status. Default: main."""
    token_secret_ref: SecretKeySelector | None = None
    """The Hub token, for a gated or private model. You must have permission to read this Secret."""
    endpoint: str | None = Field(default=None, max_length=1024, pattern=_URL_PATTERN)
    """The URL of a mirror of the Hub. It receives the token."""
    volume: Volume | None = None
    """Load the model from this volume instead of the Hub."""


class Cache(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rule(
            "!has(self.claimName) || !(has(self.storageClassName) || has(self.size) || has(self.accessMode))",
            "storageClassName, size and accessMode are for a new claim, and incompatible with claimName",
        )
    )

    claim_name: ObjectName | None = None
    """An existing PersistentVolumeClaim, which services may share. Default: the operator creates one."""
    storage_class_name: ObjectName | None = None
    """The new claim's class. Default: the cluster's."""
    size: Quantity | None = None
    """The new claim's size. Default: twice the download size estimated from the model's name."""
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] | None = None
    """The new claim's access mode. ReadWriteOnce allows only one node. Default: ReadWriteMany."""


class Router(Schema):
    enabled: bool = True
    """If false, the Service selects the servers directly, for example for use with your own gateway."""
    replicas: Count = 2
    """The number of routers."""
    queue_timeout: Annotated[int, Field(ge=1, le=86400)] | None = Field(
        default=None,
        description="Seconds that a request may be queued. It must exceed the cold start time. "
        f"Default: {RouterConfig.queue_timeout:g}.",
    )
    resources: ResourceRequirements | None = None
    """CPU and memory for each router. Default: requests of 100m and 128Mi, and a limit of 1Gi."""


class Prefill(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rule(
            "self.minReplicas <= self.maxReplicas", "minReplicas must not exceed maxReplicas"
        )
    )

    min_prompt_tokens: Count | None = Field(
        default=None,
        description="The minimum estimated number of uncached tokens for a prompt to use the prefill pool. "
        f"Default: {RouterConfig.min_prefill_tokens}.",
    )
    min_replicas: int = Field(default=1, ge=0, json_schema_extra={"format": "int32"})
    """The minimum number of prefill replicas. While none is ready, the decode replicas run prefill."""
    max_replicas: Count = 8
    """The maximum number of prefill replicas."""
    target_queued_tokens: Count | None = None
    """Scale up when queued prompt tokens per replica exceed this. Default: 16384; on a CPU, 2048."""
    resources: ResourceRequirements | None = None
    """CPU, memory and disk for each prefill replica. Default: those of the decode replicas."""
    node_selector: dict[str, LabelValue] = Field(
        default={}, max_length=64, json_schema_extra=build_cel_rules(_KEY_RULES)
    )
    """Labels that a prefill replica's node must have. Default: those of the decode replicas."""


class RolloutPolicy(Schema):
    replace_in_place: bool = True
    """If there is no capacity for a new pod, delete one old pod first. If false, wait for capacity."""
    rollback_after_seconds: Count = 120
    """The minimum age of a persistently failing new pod before rolling back to the last ready revision."""


class Service(Schema):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """NodePort and LoadBalancer expose the model outside the cluster, so set `apiKeySecretRef` with them."""
    annotations: dict[str, AnnotationValue] = Field(
        default={}, max_length=64, json_schema_extra=build_cel_rules(_KEY_RULES)
    )
    """Annotations for the Service, such as those that request an internal load balancer."""


_SPEC_RULES = build_cel_rules(
    {
        "minReplicas: 0 requires the router, which queues requests during a cold start": (
            "self.router.enabled || self.autoscaling.minReplicas > 0"
        ),
        "engine.tensorParallelSize differs from gpus: omit it, and set gpus instead": (
            "self.gpus == 0 || self.?engine.?tensorParallelSize.orValue(self.gpus) == self.gpus"
        ),
        "prefill requires the router, which dispatches to it": "!has(self.prefill) || self.router.enabled",
        "prefill requires prefix caching, which KV transfer uses": (
            "!has(self.prefill) || !has(self.engine) || (self.engine.?enablePrefixCaching.orValue(true)"
            " && !(has(self.engine.extraArgs) && '--no-enable-prefix-caching' in self.engine.extraArgs))"
        ),
        "prefill transfers one device's KV cache, so it is incompatible with tensor parallelism": (
            "!has(self.prefill) || (self.gpus <= 1 && self.?engine.?tensorParallelSize.orValue(1) == 1)"
        ),
    }
)
_SPEC_RULES["x-kubernetes-validations"].append(
    {
        # An unchanged count from before autoscaling was enabled is harmless.
        "rule": "!self.autoscaling.enabled || !has(self.replicas) || "
        "(oldSelf.hasValue() && has(oldSelf.value().replicas) && oldSelf.value().replicas == self.replicas)",
        "optionalOldSelf": True,
        "message": "the autoscaler sets the replica count: first set autoscaling.enabled to false",
    }
)


class Spec(Schema):
    model_config = ConfigDict(json_schema_extra=_SPEC_RULES)

    model: Model
    """The model to serve."""
    gpus: int = Field(default=1, ge=0, le=MAX_TENSOR_PARALLEL_SIZE)
    """GPUs per replica, on one node. More than one enables tensor parallelism. 0 runs on the CPU."""
    gpu_resource: str = Field(
        default="nvidia.com/gpu", max_length=253, pattern=r"^[a-z0-9][-.a-z0-9]*/[A-Za-z0-9][-_.A-Za-z0-9]*$"
    )
    """The device plugin's GPU resource name. The replicas tolerate the taint with this key."""
    engine: Engine = Engine()
    """The engine's options. Most are the `pagetide serve` flag of the same name."""
    cache: Cache | None = None
    """A volume that caches downloads and compiled kernels. Default: the chart's, if any."""
    autoscaling: Autoscaling = Autoscaling()
    """The bounds and targets of the replica count."""
    replicas: int | None = Field(default=None, ge=0, json_schema_extra={"format": "int32"})
    """The replica count while autoscaling is off, as `kubectl scale` sets it. Default: the current count."""
    prefill: Prefill | None = None
    """P/D disaggregation: a pool that prefills long prompts and transfers their KV blocks. Default: none."""
    rollout: RolloutPolicy = RolloutPolicy()
    """The rolling update and rollback policy."""
    router: Router = Router()
    """The routers, which queue requests in front of the replicas."""
    service: Service = Service()
    """The Service that clients call."""
    api_key_secret_ref: SecretKeySelector | None = None
    """The API key that clients must send. You must have permission to read this Secret. Default: none."""
    resources: ResourceRequirements = ResourceRequirements()
    """CPU, memory and disk per replica. Default: memory and disk requests estimated from the model's name."""
    env: list[EnvVar] = Field(default=[], max_length=100, json_schema_extra=build_list_map_keys("name"))
    """Environment variables for the servers."""
    image: str | None = Field(default=None, max_length=1024, pattern=r"^[A-Za-z0-9][-A-Za-z0-9_./:@]*$")
    """The servers' image, whose entry point is `pagetide`. Default: the chart's, for GPUs or the CPU."""
    image_pull_secrets: list[LocalObjectReference] = Field(
        default=[], max_length=16, json_schema_extra=build_list_map_keys("name")
    )
    """For servers and routers. Default: those of the namespace's default ServiceAccount."""
    labels: dict[str, LabelValue] = Field(
        default={}, max_length=64, json_schema_extra=build_cel_rules(_POD_KEY_RULES)
    )
    """Labels for the server pods."""
    annotations: dict[str, AnnotationValue] = Field(
        default={}, max_length=64, json_schema_extra=build_cel_rules(_POD_KEY_RULES)
    )
    """Annotations for the server pods."""
    node_selector: dict[str, LabelValue] = Field(
        default={}, max_length=64, json_schema_extra=build_cel_rules(_KEY_RULES)
    )
    """Labels that a server's node must have."""
    tolerations: list[Toleration] = Field(default=[], max_length=64)
    """The servers' tolerations, as in a Pod, in addition to that of the GPU taint."""
    affinity: Object | None = Field(default=None, json_schema_extra={"x-upstream-model": "V1Affinity"})
    """The servers' affinity, as in a Pod. They also have a soft topology spread constraint across nodes."""
    runtime_class_name: ObjectName | None = None
    """The servers' RuntimeClass, such as nvidia."""
    priority_class_name: ObjectName | None = Field(
        default=None,
        json_schema_extra=build_cel_rule(
            "!self.startsWith('system-')", "system classes are for the cluster's own pods"
        ),
    )
    """The PriorityClass of servers and routers."""

    @property
    def world_size(self) -> int:
        """The number of tensor-parallel ranks in a replica."""
        return self.gpus or self.engine.tensor_parallel_size or 1
