"""What the API server accepts and rejects at `kubectl apply`."""

import pytest

from tests.cluster.kubectl import CommandError, build_llmservice


def build_affinity(weight=1, operator="Exists"):
    term = {"weight": weight, "preference": {"matchExpressions": [{"key": "zone", "operator": operator}]}}
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}


VOLUME = {"claimName": "models"}
INVALID_MANIFESTS = [
    (build_llmservice(model={}), "spec.model.name: Required"),
    (build_llmservice(model={"name": "--help"}), "spec.model.name"),
    (build_llmservice(model={"name": "m", "volume": VOLUME | {"path": "a/../../b"}}), "relative path"),
    (build_llmservice(model={"name": "m", "volume": VOLUME, "revision": "main"}), "not to a volume"),
    (build_llmservice(gpus=17), "spec.gpus"),
    (build_llmservice(engine={"tensorParallelSize": 2}), "set gpus instead"),
    (build_llmservice(autoscaling={"minReplicas": -1}), "spec.autoscaling.minReplicas"),
    (build_llmservice(autoscaling={"minReplicas": 0}, router={"enabled": False}), "requires the router"),
    (build_llmservice(prefill={}, router={"enabled": False}), "prefill requires the router"),
    (build_llmservice(prefill={}, gpus=2), "incompatible with tensor parallelism"),
    (
        build_llmservice(prefill={}, gpus=0, engine={"tensorParallelSize": 2}),
        "incompatible with tensor parallelism",
    ),
    (build_llmservice(prefill={}, engine={"enablePrefixCaching": False}), "requires prefix caching"),
    (
        build_llmservice(prefill={}, engine={"extraArgs": ["--no-enable-prefix-caching"]}),
        "requires prefix caching",
    ),
    (build_llmservice(engine={"extraArgs": ["--kv-peer=elsewhere"]}), "the operator sets this flag"),
    (build_llmservice(router={"replicas": 0}), "spec.router.replicas"),
    (build_llmservice(autoscaling={"minReplicas": 9}), "must not exceed maxReplicas"),
    (build_llmservice(autoscaling={"maxReplica": 2}), "unknown field"),
    (build_llmservice(engine={"gpuMemoryUtilization": 0}), "spec.engine.gpuMemoryUtilization"),
    (build_llmservice(resources={"limits": {"memory": "2 GB"}}), "spec.resources.limits.memory"),
    (build_llmservice(env=[{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]), "Duplicate"),
    (build_llmservice(env=[{"name": "A"}]), "either value or valueFrom"),
    (build_llmservice(model={"name": "m", "endpoint": "mirror.example"}), "spec.model.endpoint"),
    (build_llmservice(engine={"extraArgs": ["--port=9"]}), "the operator sets this flag"),
    (build_llmservice(engine={"extraArgs": ["--no-behind-router"]}), "the operator sets this flag"),
    (build_llmservice(engine={"extraArgs": ["--seed", "1"]}), "--name=value"),
    (build_llmservice(engine={"speculative": {"method": "draft_model"}}), "requires a model"),
    (build_llmservice(cache={"claimName": "mine", "size": "1Gi"}), "incompatible with claimName"),
    (build_llmservice(replicas=2), "the autoscaler sets the replica count"),
    (build_llmservice(labels={"app.kubernetes.io/component": "router"}), "the operator sets"),
    (build_llmservice(labels={"a b": "c"}), "a key must be a name"),
    (
        build_llmservice(annotations={"container.apparmor.security.beta.kubernetes.io/server": "unconfined"}),
        "AppArmor",
    ),
    (build_llmservice(tolerations=[{"value": "x"}]), "Equal requires a key"),
    (build_llmservice(affinity=build_affinity(weight=0)), "weight"),
    (build_llmservice(affinity=build_affinity(operator="Is")), "operator: Unsupported value"),
    (build_llmservice(priorityClassName="system-node-critical"), "the cluster's own pods"),
    (build_llmservice(volumes=[{"name": "root", "hostPath": {"path": "/"}}]), "unknown field"),
    (build_llmservice(securityContext={"privileged": True}), "unknown field"),
    (build_llmservice("llama-3.1"), "host name"),
    (build_llmservice("8b"), "host name"),
    (build_llmservice("x" * 51), "host name"),
]


def test_invalid_input_is_rejected_with_field_name(namespace):
    for manifest, expected_message in INVALID_MANIFESTS:
        with pytest.raises(CommandError, match=expected_message):
            namespace.apply(manifest)
