"""The operator's objects. No server runs here."""

import asyncio
import contextlib
import json
import os
import signal
import threading
from pathlib import Path

import pytest
from kubernetes.aio.config import kube_config

from pagetide.config.kubernetes_client import load_configuration
from pagetide_operator.kube.client import ApiError, KubeClient
from pagetide_operator.manifests import common
from tests.cluster.kubectl import ROOT, CommandError, build_llmservice, get_names, stop_operator, wait_until


def get_container(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]


def test_spec_change_keeps_replica_count(namespace, cordoned_node):
    namespace.apply(build_llmservice(engine={"maxNumSeqs": 4}, autoscaling={"minReplicas": 3}))
    wait_until(lambda: namespace.get_status("chat").get("desiredReplicas") == 3)

    namespace.apply(build_llmservice(engine={"maxModelLen": 512}))
    wait_until(lambda: namespace.get_status("chat")["observedGeneration"] == 2)
    deployment = namespace.get("deployment", "chat")
    assert "--max-model-len=512" in get_container(deployment)["args"]
    assert "--max-num-seqs=4" not in get_container(deployment)["args"]
    assert deployment["spec"]["replicas"] == 3


def test_drift_and_deleted_children_are_repaired(namespace, cordoned_node):
    namespace.apply(build_llmservice(autoscaling={"minReplicas": 3}))
    wait_until(lambda: namespace.get_status("chat").get("desiredReplicas") == 3)
    namespace.apply(build_llmservice())
    image = get_container(wait_until(lambda: namespace.get("deployment", "chat")))["image"]

    namespace.kubectl("set", "image", "deployment/chat", "server=localhost/other")
    wait_until(lambda: get_container(namespace.get("deployment", "chat"))["image"] == image, timeout=30)
    rules = namespace.get("role", "chat-router")["rules"]
    namespace.patch("role", "chat-router", {"rules": []})
    wait_until(lambda: namespace.get("role", "chat-router")["rules"] == rules, timeout=30)
    namespace.kubectl("label", "service", "chat-servers", "pagetide.io/service-")
    wait_until(lambda: common.SERVICE_LABEL in namespace.get("service", "chat-servers")["metadata"]["labels"])
    for child in [
        ("deployment", "chat"),
        ("service", "chat"),
        ("pdb", "chat-servers"),
        ("controllerrevision", "chat-1"),
    ]:
        namespace.kubectl("delete", *child)
        wait_until(lambda child=child: namespace.get(*child), timeout=30)
    assert namespace.get("deployment", "chat")["spec"]["replicas"] == 3


def test_routers_have_disruption_budget_pull_secrets_and_minimal_role(namespace):
    secrets = [{"name": "registry"}]
    wait_until(lambda: namespace.get("serviceaccount", "default"))
    namespace.patch("serviceaccount", "default", {"imagePullSecrets": secrets})
    namespace.apply(build_llmservice())
    wait_until(
        lambda: (namespace.get("pdb", "chat-router") or {}).get("status", {}).get("currentHealthy") == 2
    )
    assert namespace.get("pdb", "chat-router")["status"]["disruptionsAllowed"] == 1
    assert [pod["spec"]["imagePullSecrets"] for pod in namespace.list_pods("router")] == [secrets, secrets]

    account = f"--as=system:serviceaccount:{namespace.name}:chat-router"
    namespace.list("endpointslices", account)
    for forbidden in (["endpointslices", "--all-namespaces"], ["pods"], ["secrets"]):
        with pytest.raises(CommandError, match="Forbidden"):
            namespace.list(*forbidden, account)


def test_unowned_object_with_same_name_is_not_modified(namespace, cordoned_node):
    namespace.kubectl("create", "service", "clusterip", "chat", "--tcp=80")
    unowned = namespace.get("service", "chat")
    namespace.apply(build_llmservice())

    assert "Service named chat" in namespace.wait_for_reason("chat", "Ready", "NameTaken")["message"]
    assert namespace.get("service", "chat") == unowned
    assert namespace.get("deployment", "chat") is None

    namespace.kubectl("delete", "service", "chat")
    namespace.wait_for_reason("chat", "Ready", "Unschedulable")


