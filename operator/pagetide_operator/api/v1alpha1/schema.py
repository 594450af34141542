"""The base model, field types and schema extensions of the CRD."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

# A Kubernetes object, or a part of one, as decoded JSON.
Object = dict[str, Any]

Count = Annotated[int, Field(ge=1, json_schema_extra={"format": "int32"})]
ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")]
LabelValue = Annotated[str, Field(max_length=63, pattern=r"^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$")]
Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
Quantity = Annotated[
    int | str,
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "pattern": r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$"}
    ),
]


def build_cel_rule(expression: str, message: str) -> dict[str, Any]:
    """A CEL rule, which the API server enforces at `kubectl apply`."""
    return build_cel_rules({message: expression})


def build_cel_rules(expressions: dict[str, str]) -> dict[str, Any]:
    """`expressions` maps each error message to its CEL rule."""
    checks = [{"rule": expression, "message": message} for message, expression in expressions.items()]
    return {"x-kubernetes-validations": checks}


def build_list_map_keys(*fields: str) -> dict[str, Any]:
    """Mark a list as a map whose key is `fields`."""
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": list(fields)}


class Schema(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, frozen=True, use_attribute_docstrings=True
    )

    def to_object(self) -> Object:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
