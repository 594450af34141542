"""The names, labels and builders that all of an LLMService's child objects share."""

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import GROUP, KIND, VERSION, Spec

# An empty host is every address of both IP families. Images of 0.3.0 and earlier treat it as 0.0.0.0.
HOST, PORT = "", 8000
SERVICE_LABEL = f"{GROUP}/service"
COMPONENT_LABEL = "app.kubernetes.io/component"
TEMPLATE_LABEL = f"{GROUP}/template"
BEHIND_ROUTER_LABEL = f"{GROUP}/behind-router"
BEHIND_ROUTER = {BEHIND_ROUTER_LABEL: "true"}  # Selects the servers that accept routed requests.
RESTART_ANNOTATION = f"{GROUP}/restart"
STARTUP_TIMEOUT_SECONDS = 3600  # Includes the download of a large model.


def get_service_url(owner: Object) -> str:
    return f"http://{owner['metadata']['name']}.{owner['metadata']['namespace']}.svc:{PORT}/v1"


def get_selector(owner: Object, role: str) -> dict[str, str]:
    return {SERVICE_LABEL: owner["metadata"]["name"], COMPONENT_LABEL: role}


def get_labels(owner: Object) -> dict[str, str]:
    name = owner["metadata"]["name"]
    return {
        SERVICE_LABEL: name,
        "app.kubernetes.io/name": "pagetide",
        "app.kubernetes.io/instance": name,
        "app.kubernetes.io/managed-by": "pagetide",
    }


def get_deployment_suffix(role: str) -> str:
    return "" if role == "server" else f"-{role}"


def is_owned_by(child: Object, owner: Object) -> bool:
    references = child["metadata"].get("ownerReferences", [])
    return any(reference["uid"] == owner["metadata"]["uid"] for reference in references)


def build_child(owner: Object, api_version: str, kind: str, suffix: str = "", **fields: object) -> Object:
    name = owner["metadata"]["name"]
    reference = {
        "apiVersion": f"{GROUP}/{VERSION}",
        "kind": KIND,
        "name": name,
        "uid": owner["metadata"]["uid"],
        "controller": True,
    }
    metadata = {
        "name": name + suffix,
        "namespace": owner["metadata"]["namespace"],
        "labels": get_labels(owner),
        "ownerReferences": [reference],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def build_service(owner: Object, selector: dict[str, str], suffix: str = "", **spec: object) -> Object:
    ports = [{"name": "http", "port": PORT, "targetPort": "http"}]
    return build_child(owner, "v1", "Service", suffix, spec={"selector": selector, "ports": ports, **spec})


def build_client_service(owner: Object, spec: Spec, *, routed: bool) -> Object:
    """Build the Service that clients call."""
    selector = get_selector(owner, "router" if routed else "server")
    manifest = build_service(owner, selector, type=spec.service.type)
    manifest["metadata"]["annotations"] = spec.service.annotations
    return manifest


def build_deployment(
    owner: Object, role: str, template: Object, max_unavailable: int = 0, **spec: object
) -> Object:
    """It has no `replicas` unless `spec` does, so applying it never overwrites the autoscaler's count."""
    rolling_update = {"maxSurge": "25%", "maxUnavailable": max_unavailable}
    spec |= {
        "selector": {"matchLabels": get_selector(owner, role)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling_update},
        "progressDeadlineSeconds": STARTUP_TIMEOUT_SECONDS,
        "template": template,
    }
    return build_child(owner, "apps/v1", "Deployment", get_deployment_suffix(role), spec=spec)


def build_disruption_budget(owner: Object, role: str, suffix: str) -> Object:
    spec = {
        "selector": {"matchLabels": get_selector(owner, role)},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return build_child(owner, "policy/v1", "PodDisruptionBudget", suffix, spec=spec)
