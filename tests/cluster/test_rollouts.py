"""Rollouts on a node with capacity for one replica, under load, with the operator killed part-way."""

from tests.cluster.clients import build_offline_service, create_client, generate_load
from tests.cluster.kubectl import get_names, stop_operator, wait_until

NAME = "offline"


def list_scheduled_server_flags(namespace):
    pods = (pod for pod in namespace.list_pods("server") if "nodeName" in pod["spec"])
    return [flag for pod in pods for flag in pod["spec"]["containers"][0]["args"]]


def test_rollout_without_capacity_completes_and_failing_one_rolls_back(namespace, claim):
    service = build_offline_service(autoscaling={"maxReplicas": 1}, router={"replicas": 1})
    # Ephemeral storage substitutes for the single GPU, which would have to be real for a server to start.
    service["spec"]["resources"]["requests"]["ephemeral-storage"] = "150Gi"  # of the node's 200
    service["spec"]["rollout"] = {"rollbackAfterSeconds": 5}
    namespace.apply(service)

    with create_client(namespace, NAME) as client, generate_load(client, clients=1) as responses:
        routers = get_names(namespace.list_pods("router"))
        namespace.patch("llmservice", NAME, {"spec": {"engine": {"maxNumSeqs": 8}}})
        namespace.wait_for_reason(NAME, "UpToDate", "RolledOut")
        assert "--max-num-seqs=8" in list_scheduled_server_flags(namespace)
        assert namespace.get("deployment", NAME)["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0

        namespace.patch("llmservice", NAME, {"spec": {"engine": {"extraArgs": ["--sede=1"]}}})
        wait_until(lambda: namespace.get_status(NAME)["rollout"].get("inPlace"))
        with stop_operator(killed=True):
            wait_until(lambda: "--sede=1" in list_scheduled_server_flags(namespace))
        assert "--sede=1" in namespace.wait_for_reason(NAME, "UpToDate", "RolledBack")["message"]
        seen = len(responses)
        namespace.wait_for_reason(NAME, "Ready", "Serving")
        wait_until(lambda: len(responses) > seen)

    servers = get_names(namespace.list_pods("server"))
    assert "--max-num-seqs=8" in list_scheduled_server_flags(namespace)
    assert "RolledBack" in [event["reason"] for event in namespace.list("events")]
    namespace.patch("llmservice", NAME, {"spec": {"engine": {"extraArgs": None}}})
    namespace.wait_for_reason(NAME, "UpToDate", "RolledOut")
    assert (get_names(namespace.list_pods("server")), get_names(namespace.list_pods("router"))) == (
        servers,
        routers,
    )
    wait_until(lambda: get_names(namespace.list("controllerrevisions")) == {f"{NAME}-4"})
