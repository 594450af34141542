"""Generates the admission policy that rejects a CRD update which removes a `spec` field.

`helm rollback` restores the older CRD, and the API server would then prune the newer fields from every stored
LLMService. `make crds` writes the policy out.
"""

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import GROUP, PLURAL
from pagetide_operator.codegen import crd
from pagetide_operator.codegen.admission_policy import build_manifests, render_manifests

NAME = "pagetide-schema"


def _get_depth(schema: Object) -> int:
    fields = schema.get("items", schema).get("properties", {})
    return max((1 + _get_depth(field) for field in fields.values()), default=0)


def _build_subset_expression(old_schema: str, new_schema: str, depth: int) -> str:
    """Return CEL that is true if `new_schema` has every field of `old_schema`, down to `depth` levels."""
    if depth == 0:
        return "true"
    old, new, name = f"old{depth}", f"new{depth}", f"name{depth}"
    old_fields, new_fields = (
        f"{schema}.?items.orValue({schema}).?properties.orValue({{}})" for schema in (old_schema, new_schema)
    )
    nested = _build_subset_expression(f"{old}[{name}]", f"{new}[{name}]", depth - 1)
    check = f"{old}.all({name}, {name} in {new} && {nested})"
    # CEL has neither recursion nor `let`. A comprehension over one element binds a variable.
    return f"[{old_fields}].all({old}, [{new_fields}].all({new}, {check}))"


def render_policy() -> str:
    rule = {
        "apiGroups": ["apiextensions.k8s.io"],
        "apiVersions": ["v1"],
        "resources": ["customresourcedefinitions"],
        "resourceNames": [f"{PLURAL}.{GROUP}"],
        "operations": ["UPDATE"],
    }
    path = "spec.versions[0].schema.openAPIV3Schema.properties.spec"
    depth = _get_depth(crd.build_root_schema()["properties"]["spec"])
    policy_spec = {
        "matchConstraints": {"resourceRules": [rule]},
        "variables": [
            {"name": "oldSchema", "expression": f"dyn(oldObject).{path}"},
            {"name": "newSchema", "expression": f"dyn(object).{path}"},
        ],
        "validations": [
            {
                "expression": _build_subset_expression("variables.oldSchema", "variables.newSchema", depth),
                "message": "this CRD lacks spec fields of the installed one, whose values would be "
                "deleted from every LLMService. To allow that, delete the "
                f"ValidatingAdmissionPolicyBinding {NAME}",
                "reason": "Forbidden",
            }
        ],
    }
    return render_manifests(build_manifests(NAME, policy_spec), "schema_policy.py")


if __name__ == "__main__":
    print(render_policy(), end="")
