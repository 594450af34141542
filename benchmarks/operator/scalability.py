"""Many LLMServices with default specs, on a cordoned node: every object is created, and no pod runs."""

import collections
import contextlib
import json
import os
import re
import ssl
import time
from pathlib import Path

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from pagetide_operator.kube.client import RESOURCES
from tests.cluster.kubectl import (
    OPERATOR_NAMESPACE,
    Namespace,
    build_llmservice,
    create_restricted_namespace,
    run_command,
    wait_until,
)

_SERVICES_PATH = "/apis/pagetide.io/v1alpha1/namespaces/scalability/llmservices"
_DEPLOYMENTS_PATH = "/apis/apps/v1/namespaces/scalability/deployments"
_CHILD_KINDS = (
    "deployments,services,controllerrevisions,poddisruptionbudgets,roles,rolebindings,serviceaccounts"
)
_CHILDREN_PER_SERVICE = 10
_NUM_EDITS = 10


def measure_scalability(num_services, idle_seconds):
    namespace = create_restricted_namespace("scalability")
    namespace.kubectl("cordon", "node")
    names = [f"model-{index}" for index in range(num_services)]
    with _create_api_client() as api:
        cpu_before, start = _read_operator_cpu_seconds(), time.monotonic()
        for name in names:
            api.post(_SERVICES_PATH, json=build_llmservice(name)).raise_for_status()
        with _watch_objects(
            api, _SERVICES_PATH
        ) as updates:  # Not earlier: the API server drops an unread watch.
            # The operator writes a status only after it has applied every child.
            _wait_for_objects(updates, names, lambda service: "url" in service.get("status", {}))
            results = {"services": num_services, "converged_s": round(time.monotonic() - start, 1)}
            results["operator_cpu_to_converge_s"] = round(_read_operator_cpu_seconds() - cpu_before, 1)
            children = namespace.list(_CHILD_KINDS, "--selector=pagetide.io/service")
            assert len(children) == _CHILDREN_PER_SERVICE * num_services
        # Kubernetes' own controllers create the pods, each at 20 requests per second.
        wait_until(lambda: _is_api_server_idle(api), timeout=600)
        assert len(namespace.list("pods")) == 3 * num_services
        results["kubernetes_settled_s"] = round(time.monotonic() - start)

        cpu_before, writes_before = _read_operator_cpu_seconds(), _count_writes(api)
        time.sleep(idle_seconds)
        results["idle_writes"] = dict(_count_writes(api) - writes_before)
        results["idle_operator_cores"] = round((_read_operator_cpu_seconds() - cpu_before) / idle_seconds, 3)
        results["edit_s"] = sorted(_time_spec_edit(api, name) for name in names[:_NUM_EDITS])
    peak = re.search(r"VmHWM:\s*(\d+) kB", (_find_operator_proc_directory() / "status").read_text())
    return results | {"operator_peak_mb": round(int(peak[1]) * 1024 / 1e6)}


def _time_spec_edit(api, name):
    """Returns the seconds from patching the LLMService until its Deployment is updated."""
    with _watch_objects(api, _DEPLOYMENTS_PATH, fieldSelector=f"metadata.name={name}") as updates:
        start = time.monotonic()
        changes = {"spec": {"engine": {"maxNumSeqs": 7}}}
        headers = {"Content-Type": "application/merge-patch+json"}
        api.patch(f"{_SERVICES_PATH}/{name}", json=changes, headers=headers).raise_for_status()
        _wait_for_objects(
            updates, [name], lambda deployment: "--max-num-seqs=7" in json.dumps(deployment["spec"])
        )
        return round(time.monotonic() - start, 3)


def _create_api_client():
    config = yaml.safe_load(Path(os.environ["PAGETIDE_TEST_KUBECONFIG"]).read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    tls_context = ssl.create_default_context(cafile=cluster["certificate-authority"])
    headers = {"Authorization": f"Bearer {user['token']}"}
    return httpx.Client(base_url=cluster["server"], headers=headers, verify=tls_context, timeout=120)


@contextlib.contextmanager
def _watch_objects(api, path, **query):
    # With no version, the API server waits for its cache to catch up with etcd, which an idle one may not.
    with api.stream("GET", path, params={"watch": "true", "resourceVersion": "0"} | query) as response:
        yield (json.loads(line)["object"] for line in response.iter_lines())


def _wait_for_objects(updates, names, is_done):
    pending = set(names)
    while pending:
        update = next(updates)
        assert update["kind"] != "Status", f"The watch failed: {update}"
        if is_done(update):
            pending.discard(update["metadata"]["name"])


def _count_writes(api):
    """The API server's count of writes, by any client, to any kind that the operator can write."""
    kinds = {resource.name for resource in RESOURCES.values()} | {"events"}
    lines = [
        line for line in api.get("/metrics").text.splitlines() if line.startswith("apiserver_request_total")
    ]
    counts = collections.Counter()
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.labels["resource"] in kinds and sample.labels["verb"] not in ("GET", "LIST", "WATCH"):
                counts[f"{sample.labels['verb']} {sample.labels['resource']}"] += int(sample.value)
    return counts


def _is_api_server_idle(api):
    before = _count_writes(api)
    time.sleep(5)
    return _count_writes(api) == before


def _find_operator_proc_directory():
    (pod,) = Namespace(OPERATOR_NAMESPACE).list_pods("operator")
    container = pod["status"]["containerStatuses"][0]
    assert container["restartCount"] == 0
    tasks = run_command("ctr", "--namespace=k8s.io", "tasks", "list")
    return Path(
        "/proc", re.search(rf"{container['containerID'].removeprefix('containerd://')}\s+(\d+)", tasks)[1]
    )


def _read_operator_cpu_seconds():
    user, system = (_find_operator_proc_directory() / "stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
