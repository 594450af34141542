"""The parts of a pod template that servers and routers share."""

import hashlib
import json

from pagetide.config.http import HttpConfig
from pagetide_operator.api.v1alpha1.core import SecretKeySelector
from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.manifests.common import HOST, PORT, TEMPLATE_LABEL, get_labels, get_selector

USER_ID = 65532

_PRE_STOP_SECONDS = 5  # kube-proxy keeps sending connections to a deleted pod until it sees the deletion.


def build_template(
    owner: Object, spec: Spec, role: str, pod_spec: Object, **metadata: dict[str, str]
) -> Object:
    """Add a topology spread constraint, and a label with the digest of the template."""
    spread_constraint = {
        "topologyKey": "kubernetes.io/hostname",
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": get_selector(owner, role)},
        "matchLabelKeys": ["pod-template-hash"],
    }
    pod_spec = pod_spec | copy_fields(spec, "image_pull_secrets", "priority_class_name")
    pod_spec["topologySpreadConstraints"] = [spread_constraint]
    digest = compute_digest([pod_spec, metadata])
    operator_labels = get_labels(owner) | get_selector(owner, role) | {TEMPLATE_LABEL: digest}
    metadata["labels"] = metadata.get("labels", {}) | operator_labels
    return {"metadata": {key: value for key, value in metadata.items() if value}, "spec": pod_spec}


def copy_fields(spec: Spec, *names: str) -> Object:
    """Return the non-empty values of spec fields that have the same name and type in a PodSpec."""
    values = spec.model_dump(mode="json", by_alias=True, exclude_none=True, include=set(names))
    return {key: value for key, value in values.items() if value}


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def build_spec(container: Object, drain_seconds: int) -> Object:
    """Build a PodSpec with one container on PORT that meets the restricted Pod Security Standard."""
    shared_fields = {
        "ports": [{"name": "http", "containerPort": PORT}],
        "lifecycle": {"preStop": {"sleep": {"seconds": _PRE_STOP_SECONDS}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "containers": [container | shared_fields],
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _PRE_STOP_SECONDS + drain_seconds + 10,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def build_args(*arguments: str, **options: object) -> list[str]:
    options = {"host": HOST, "port": PORT} | options
    flags = (_format_flag(name, value) for name, value in options.items() if value is not None)
    return [_escape_references(argument) for argument in (*arguments, *flags)]


def build_env(spec: Spec) -> dict[str, Object]:
    """Return EnvVars by name. A dedicated spec field overrides a variable in `spec.env`."""
    values = {
        variable.name: variable.value_from.secret_key_ref if variable.value_from else variable.value
        for variable in spec.env
    }
    overrides = {
        "HF_ENDPOINT": spec.model.endpoint and spec.model.endpoint.rstrip("/"),
        "HF_TOKEN": spec.model.token_secret_ref,
        "PAGETIDE_API_KEY": spec.api_key_secret_ref,
    }
    values |= {name: value for name, value in overrides.items() if value}
    return {name: build_env_var(name, value or "") for name, value in values.items()}


def build_env_var(name: str, value: str | SecretKeySelector) -> Object:
    if isinstance(value, SecretKeySelector):
        return {"name": name, "valueFrom": {"secretKeyRef": value.to_object()}}
    return {"name": name, "value": _escape_references(value)}


def get_shutdown_timeout(spec: Spec) -> int:
    return spec.engine.shutdown_timeout or int(HttpConfig.shutdown_timeout)


def build_probe(path: str, *, period: int, failure_threshold: int, timeout: int = 5) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "failureThreshold": failure_threshold,
        "timeoutSeconds": timeout,
    }


def _format_flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"


def _escape_references(text: str) -> str:
    """The kubelet expands $(NAME) in arguments and environment values."""
    return text.replace("$", "$$")
