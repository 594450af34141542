"""The routers' pod template, and the objects that they need for service discovery."""

from pagetide.config.http import KEY_VARIABLES
from pagetide.config.router import RouterConfig
from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.manifests import common, pod
from pagetide_operator.settings import Settings

_SUFFIX = "-router"
_SERVERS_SUFFIX = "-servers"
_RBAC = "rbac.authorization.k8s.io"
_DEFAULT_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}}


def build_dependencies(owner: Object) -> list[Object]:
    """Build the objects that must exist before the Deployment, in dependency order."""
    name = owner["metadata"]["name"] + _SUFFIX
    servers = common.get_selector(owner, "server") | common.BEHIND_ROUTER
    rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]}
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": owner["metadata"]["namespace"]}],
    }
    return [
        common.build_service(owner, servers, _SERVERS_SUFFIX, clusterIP="None"),
        common.build_child(owner, "v1", "ServiceAccount", _SUFFIX),
        # Not one ClusterRole in the chart: `helm uninstall` would revoke it from routers that keep serving.
        common.build_child(owner, f"{_RBAC}/v1", "Role", _SUFFIX, rules=[rule]),
        common.build_child(owner, f"{_RBAC}/v1", "RoleBinding", _SUFFIX, **binding),
        common.build_disruption_budget(owner, "router", _SUFFIX),
    ]


def build_template(owner: Object, spec: Spec, settings: Settings, annotations: dict[str, str]) -> Object:
    name = owner["metadata"]["name"]
    queue_timeout = spec.router.queue_timeout or int(RouterConfig.queue_timeout)
    # The last accepted request may be queued for queue_timeout, and must then still complete.
    drain_seconds = queue_timeout + pod.get_shutdown_timeout(spec)
    container = {
        "name": "router",
        "image": settings.router_image,
        "args": pod.build_args(
            "route",
            service=name + _SERVERS_SUFFIX,
            prefill_service=spec.prefill and name + common.get_deployment_suffix("prefill"),
            min_prefill_tokens=spec.prefill and spec.prefill.min_prompt_tokens,
            namespace=owner["metadata"]["namespace"],
            served_model_name=spec.model.name,
            queue_timeout=queue_timeout,
            target_ttft=spec.autoscaling.target_ttft_seconds,
            shutdown_timeout=drain_seconds,
        ),
        # An API key in `spec.env` applies to the routers too.
        "env": [variable for key, variable in pod.build_env(spec).items() if key in KEY_VARIABLES],
        "resources": spec.router.resources.to_object() if spec.router.resources else _DEFAULT_RESOURCES,
        "startupProbe": pod.build_probe("/ready", period=1, failure_threshold=120),
        # High thresholds: failing a busy router shifts its load to the others and aborts its streams.
        "readinessProbe": pod.build_probe("/ready", period=5, failure_threshold=6),
        "livenessProbe": pod.build_probe("/health", period=20, failure_threshold=6, timeout=15),
    }
    pod_spec = pod.build_spec(container, drain_seconds) | {"serviceAccountName": name + _SUFFIX}
    return pod.build_template(owner, spec, "router", pod_spec, annotations=annotations)


def with_pull_secrets(template: Object, default_account: Object) -> Object:
    """A namespace's pull secrets are on its default ServiceAccount, which the routers do not use."""
    secrets = template["spec"].get("imagePullSecrets", [])
    inherited = [secret for secret in default_account.get("imagePullSecrets", []) if secret not in secrets]
    return template | {"spec": template["spec"] | {"imagePullSecrets": secrets + inherited}}
