"""The pod template and the NetworkPolicy of the model servers."""

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import GROUP, Spec
from pagetide_operator.manifests import common, pinning, pod, sizing, storage
from pagetide_operator.settings import Settings

_BEHIND_ROUTER_FLAG = "--behind-router"
_PEER_LABELS = {f"{GROUP}/kv-peer": "true"}
_POD_IP = {"name": "PAGETIDE_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
PEERS_SUFFIX = "-kv"


def build_template(
    owner: Object, spec: Spec, settings: Settings, annotations: dict[str, str], role: str = "server"
) -> Object:
    cache = spec.cache or settings.default_cache
    pod_volumes = storage.build_volumes(owner, spec, cache)
    environment = pod.build_env(spec)
    if pinning.list_mutable_models(spec):
        environment |= pinning.build_env(owner, spec)
        pod_volumes.volumes.append(pinning.VOLUME)
        pod_volumes.mounts.append(pinning.MOUNT)
    container: Object = {
        "name": "server",
        "image": spec.image or (settings.cuda_image if spec.gpus else settings.cpu_image),
        "args": _build_args(spec),
        "env": list(environment.values()),
        "resources": _build_resources(spec, is_cached=cache is not None),
        "volumeMounts": pod_volumes.mounts,
        "startupProbe": pod.build_probe("/ready", period=1, failure_threshold=common.STARTUP_TIMEOUT_SECONDS),
        "readinessProbe": pod.build_probe("/ready", period=2, failure_threshold=3),
        "livenessProbe": pod.build_probe("/health", period=10, failure_threshold=3),
    }
    if spec.prefill:
        container["args"] += _build_kv_transfer_args(owner, role)
        container["env"] = list((environment | {_POD_IP["name"]: _POD_IP}).values())
    pod_spec = pod.build_spec(container, pod.get_shutdown_timeout(spec))
    pod_spec |= pod.copy_fields(spec, "node_selector", "tolerations", "affinity", "runtime_class_name")
    pod_spec |= {"automountServiceAccountToken": False, "volumes": pod_volumes.volumes}
    if spec.gpus:
        toleration = {"key": spec.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
        pod_spec.setdefault("tolerations", []).append(toleration)
    if cache:  # A new volume is owned by root.
        pod_spec["securityContext"] |= {"fsGroup": pod.USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    labels = spec.labels | (_PEER_LABELS if spec.prefill else {})
    return pod.build_template(
        owner, spec, role, pod_spec, labels=labels, annotations=spec.annotations | annotations
    )


def get_peer_selector(owner: Object) -> dict[str, str]:
    """Select the pods that may take part in KV transfers."""
    return {common.SERVICE_LABEL: owner["metadata"]["name"]} | _PEER_LABELS


def with_behind_router(template: Object, enabled: bool) -> Object:
    """Return `template` with or without the --behind-router flag and its label."""
    metadata, pod_spec = template["metadata"], template["spec"]
    labels, container = dict(metadata["labels"]), dict(pod_spec["containers"][0])
    labels.pop(common.BEHIND_ROUTER_LABEL, None)
    removed_flags = {_BEHIND_ROUTER_FLAG} if enabled else {_BEHIND_ROUTER_FLAG, "--kv-role", "--kv-peer"}
    container["args"] = [arg for arg in container["args"] if arg.partition("=")[0] not in removed_flags]
    if enabled:
        labels |= common.BEHIND_ROUTER
        container["args"].append(_BEHIND_ROUTER_FLAG)
    containers = [container, *pod_spec["containers"][1:]]
    return {"metadata": metadata | {"labels": labels}, "spec": pod_spec | {"containers": containers}}


def build_network_policy(owner: Object, peers: list[Object]) -> Object:
    """Allow the API port only from the service's pods and `peers`, and NIXL's ports only from KV peers."""
    own_pods = {"matchLabels": {common.SERVICE_LABEL: owner["metadata"]["name"]}}
    servers = {"key": common.COMPONENT_LABEL, "operator": "In", "values": ["server", "prefill"]}
    spec = {
        "podSelector": own_pods | {"matchExpressions": [servers]},
        "policyTypes": ["Ingress"],
        "ingress": [
            {
                "from": [{"podSelector": own_pods}, *peers],
                "ports": [{"port": common.PORT, "protocol": "TCP"}],
            },
            {"from": [{"podSelector": {"matchLabels": get_peer_selector(owner)}}]},
        ],
    }
    return common.build_child(owner, "networking.k8s.io/v1", "NetworkPolicy", "-servers", spec=spec)


def _build_resources(spec: Spec, *, is_cached: bool) -> Object:
    resources: Object = {"requests": {}, "limits": {}} | spec.resources.to_object()
    disk = 1 if is_cached else sizing.estimate_download_gib(spec)
    for name, gib in (("memory", sizing.estimate_memory_gib(spec)), ("ephemeral-storage", disk)):
        if name not in resources["limits"]:  # The request defaults to the limit.
            resources["requests"].setdefault(name, f"{gib}Gi")
    if spec.gpus:
        resources["limits"][spec.gpu_resource] = spec.gpus
    return {key: quantities for key, quantities in resources.items() if quantities}


def _build_kv_transfer_args(owner: Object, role: str) -> list[str]:
    return [
        f"--kv-role={'decode' if role == 'server' else 'prefill'}",
        f"--kv-peer={owner['metadata']['name']}{PEERS_SUFFIX}",
        f"--kv-host=$({_POD_IP['name']})",
    ]


def _build_args(spec: Spec) -> list[str]:
    model, engine = spec.model, spec.engine
    options = engine.model_dump(exclude={"speculative", "extra_args"})
    options["shutdown_timeout"] = pod.get_shutdown_timeout(spec)
    options["tensor_parallel_size"] = spec.world_size if spec.world_size > 1 else None
    return pod.build_args(
        "serve",
        f"{storage.MODEL_DIRECTORY}/{model.volume.path or ''}" if model.volume else model.name,
        *engine.extra_args,  # First, so that a spec field overrides the same flag.
        device="cuda" if spec.gpus else "cpu",
        served_model_name=model.name,
        revision=model.revision,
        speculative_config=engine.speculative and engine.speculative.model_dump_json(exclude_none=True),
        **options,
    )
