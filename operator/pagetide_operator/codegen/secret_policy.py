"""Generates the admission policy that ships with the CRD. `make crds` writes it out.

A spec's author chooses the image and the Hub mirror, and so can exfiltrate anything that its pods can read.
The policy prevents privilege escalation: it requires the permissions that the author would need directly.
"""

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import GROUP, PLURAL
from pagetide_operator.codegen.admission_policy import build_manifests, render_manifests

NAME = "pagetide-secrets"
# The CEL cost budget allows two authorizer checks per expression, and 28 per policy. So a list of Secrets
# is checked by a chain of variables, each of which removes one authorized name.
MAX_LISTED_SECRETS = 12
# Any other label or annotation of a pod may make a webhook inject a Secret, a sidecar or a cloud identity,
# or match another Service's selector. Some webhooks use unprefixed keys, so a denylist cannot be complete.
_ALLOWED_PREFIXES = [
    "app.kubernetes.io",
    "cluster-autoscaler.kubernetes.io",
    "karpenter.sh",
    "prometheus.io",
]


def _authorize(verb: str, resource: str, name: str = "") -> str:
    objects = f"authorizer.group('').resource('{resource}').namespace(request.namespace)"
    return f"{objects}{f'.name({name})' if name else ''}.check('{verb}').allowed()"


def _build_variables() -> dict[str, str]:
    variables = {
        "listed": "object.spec.?env.orValue([]).map(each, each.?valueFrom.secretKeyRef.hasValue(), "
        "each.valueFrom.secretKeyRef.name) + object.spec.?imagePullSecrets.orValue([]).map(each, each.name)",
        "unread0": f"size(variables.listed) == 0 || {_authorize('get', 'secrets')} ? [] : variables.listed",
        "podKeys": "object.spec.?labels.orValue({}).map(key, key) + "
        "object.spec.?annotations.orValue({}).map(key, key)",
        "privileged": "variables.podKeys.filter(key, !key.contains('/') || "
        f"!(key.split('/')[0] in {_ALLOWED_PREFIXES})) + "
        "object.spec.?env.orValue([]).map(each, each.name.startsWith('NVIDIA_'), each.name)",
    }
    for index in range(MAX_LISTED_SECRETS):
        names = f"variables.unread{index}"
        variables[f"unread{index + 1}"] = (
            f"size({names}) > 0 && {_authorize('get', 'secrets', f'{names}[0]')} "
            f"? {names}.filter(name, name != {names}[0]) : {names}"
        )
    return variables


def _build_validations() -> list[Object]:
    unread, previous = (f"variables.unread{MAX_LISTED_SECRETS - offset}" for offset in (0, 1))
    return [
        *(
            {
                "expression": f"!has(object.{field}) || "
                f"{_authorize('get', 'secrets', f'object.{field}.name')}",
                "message": f"{field} names a Secret that you may not read",
            }
            for field in ("spec.model.tokenSecretRef", "spec.apiKeySecretRef")
        ),
        # Together these two require an empty list. A messageExpression has no authorizer to name the Secret.
        {
            "expression": f"size({unread}) == 0 || size({unread}) != size({previous})",
            "message": "spec.env or spec.imagePullSecrets names a Secret that you may not read",
        },
        {
            "expression": f"size({unread}) == 0 || size({unread}) == size({previous})",
            "message": f"spec.env and spec.imagePullSecrets name over {MAX_LISTED_SECRETS} Secrets, "
            "which requires permission to read every Secret in the namespace",
        },
        # `get` would be too weak: it shows the claim, not its files, and the `view` role has it.
        *(
            {
                "expression": f"!object.spec.?{field}.claimName.hasValue() || "
                f"{_authorize('create', 'pods')} || "
                + _authorize("use", "persistentvolumeclaims", f"object.spec.{field}.claimName"),
                "message": f"spec.{field}.claimName requires permission to create pods, or the verb "
                "`use` on that PersistentVolumeClaim",
            }
            for field in ("cache", "model.volume")
        ),
        {
            "expression": f"size(variables.privileged) == 0 || {_authorize('create', 'pods')}",
            "messageExpression": "'setting ' + variables.privileged[0] + "
            "' requires permission to create pods'",
        },
        {
            "expression": "object.spec.?service.type.orValue('ClusterIP') == 'ClusterIP' && "
            f"size(object.spec.?service.annotations.orValue({{}})) == 0 || "
            f"{_authorize('create', 'services')}",
            "message": "spec.service.type and spec.service.annotations require permission to create Services",
        },
    ]


def build_policy() -> list[Object]:
    rule = {"apiGroups": [GROUP], "apiVersions": ["*"], "resources": [PLURAL]}
    changes = "oldObject == null || object.spec != oldObject.spec"
    policy_spec = {
        "matchConstraints": {"resourceRules": [rule | {"operations": ["CREATE", "UPDATE"]}]},
        "matchConditions": [{"name": "changes-the-spec", "expression": changes}],
        "validations": [validation | {"reason": "Forbidden"} for validation in _build_validations()],
        "variables": [{"name": name, "expression": text} for name, text in _build_variables().items()],
    }
    return build_manifests(NAME, policy_spec)


def render_policy() -> str:
    return render_manifests(build_policy(), "secret_policy.py")


if __name__ == "__main__":
    print(render_policy(), end="")