def test_unowned_service_account_is_neither_used_nor_deleted(namespace, cordoned_node):
    namespace.kubectl("create", "serviceaccount", "chat-router")
    unowned = namespace.get("serviceaccount", "chat-router")
    namespace.apply(build_llmservice())

    assert "named chat-router" in namespace.wait_for_reason("chat", "UpToDate", "NameTaken")["message"]
    assert not namespace.list("rolebindings") + namespace.list_pods("router")
    assert namespace.get("service", "chat")["spec"]["selector"]["app.kubernetes.io/component"] == "server"

    namespace.apply(build_llmservice(router={"enabled": False}))
    namespace.wait_for_reason("chat", "UpToDate", "Unschedulable")
    assert namespace.get("serviceaccount", "chat-router") == unowned


def test_object_created_between_read_and_apply_is_not_modified(namespace, monkeypatch):
    monkeypatch.setattr(kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", os.environ["PAGETIDE_TEST_KUBECONFIG"])
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    async def apply_manifest(manifest, live):
        async with contextlib.aclosing(KubeClient(await load_configuration())) as kube:
            await kube.apply(manifest, live)

    namespace.kubectl("create", "service", "clusterip", "chat", "--tcp=80")
    unowned = namespace.get("service", "chat")
    owned = common.build_service(
        {"metadata": {"name": "chat", "namespace": namespace.name, "uid": "owner"}}, {}
    )
    for last_read in (None, {"metadata": {"uid": "a-deleted-object"}}):
        with pytest.raises(ApiError, match=r"has been modified|uid"):
            asyncio.run(apply_manifest(owned, last_read))
    assert namespace.get("service", "chat") == unowned


def test_every_example_meets_restricted_pod_security_standard(namespace, cordoned_node):
    namespace.create_models_claim()
    namespace.kubectl("apply", "--filename", ROOT / "examples")
    services = get_names(namespace.list("llmservices"))
    assert len(services) == len(list((ROOT / "examples").iterdir()))
    for name in services:
        namespace.wait_for_reason(name, "UpToDate", "Unschedulable", "VolumeMissing")
    for role in ("server", "router"):
        wait_until(
            lambda role=role: (
                {pod["metadata"]["labels"][common.SERVICE_LABEL] for pod in namespace.list_pods(role)}
                == services
            )
        )


def test_every_field_reaches_the_pod_and_the_service(namespace, cordoned_node):
    namespace.kubectl("create", "priorityclass", "serving", "--value=100")
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
    namespace.apply(runtime | {"handler": "nvidia"})
    zones = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
    placement = {
        "nodeSelector": {"gpu": "h100"},
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [zones]}}
        },
        "runtimeClassName": "nvidia",
        "priorityClassName": "serving",
        "imagePullSecrets": [{"name": "registry"}],
    }
    metadata = {"labels": {"team": "search"}, "annotations": {"example.com/note": "$(a); b"}}
    spec = {
        "gpuResource": "nvidia.com/mig-3g.40gb",
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "image": "localhost/mine:1",
        "service": {"type": "NodePort", "annotations": {"example.com/internal": "true"}},
        "cache": {"storageClassName": "shared", "size": "7Gi"},
    }
    namespace.apply(build_llmservice(**placement, **metadata, **spec))
    (pod,) = wait_until(lambda: namespace.list_pods("server"))

    assert {key: pod["spec"][key] for key in placement} == placement
    assert all(metadata[part].items() <= pod["metadata"][part].items() for part in metadata)
    assert {"spot", spec["gpuResource"]} <= {each["key"] for each in pod["spec"]["tolerations"]}
    (server,) = pod["spec"]["containers"]
    assert (server["image"], server["resources"]["limits"]) == (spec["image"], {spec["gpuResource"]: "1"})
    assert not any("projected" in volume for volume in pod["spec"]["volumes"])  # No API token.
    service, claim = namespace.get("service", "chat"), namespace.get("pvc", "chat-cache")["spec"]
    assert (service["spec"]["type"], service["metadata"]["annotations"]) == tuple(spec["service"].values())
    assert (claim["storageClassName"], claim["resources"]["requests"]) == ("shared", {"storage": "7Gi"})

    namespace.apply(build_llmservice())
    wait_until(lambda: namespace.get("service", "chat")["spec"]["type"] == "ClusterIP")
    wait_until(lambda: namespace.get("pvc", "chat-cache") is None)


