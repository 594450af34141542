"""Tensor parallelism from an LLMService. The node's GPUs are only advertised, so ranks run on the CPU."""

import pytest

from tests.cluster.clients import ask_capital, build_offline_service, create_client
from tests.cluster.kubectl import load_example, wait_until


@pytest.mark.networking
def test_three_ranks_serve_and_rank_failure_restarts_pod(namespace, claim):
    namespace.apply(build_offline_service(engine={"tensorParallelSize": 3}, router={"enabled": False}))
    with create_client(namespace, "offline") as client:
        assert "Paris" in ask_capital(client, "smollm2")

    (pod,) = namespace.list_pods("server")
    name = pod["metadata"]["name"]

    def run_in_pod(command):
        return namespace.kubectl("exec", name, "--", "sh", "-c", command)

    assert run_in_pod("df --output=fstype,size -h /dev/shm").split()[-2:] == ["tmpfs", "3.0G"]
    worker_pids = run_in_pod("grep -l 'executor[.]worker_process' /proc/[0-9]*/cmdline | cut -d/ -f3").split()
    assert len(worker_pids) == 2
    run_in_pod(f"kill -KILL {worker_pids[0]}")
    assert namespace.wait_for_reason("offline", "Ready", "OutOfMemory")["message"].startswith("Rank ")
    wait_until(lambda: namespace.get("pod", name)["status"]["containerStatuses"][0]["restartCount"])
    assert "was killed" in namespace.kubectl("logs", name, "--previous")


def test_replica_gets_all_its_gpus_or_none(namespace):
    service = load_example("tensor-parallel")
    del service["spec"]["model"]["tokenSecretRef"]
    small = {"requests": {"memory": "100Mi", "ephemeral-storage": "100Mi"}}
    service["spec"] |= {"resources": small, "router": {"enabled": False}, "autoscaling": {"minReplicas": 2}}
    namespace.set_node_capacity({"nvidia.com/gpu": "7"})
    try:
        namespace.apply(service)

        def list_scheduled_statuses():
            conditions = (
                c for pod in namespace.list_pods("server") for c in pod["status"].get("conditions", [])
            )
            return sorted(each["status"] for each in conditions if each["type"] == "PodScheduled")

        wait_until(lambda: list_scheduled_statuses() == ["False", "True"])
        for pod in namespace.list_pods("server"):
            assert "--tensor-parallel-size=4" in pod["spec"]["containers"][0]["args"]
    finally:
        namespace.set_node_capacity({"nvidia.com/gpu": "0"})
