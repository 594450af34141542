"""No request fails, whatever happens to the pods behind the Service."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.cluster.clients import (
    build_offline_service,
    create_client,
    generate_load,
    get_metric,
    stream_count,
)
from tests.cluster.kubectl import get_names, get_pod_url, kill_pod, wait_until

NAME = "offline"


def get_container_status(pod):
    return pod["status"]["containerStatuses"][0]


def apply_change(namespace, **spec):
    """Returns when the change is complete, and every pod that it replaced has exited."""
    namespace.patch("llmservice", NAME, {"spec": spec})
    namespace.wait_for_reason(NAME, "UpToDate", "RolledOut", timeout=240)
    wait_until(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in namespace.list("pods")))


def kill_busy_server(namespace):
    servers = namespace.list_pods("server")
    busy_pod = wait_until(lambda: [pod for pod in servers if get_metric(pod, "vllm:num_requests_running")])[0]
    kill_pod(busy_pod)

    def has_restarted():
        status = get_container_status(namespace.get("pod", busy_pod["metadata"]["name"]))
        return status["restartCount"] == 1 and status["ready"]

    wait_until(has_restarted)
    assert any(get_metric(pod, "pagetide_router_losses_total") for pod in namespace.list_pods("router"))


def send_non_inference_requests(client):
    assert [model.id for model in client.models.list()] == ["smollm2"]
    for path in ("/health", "/ready", "/metrics"):
        httpx.get(str(client.base_url.join(path))).raise_for_status()
    with pytest.raises(openai.AuthenticationError):
        stream_count(client.with_options(api_key="wrong"))


def measure_cold_start(namespace, client):
    """Seconds from a request until a replica is desired, and until the first token."""

    def wait_for_replica():
        namespace.kubectl("wait", f"deployment/{NAME}", "--for=jsonpath={.spec.replicas}=1", "--timeout=1m")
        return time.monotonic()

    token_times = []
    with ThreadPoolExecutor() as pool:
        scaled_up = pool.submit(wait_for_replica)
        for _ in range(6):
            send_non_inference_requests(client)
            time.sleep(0.5)
        assert not scaled_up.done()

        start = time.monotonic()
        responses = [
            pool.submit(stream_count, client, lambda: token_times.append(time.monotonic())) for _ in range(3)
        ]
        scaled_up.result()
        assert namespace.wait_for_reason(NAME, "Ready", "Waking", "Serving")["status"] == "True"
        for response in responses:
            response.result()
    return scaled_up.result() - start, min(token_times) - start


def test_streams_survive_kill_rollout_scale_down_and_cold_start(namespace, claim, capsys):
    namespace.kubectl("create", "secret", "generic", "key", "--from-literal=token=right")
    namespace.apply(build_offline_service(apiKeySecretRef={"name": "key"}, autoscaling={"minReplicas": 2}))
    namespace.wait_for_reason(NAME, "UpToDate", "RolledOut")

    with create_client(namespace, NAME, api_key="right") as client:
        with generate_load(client, clients=4) as responses:
            wait_until(lambda: responses)
            kill_busy_server(namespace)

            before = get_names(namespace.list("pods"))
            apply_change(namespace, engine={"maxNumSeqs": 8}, router={"queueTimeout": 200})
            assert not before & get_names(namespace.list("pods"))

            apply_change(namespace, autoscaling={"minReplicas": 1, "maxReplicas": 1})
            (server,) = namespace.list_pods("server")
        assert httpx.get(f"{get_pod_url(server)}/v1/models", timeout=30).status_code == 401

        apply_change(namespace, autoscaling={"minReplicas": 0, "scaleDownDelaySeconds": 2})
        assert namespace.wait_for_reason(NAME, "Ready", "ScaledToZero")["status"] == "True"
        wait_until(lambda: not namespace.list_pods("server"))
        scale_up_seconds, ttft = measure_cold_start(namespace, client)

    assert [get_container_status(pod)["restartCount"] for pod in namespace.list_pods("router")] == [0, 0]
    with capsys.disabled():
        print(f"\n{len(responses)} complete streams across the kill, the rollout and the scale-down.")
        print(f"From zero: scaled up after {scale_up_seconds:.2f} s, TTFT {ttft:.1f} s.")


def test_router_is_enabled_and_disabled_under_load(namespace, claim):
    def get_selected_component():
        return namespace.get("service", NAME)["spec"]["selector"]["app.kubernetes.io/component"]

    def list_owned_names():
        kinds = "deployments,services,roles,rolebindings,serviceaccounts"
        return get_names(namespace.list(kinds, f"--selector=pagetide.io/service={NAME}"))

    namespace.apply(build_offline_service(router={"enabled": False}, autoscaling={"maxReplicas": 1}))
    # A plain Service cannot move a connection that is kept open.
    with create_client(namespace, NAME, default_headers={"Connection": "close"}) as client:
        assert (get_selected_component(), list_owned_names()) == ("server", {NAME})
        with generate_load(client, clients=2) as responses:
            apply_change(namespace, router=None)  # as in an object stored with no such field
            assert (get_selected_component(), list_owned_names()) == (
                "router",
                {NAME, f"{NAME}-router", f"{NAME}-servers"},
            )
            seen = len(responses)
            wait_until(lambda: len(responses) > seen + 2)

            apply_change(namespace, router={"enabled": False})
            assert (get_selected_component(), list_owned_names()) == ("server", {NAME})
        (pod,) = namespace.list("pods")
        assert "--behind-router" not in pod["spec"]["containers"][0]["args"]
