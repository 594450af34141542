"""The status reports the reason for each failure. The failing services run concurrently."""

from tests.cluster.hub_mirror import serve_hub_mirror
from tests.cluster.kubectl import build_llmservice, wait_until

SMALL = {"requests": {"memory": "100Mi"}}


def build_unrouted_service(name, **spec):
    return build_llmservice(name, **{"gpus": 0, "router": {"enabled": False}, "resources": SMALL} | spec)


def test_each_failure_has_its_condition_reason(namespace, operator, claim, models):
    on_volume = {"name": "m", "volume": {"claimName": "models", "path": "smollm2"}}
    namespace.kubectl("create", "priorityclass", "rationed", "--value=0")
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["rationed"]}
    quota = {"hard": {"pods": 0}, "scopeSelector": {"matchExpressions": [scope]}}
    namespace.apply(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none"}, "spec": quota}
    )
    wait_until(lambda: namespace.get("quota", "none")["status"])

    with serve_hub_mirror("org/gated", models / "smollm2", "hf_right") as hub:
        failures = {
            "ImagePullFailed": ({"image": "localhost/missing"}, "localhost/missing"),
            "SecretMissing": ({"apiKeySecretRef": {"name": "lost"}}, '"lost" not found'),
            "QuotaExceeded": ({"priorityClassName": "rationed"}, "exceeded quota: none"),
            "VolumeMissing": ({"cache": {"claimName": "lost"}}, '"lost" not found'),
            "Unschedulable": ({"nodeSelector": {"zone": "moon"}}, "node affinity/selector"),
            "Refused": ({"resources": {"requests": {"cpu": 2}, "limits": {"cpu": 1}}}, "cpu limit"),
            "ModelNotFound": ({"model": {"name": "org/typo", "endpoint": hub.url}}, "check its spelling"),
            "ModelGated": ({"model": {"name": "org/gated", "endpoint": hub.url}}, "accept its license"),
            "OutOfMemory": ({"model": on_volume, "engine": {"kvCacheMemoryBytes": 2**45}}, "KV cache needs"),
            "ServerFailed": ({"engine": {"extraArgs": ["--sede=1"]}}, "--sede=1"),
        }
        services = [build_unrouted_service(reason.lower(), **spec) for reason, (spec, _) in failures.items()]
        namespace.apply({"apiVersion": "v1", "kind": "List", "items": services})
        for reason, (_, expected_message) in failures.items():
            condition = namespace.wait_for_reason(reason.lower(), "Ready", reason)
            assert (condition["status"], expected_message in condition["message"]) == ("False", True), (
                condition
            )
            namespace.kubectl("delete", "llmservice", reason.lower())  # Stops its crash loop.

    log = operator.kubectl("logs", "deployment/pagetide-operator")
    assert f"{namespace.name}/modelgated: Ready is False, ModelGated" in log


def test_replicas_are_scheduled_while_gpus_are_available(namespace):
    def list_scheduled_pods():
        return [pod for pod in namespace.list_pods("server") if "nodeName" in pod["spec"]]

    def has_gpus(max_num_seqs):
        flags = [pod["spec"]["containers"][0]["args"] for pod in list_scheduled_pods()]
        return [f"--max-num-seqs={max_num_seqs}" in each for each in flags] == [True, True]

    namespace.set_node_capacity({"nvidia.com/gpu": "2"})
    try:
        namespace.apply(
            build_unrouted_service("first", gpus=1, engine={"maxNumSeqs": 1}, autoscaling={"minReplicas": 2})
        )
        wait_until(lambda: has_gpus(1))
        assert "test-cuda" in namespace.wait_for_reason("first", "Ready", "ImagePullFailed")["message"]

        namespace.apply(build_unrouted_service("second", gpus=1))
        condition = namespace.wait_for_reason("second", "Ready", "NoGPUFree")
        assert "Insufficient nvidia.com/gpu" in condition["message"]
        namespace.kubectl("delete", "llmservice", "second", "--cascade=foreground")

        # Broken pods must not keep the GPUs from those that would fix the service.
        namespace.patch("llmservice", "first", {"spec": {"engine": {"maxNumSeqs": 2}}})
        wait_until(lambda: has_gpus(2))
    finally:
        namespace.set_node_capacity({"nvidia.com/gpu": "0"})
