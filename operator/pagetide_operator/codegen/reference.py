"""Generates docs/llmservice.md from the CRD's schema, so that it says what `kubectl explain` does."""

import json
from collections.abc import Iterator

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.codegen.crd import root_schema

_INTRODUCTION = """\
<!-- Made by: python -m pagetide_operator.codegen.reference > docs/llmservice.md -->
# LLMService reference

Every field of `pagetide.io/v1alpha1`, as `kubectl explain llmservice` gives it. Only `spec.model.name` is
required. The name has at most 50 lower-case letters, digits and dashes, and starts with a letter.
[Kubernetes](kubernetes.md) shows how the fields are used.
"""
_AS_IN_A_POD = ("affinity", "tolerations")


def _rows(schema: Object, prefix: str = "") -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        notes = [" ".join(field["description"].split())]
        if name in schema.get("required", []):
            notes.append("Required.")
        elif "default" in field and "properties" not in field:
            notes.append(f"Default: `{json.dumps(field['default'])}`.")
        yield f"| `{prefix}{name}` | {_type(field)} | {' '.join(notes)} |"
        if name not in _AS_IN_A_POD:
            yield from _rows(field.get("items", field), f"{prefix}{name}{'[]' * ('items' in field)}.")


def _type(field: Object) -> str:
    if choices := field.get("enum"):
        return ", ".join(f"`{choice}`" for choice in choices)
    if "maximum" in field:
        return f"{field['type']}, {field['minimum']} to {field['maximum']}"
    if "additionalProperties" in field:
        return "map"
    return field.get("type", "quantity")


def render() -> str:
    parts = root_schema()["properties"]
    tables = (
        "\n".join([f"## {part}", "", "| Field | Type | Meaning |", "|---|---|---|", *_rows(schema), ""])
        for part, schema in parts.items()
    )
    return "\n".join([_INTRODUCTION, *tables])


if __name__ == "__main__":
    print(render(), end="")
