"""Upgrades the previous release while it serves continuous load. Any failed request fails the test."""

import os

import pytest

from pagetide_operator.controllers.llmservice.pods import is_ready
from tests.cluster.chart import run_helm
from tests.cluster.clients import build_offline_service, create_client, generate_load, get_metric
from tests.cluster.kubectl import get_names, install_chart, wait_until
from tests.cluster.previous_images import import_previous_images
from tests.support.previous_release import PREVIOUS_VERSION, extract_previous_release

NAME = "offline"
DEPLOYMENTS = (NAME, f"{NAME}-router")
REQUEST_COUNTERS = {"server": "vllm:request_success_total", "router": "pagetide_router_requests_total"}


@pytest.fixture
def previous_chart(operator, tmp_path):
    if ":" in os.environ["PAGETIDE_TEST_NODE_IP"]:
        pytest.skip(f"Pods of {PREVIOUS_VERSION} listen only on IPv4.")
    extract_previous_release(tmp_path)
    import_previous_images(tmp_path)
    return tmp_path / "charts/pagetide"


def get_tag(pod):
    return pod["spec"]["containers"][0]["image"].rpartition(":")[2].removesuffix("-cpu")


def list_ready_pods(namespace, component):
    pods = namespace.list_pods(component)
    return [pod for pod in pods if is_ready(pod) and "deletionTimestamp" not in pod["metadata"]]


def list_tags(namespace):
    """Return the image tag of each ready server and router."""
    return [sorted(map(get_tag, list_ready_pods(namespace, component))) for component in REQUEST_COUNTERS]


def list_templates(namespace):
    return [namespace.get("deployment", name)["spec"]["template"] for name in DEPLOYMENTS]


def set_min_ready_seconds(namespace, seconds):
    for name in DEPLOYMENTS:
        namespace.patch("deployment", name, {"spec": {"minReadySeconds": seconds}})


def wait_for_traffic_on_every_pod(namespace):
    for component, counter in REQUEST_COUNTERS.items():
        for pod in list_ready_pods(namespace, component):
            count = get_metric(pod, counter)
            description = f"a request on the {get_tag(pod)} {component}"
            wait_until(lambda: get_metric(pod, counter) > count, description)  # noqa: B023


def test_upgrade_from_previous_release_fails_no_request(
    previous_chart, namespace, operator, claim, bare_cluster
):
    run_helm("install", previous_chart, "--set=image.registry=localhost", "--wait")
    # Four clients exceed one server's batch, so that they also reach a second server.
    service = build_offline_service(
        engine={"maxNumSeqs": 2},
        autoscaling={"maxReplicas": 1},
        router={"replicas": 1},
        rollout={"rollbackAfterSeconds": 5},
    )
    namespace.apply(service)
    namespace.wait_for_reason(NAME, "UpToDate", "RolledOut", timeout=300)  # It has no prebuilt kernels.
    wait_until(lambda: namespace.get_status(NAME)["rollout"] == {"release": 1, "lastReady": 1})
    assert list_tags(namespace) == [[PREVIOUS_VERSION]] * 2
    (server,) = namespace.list_pods("server")
    # Only the previous release has this module, so the tag is not just another name for the current code.
    script = "import pagetide.options"
    namespace.kubectl("exec", server["metadata"]["name"], "--", "python", "-c", script)
    pod_names, templates = get_names(namespace.list("pods")), list_templates(namespace)
    stored_revision = namespace.get("controllerrevision", f"{NAME}-1")

    # A Service balances connections, so only new ones reach a second router.
    client = create_client(namespace, NAME, default_headers={"Connection": "close"})
    with client, generate_load(client, clients=4):
        wait_for_traffic_on_every_pod(namespace)

        install_chart("--reset-then-reuse-values")
        wait_until(lambda: list(map(get_tag, operator.list_pods("operator"))) == ["test"])
        # This edit changes no template. Its status shows that the new operator has reconciled the service.
        namespace.patch("llmservice", NAME, {"spec": {"autoscaling": {"targetQueueDepth": 5}}})
        namespace.wait_for_reason(NAME, "UpToDate", "RolledOut")
        assert (get_names(namespace.list("pods")), list_templates(namespace)) == (pod_names, templates)
        assert namespace.list("controllerrevisions") == [stored_revision]

        namespace.patch("llmservice", NAME, {"spec": {"engine": {"extraArgs": ["--sede=1"]}}})
        assert "--sede=1" in namespace.wait_for_reason(NAME, "UpToDate", "RolledBack")["message"]
        assert list_templates(namespace) == templates
        wait_until(lambda: list_tags(namespace) == [[PREVIOUS_VERSION]] * 2)
        assert get_names(list_ready_pods(namespace, "server")) == get_names([server])

        # This holds the rollout where the new pods are ready and the old ones have not been deleted.
        set_min_ready_seconds(namespace, 1800)
        namespace.patch("llmservice", NAME, {"spec": {"engine": {"extraArgs": ["--seed=1"]}}})
        wait_until(lambda: list_tags(namespace) == [[PREVIOUS_VERSION, "test"]] * 2, "both releases")
        wait_for_traffic_on_every_pod(namespace)

        set_min_ready_seconds(namespace, 0)
        namespace.wait_for_reason(NAME, "UpToDate", "RolledOut")
        wait_until(lambda: set(map(get_tag, namespace.list("pods"))) == {"test"}, "the old pods to drain")
        wait_for_traffic_on_every_pod(namespace)
    namespace.kubectl("delete", "llmservice", NAME)
