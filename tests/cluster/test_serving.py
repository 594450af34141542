"""End to end: apply an LLMService, get tokens from a real model, watch it scale, delete it."""

import time

import httpx
import pytest

from pagetide_operator.controllers.llmservice.pods import is_ready
from pagetide_operator.controllers.llmservice.scaler import DELETION_COST_ANNOTATION
from tests.cluster.clients import ONE_THREAD, ask_capital, build_offline_service, create_client, generate_load
from tests.cluster.hub_mirror import serve_hub_mirror
from tests.cluster.kubectl import get_names, get_pod_url, load_example, stop_operator, wait_until

CHILDREN = "deployments,replicasets,controllerrevisions,pods,services,pdb,roles,rolebindings,serviceaccounts"


def assert_caches_are_writable(namespace, pod):
    directories = (
        '"$HOME" "$HF_HOME" "$HF_HOME"/xet "$HF_HOME"/hub "$PAGETIDE_KERNEL_CACHE" "$TRITON_CACHE_DIR"'
    )
    script = f'for path in {directories} /tmp; do mkdir -p "$path/probe" && rmdir "$path/probe" || exit; done'
    namespace.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-uc", script)


def test_service_responds_scales_and_is_garbage_collected(namespace, claim, capsys):
    autoscaling = {"maxReplicas": 2, "scaleDownDelaySeconds": 5}
    namespace.apply(build_offline_service(engine={"maxNumSeqs": 2}, autoscaling=autoscaling))

    with create_client(namespace, "offline") as client:
        assert namespace.get_status("offline")["url"] == f"http://offline.{namespace.name}.svc:8000/v1"
        assert "Paris" in ask_capital(client, "smollm2")
        assert namespace.get_status("offline")["desiredReplicas"] == 1
        (first,) = get_names(namespace.list_pods("server"))
        assert_caches_are_writable(namespace, *namespace.list_pods("server"))

        stepped_at = time.monotonic()
        with generate_load(client, clients=10):
            namespace.kubectl(
                "wait", "deployment/offline", "--for=jsonpath={.spec.replicas}=2", "--timeout=1m"
            )
            reaction = time.monotonic() - stepped_at
            wait_until(lambda: namespace.get_status("offline")["readyReplicas"] == 2, timeout=180)
            assert namespace.get_status("offline")["kvCacheUtilization"] >= 0
            wait_until(lambda: namespace.get_status("offline")["waitingRequests"])

        # By default, a ReplicaSet would remove the newer pod. Here that is the busy one.
        (newer,) = [pod for pod in namespace.list_pods("server") if pod["metadata"]["name"] != first]
        endless = {"model": "smollm2", "prompt": "1", "max_tokens": 7000, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{get_pod_url(newer)}/v1/completions", json=endless):
            wait_until(lambda: namespace.get_status("offline")["desiredReplicas"] == 1)
        wait_until(lambda: len(namespace.list_pods("server")) == 1)
        (kept,) = namespace.list_pods("server")
        assert get_names([kept]) == get_names([newer])
        assert int(kept["metadata"]["annotations"][DELETION_COST_ANNOTATION]) > 0
        assert "Paris" in ask_capital(client, "smollm2")

    scale_up, scale_down = sorted(
        event["message"] for event in namespace.list("events") if event["reason"] == "Scaled"
    )
    with capsys.disabled():
        print(f"\n{reaction:.2f} s after a load step: {scale_up}")
    assert scale_up.startswith("1 -> 2: KV")
    assert scale_down.startswith("2 -> 1: spare for 5 s")
    assert namespace.get_status("offline")["lastScale"]["reason"] == scale_down
    namespace.wait_for_reason("offline", "UpToDate", "RolledOut")

    namespace.kubectl("delete", "llmservice", "offline")
    wait_until(lambda: [each["metadata"]["name"] for each in namespace.list(CHILDREN)] == ["default"])


@pytest.mark.networking
def test_gated_model_is_pinned_to_one_commit_and_downloaded_once(namespace, models):
    service = load_example("cpu")
    spec, model = service["spec"], service["spec"]["model"]
    namespace.kubectl("create", "secret", "generic", "hub", "--from-literal=token=hf_right")
    directory = namespace.create_cache_claim()

    with serve_hub_mirror(model["name"], models / "smollm2", "hf_right") as hub:
        hub.moves_head = True  # so no two pods see the same head
        model |= {"tokenSecretRef": {"name": "hub"}, "endpoint": hub.url}
        spec |= {"cache": {"claimName": "cache"}, "env": [ONE_THREAD], "autoscaling": {"minReplicas": 2}}
        namespace.apply(service)
        namespace.wait_for_reason("chat", "UpToDate", "RolledOut")
        (commit,) = namespace.get_status("chat")["commits"].values()
        pods = namespace.list_pods("server")
        assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods] == [0, 0]
        assert_caches_are_writable(namespace, pods[0])
        assert len(namespace.list("replicasets", "--selector=app.kubernetes.io/component=server")) == 1
        assert "cache" in namespace.wait_for_reason("chat", "Scalable", "VolumeNotShared")["message"]
        assert namespace.get_status("chat")["startupSeconds"] > 0

        with create_client(namespace, "chat") as client, stop_operator():
            namespace.kubectl("delete", "pod", *get_names(pods), "--wait=false")
            wait_until(lambda: get_names(filter(is_ready, namespace.list_pods("server"))) - get_names(pods))
            assert "Paris" in ask_capital(client, model["name"])
        namespace.wait_for_reason("chat", "UpToDate", "RolledOut")

    assert hub.downloads.count((commit, "model.safetensors")) == 1
    assert {path.parent.name for path in directory.glob("hub/*/snapshots/*/model.safetensors")} == {commit}
    (private,) = directory.glob("services/*")
    assert private.name == namespace.get("llmservice", "chat")["metadata"]["uid"]
    assert list(private.glob("*/kernels/*"))
