"""A real Prometheus, configured from PodMonitors as the Prometheus Operator would configure it.

Debian builds it without Kubernetes discovery, so the pods reach it in files, with that discovery's labels.
"""

import contextlib
import json
import math
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import yaml

from pagetide.sockets import format_address
from tests.cluster.kubectl import run_command, wait_until

_ADDRESS = "127.0.0.1:9090"  # in the cluster's own network namespace
_FIELDS = {"sourceLabels": "source_labels", "targetLabel": "target_label", "replacement": "replacement"}


def _build_scrape_config(monitor):
    name, (endpoint,) = monitor["metadata"]["name"], monitor["spec"]["podMetricsEndpoints"]
    relabelings = [{_FIELDS[key]: value for key, value in step.items()} for step in endpoint["relabelings"]]
    return {
        "job_name": name,
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint.get("honorLabels", False),
        "file_sd_configs": [{"files": [f"{name}.json"]}],
        "relabel_configs": relabelings,
    }


def _is_selected(monitor, pod):
    spec, labels = monitor["spec"], pod["metadata"].get("labels", {})
    expressions = spec["selector"].get("matchExpressions", [])
    assert all(each["operator"] == "Exists" for each in expressions)
    any_namespace = spec.get("namespaceSelector", {}).get("any")
    return (
        (any_namespace or pod["metadata"]["namespace"] == monitor["metadata"]["namespace"])
        and labels.items() >= spec["selector"].get("matchLabels", {}).items()
        and all(each["key"] in labels for each in expressions)
    )


def _list_targets(monitor, pods):
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    for pod in pods:
        if "podIP" not in pod["status"] or not _is_selected(monitor, pod):
            continue
        metadata = pod["metadata"]
        labels = {"namespace": metadata["namespace"], "pod": metadata["name"]}
        for key, value in metadata["labels"].items():
            labels["__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", key)] = value
        ports = [port for each in pod["spec"]["containers"] for port in each.get("ports", [])]
        numbers = [port["containerPort"] for port in ports if port.get("name") == endpoint["port"]]
        yield {
            "targets": [format_address(pod["status"]["podIP"], number) for number in numbers],
            "labels": labels,
        }


def _discover_targets(directory, monitors, stop):
    while not stop.wait(1):
        pods = json.loads(run_command("kubectl", "get", "pods", "--all-namespaces", "--output=json"))["items"]
        for monitor in monitors:
            (directory / "next").write_text(json.dumps(list(_list_targets(monitor, pods))))
            (directory / "next").replace(directory / f"{monitor['metadata']['name']}.json")


class Prometheus:
    def __init__(self):
        self.start_time = time.time()

    def get(self, path, **parameters):
        response = httpx.get(f"http://{_ADDRESS}/api/v1/{path}", params=parameters, timeout=60).json()
        assert response["status"] == "success", (parameters, response)
        return response["data"]

    def query_values(self, query):
        """Return every finite sample of `query` since Prometheus started."""
        series = self.get("query_range", query=query, start=self.start_time, end=time.time(), step=1)[
            "result"
        ]
        return [float(value) for each in series for _, value in each["values"] if math.isfinite(float(value))]


@contextlib.contextmanager
def run_prometheus(directory, monitors, rule):
    config = {
        "global": {"evaluation_interval": "2s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [_build_scrape_config(monitor) for monitor in monitors],
    }
    (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (directory / "rules.yaml").write_text(yaml.safe_dump(rule["spec"]))
    options = [
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={_ADDRESS}",
    ]

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{_ADDRESS}/-/ready").is_success

    stop = threading.Event()
    with (
        subprocess.Popen(["prometheus", "--log.level=warn", *options], cwd=directory) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        discovery = pool.submit(_discover_targets, directory, monitors, stop)
        try:
            wait_until(lambda: process.poll() is not None or is_ready())
            assert process.poll() is None
            yield Prometheus()
        finally:
            stop.set()
            process.terminate()
            discovery.result()