def test_kubectl_scale_works_once_the_autoscaler_is_off(namespace, cordoned_node):
    def get_scale():
        path = f"/apis/pagetide.io/v1alpha1/namespaces/{namespace.name}/llmservices/chat/scale"
        return json.loads(namespace.kubectl("get", "--raw", path))

    namespace.apply(build_llmservice(autoscaling={"minReplicas": 2}))
    wait_until(lambda: namespace.get_status("chat").get("replicas") == 2)
    with pytest.raises(CommandError, match=r"first set autoscaling\.enabled to false"):
        namespace.kubectl("scale", "llmservice/chat", "--replicas=5")

    namespace.apply(build_llmservice(autoscaling={"enabled": False}))
    wait_until(lambda: namespace.get("llmservice", "chat")["spec"].get("replicas") == 2)
    for count in (0, 9):
        namespace.kubectl("scale", "llmservice/chat", f"--replicas={count}")
        wait_until(lambda count=count: get_scale()["status"]["replicas"] == count)
    assert len(namespace.list("pods", "--selector", get_scale()["status"]["selector"])) == 9

    namespace.apply(build_llmservice())
    wait_until(lambda: namespace.get_status("chat")["desiredReplicas"] == 8)


def test_service_created_with_zero_replicas_starts_no_pod(namespace):
    namespace.apply(build_llmservice(autoscaling={"enabled": False}, replicas=0, router={"enabled": False}))
    wait_until(lambda: namespace.list("replicasets"))
    (first,) = namespace.list("replicasets")
    assert (first["metadata"]["generation"], first["spec"]["replicas"]) == (1, 0)
    namespace.kubectl("scale", "llmservice/chat", "--replicas=1")
    wait_until(lambda: namespace.list("pods"))


def test_deletion_needs_no_operator_and_a_restart_changes_nothing(namespace):
    def build_service(name, replicas):
        return build_llmservice(name, autoscaling={"minReplicas": replicas}, router={"enabled": False})

    for name in ("kept", "deleted"):
        namespace.apply(build_service(name, 2))
        wait_until(lambda name=name: namespace.get_status(name).get("desiredReplicas") == 2)
    generation = namespace.get("deployment", "kept")["metadata"]["generation"]

    with stop_operator():
        namespace.kubectl("delete", "llmservice", "deleted", "--timeout=30s")
        wait_until(lambda: namespace.get("deployment", "deleted") is None)
        namespace.apply(build_service("kept", 1))
    wait_until(lambda: namespace.get_status("kept")["observedGeneration"] == 2)
    assert namespace.get("deployment", "kept")["metadata"]["generation"] == generation


@contextlib.contextmanager
def rotate_token(operator, pod, state):
    """The kubelet would take ten minutes to rotate it. Recreating the account invalidates the old token."""
    account = operator.get("serviceaccount", "pagetide-operator")
    account["metadata"] = {key: account["metadata"][key] for key in ("name", "labels", "annotations")}
    operator.kubectl("delete", "serviceaccount", "pagetide-operator")
    operator.apply(account, "--server-side", "--field-manager=helm")
    token, done = operator.kubectl("create", "token", "pagetide-operator").strip(), threading.Event()
    (file,) = state.glob(f"kubelet/pods/{pod['metadata']['uid']}/volumes/*projected/*/token")

    def keep_writing():  # The kubelet restores its cached token about once a minute.
        while not done.wait(0.02):
            with contextlib.suppress(FileNotFoundError):
                if file.read_text() != token:
                    file.write_text(token)

    threading.Thread(target=keep_writing).start()
    try:
        yield
    finally:
        done.set()
        with stop_operator():  # A new pod gets a valid token.
            pass


def test_operator_survives_token_rotation_and_api_server_restart(namespace, operator):
    def is_api_server_ready():
        with contextlib.suppress(CommandError):
            return namespace.kubectl("get", "--raw=/readyz")

    namespace.apply(build_llmservice(router={"enabled": False}))
    namespace.wait_for_reason("chat", "Ready", "NoGPUFree")
    (pod,), state = operator.list_pods("operator"), Path(os.environ["PAGETIDE_TEST_STATE"])

    with rotate_token(operator, pod, state):
        os.kill(int((state / "kube-apiserver.pid").read_text()), signal.SIGKILL)
        wait_until(is_api_server_ready)
        namespace.kubectl("delete", "service", "chat")
        namespace.apply(build_llmservice("later", router={"enabled": False}))
        wait_until(lambda: namespace.get("service", "chat"), timeout=60)
        namespace.wait_for_reason("later", "Ready", "NoGPUFree")
        (status,) = operator.get("pod", pod["metadata"]["name"])["status"]["containerStatuses"]
        assert status["restartCount"] == 0
