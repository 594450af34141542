"""Generates the CustomResourceDefinition from the spec and status models. `make crds` writes it out."""

import json

import kubernetes.client
import yaml
from pydantic import TypeAdapter

from pagetide_operator.api.v1alpha1.schema import LabelValue, Object, Schema, build_cel_rule
from pagetide_operator.api.v1alpha1.spec import GROUP, KIND, PLURAL, VERSION, Spec
from pagetide_operator.api.v1alpha1.status import Status

# A Service's name may have 63 characters. The rest is reserved for suffixes.
_NAME_RULE = build_cel_rule(
    "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')",
    "the name becomes a host name: at most 50 lower-case letters, digits and dashes, starting with a letter",
)
_COLUMNS = [
    ("Model", "string", ".spec.model.name"),
    ("Ready", "integer", ".status.readyReplicas"),
    ("Desired", "integer", ".status.desiredReplicas"),
    ("KV%", "integer", ".status.kvCacheUtilization"),
    ("Queue", "integer", ".status.waitingRequests"),
    ("Status", "string", '.status.conditions[?(@.type=="Ready")].reason'),
    ("URL", "string", ".status.url"),
    ("Age", "date", ".metadata.creationTimestamp"),
]
# By field name. Upstream enforces these in Go, so only the Deployment would be rejected, not the LLMService.
_UPSTREAM_CONSTRAINTS: dict[str, Object] = {
    "operator": {"enum": ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]},
    "weight": {"minimum": 1, "maximum": 100},
    "matchLabels": {"additionalProperties": TypeAdapter(LabelValue).json_schema()},
}
_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}


class LLMService(Schema):
    """A model, served behind an OpenAI-compatible API by as many replicas as its load needs."""

    spec: Spec
    """The desired state."""
    status: Status | None = None
    """The state that the operator last observed."""


def _get_upstream_schema(model_name: str) -> Object:
    """Return the structural schema of a model of the `kubernetes` package."""
    schema = getattr(kubernetes.client, model_name).model_json_schema()
    definitions = schema.pop("$defs")
    for model in schema, *definitions.values():
        del model["additionalProperties"]  # A structural schema cannot have both this and `properties`.
        model["description"] = model["description"].partition("\n\nAttributes:")[0]
        for name, field in model["properties"].items():
            field |= _UPSTREAM_CONSTRAINTS.get(name, {})
    return _to_structural(schema, definitions)


def _to_structural(schema: Object, definitions: Object) -> Object:
    """Convert JSON Schema to a structural schema: no references, and optional fields instead of null."""
    schema = dict(schema)
    if options := schema.pop("anyOf", None):
        (present,) = (option for option in options if option != {"type": "null"})
        schema = present | schema
    if model_name := schema.pop("x-upstream-model", None):
        return _get_upstream_schema(model_name) | {"description": schema["description"]}
    if reference := schema.pop("$ref", None):
        schema = definitions[reference.rpartition("/")[2]] | schema
    schema.pop("title", None)
    if "properties" in schema:
        schema["properties"] = {
            name: _to_structural(field, definitions) for name, field in schema["properties"].items()
        }
        schema["default"] = _drop_empty(schema.get("default") or {})
    for part in schema.keys() & {"items", "additionalProperties"}:
        schema[part] = _to_structural(schema[part], definitions)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "exclusiveMinimum" in schema:
        schema |= {"minimum": schema["exclusiveMinimum"], "exclusiveMinimum": True}
    return _drop_empty(schema)


def _drop_empty(values: Object) -> Object:
    return {key: value for key, value in values.items() if value not in (None, [], {})}


def build_root_schema() -> Object:
    schema = LLMService.model_json_schema()
    definitions = schema.pop("$defs")
    return _to_structural(schema, definitions) | _NAME_RULE


def build_crd() -> Object:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting the CRD would delete every LLMService, so `helm uninstall` must leave it.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower()},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}, "scale": _SCALE},
                    "additionalPrinterColumns": [
                        {"name": name, "type": type, "jsonPath": path} for name, type, path in _COLUMNS
                    ],
                    "schema": {"openAPIV3Schema": build_root_schema()},
                }
            ],
        },
    }


def render_crd() -> str:
    header = "# Generated from operator/pagetide_operator/api/v1alpha1/spec.py by `make crds`.\n"
    # Through JSON, so that parts which the models share do not become YAML anchors.
    return header + yaml.safe_dump(json.loads(json.dumps(build_crd())), sort_keys=False, width=110)


if __name__ == "__main__":
    print(render_crd(), end="")
