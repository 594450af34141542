"""Builds the manifests of a ValidatingAdmissionPolicy that ships with the CRD."""

import yaml

from pagetide_operator.api.v1alpha1.schema import Object


def build_manifests(name: str, policy_spec: Object) -> list[Object]:
    """Return the policy and its binding. Like the CRD, they outlive `helm uninstall` and `helm rollback`."""
    specs = {
        "ValidatingAdmissionPolicy": policy_spec,
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    return [
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {
                "name": name,
                "labels": {"app.kubernetes.io/name": "pagetide"},
                "annotations": {"helm.sh/resource-policy": "keep"},
            },
            "spec": spec,
        }
        for kind, spec in specs.items()
    ]


def render_manifests(manifests: list[Object], source_file: str) -> str:
    header = f"# Generated from operator/pagetide_operator/codegen/{source_file} by `make crds`.\n"
    return header + yaml.safe_dump_all(manifests, sort_keys=False, width=110)
