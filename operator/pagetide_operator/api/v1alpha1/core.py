"""The `core/v1` types in the spec, under their upstream names.

The `kubernetes` package's models would change these types. They lack the defaults that stored specs and pod
template digests rely on, and they accept what an LLMService must not: any resource name, and environment
sources that the secret policy does not check. Affinity has neither problem, so codegen/crd.py derives it.
"""

from typing import Literal

from pydantic import ConfigDict, Field

from pagetide_operator.api.v1alpha1.schema import LabelValue, ObjectName, Quantity, Schema, build_cel_rule


class LocalObjectReference(Schema):
    name: ObjectName
    """A Secret in the LLMService's namespace. You must have permission to read it."""


class SecretKeySelector(Schema):
    name: ObjectName
    """A Secret in the LLMService's namespace."""
    key: str = Field(default="token", max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")
    """The key in that Secret."""


class EnvVarSource(Schema):
    secret_key_ref: SecretKeySelector
    """You must have permission to read this Secret."""


class EnvVar(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rule(
            "has(self.value) != has(self.valueFrom)", "specify either value or valueFrom"
        )
    )

    name: str = Field(max_length=253, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The variable's name."""
    value: str | None = Field(default=None, max_length=32768)
    """The literal value. $(NAME) is not expanded."""
    value_from: EnvVarSource | None = None
    """The source of the value."""


class ResourceList(Schema):
    cpu: Quantity | None = None
    """Cores, such as 4 or 500m."""
    memory: Quantity | None = None
    """Host memory, such as 16Gi."""
    ephemeral_storage: Quantity | None = Field(default=None, alias="ephemeral-storage")
    """Local disk, which stores the weights downloaded from the Hub."""


class ResourceRequirements(Schema):
    requests: ResourceList | None = None
    """The resources that the scheduler reserves."""
    limits: ResourceList | None = None
    """The maximum resources that a pod may use."""


class Toleration(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rule(
            "self.operator == 'Exists' ? !has(self.value) : has(self.key)",
            "operator Equal requires a key, and Exists accepts no value",
        )
    )

    key: str | None = None
    """The taint's key. Default: any."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Exists matches any value."""
    value: LabelValue | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Default: any."""
    toleration_seconds: int | None = None
    """How long the pod tolerates a NoExecute taint before it is evicted. Default: indefinitely."""
