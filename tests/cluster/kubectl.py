"""Drives the test cluster as a user would: through kubectl and helm."""

import contextlib
import json
import os
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml

from pagetide.sockets import format_address
from tests.support import servers

ROOT = Path(__file__).parents[2]
OPERATOR_NAMESPACE = "pagetide-system"

# Pods are slow to start, and each poll spawns kubectl.
wait_until = partial(servers.wait_until, timeout=120, poll_interval=0.25)


class CommandError(Exception):
    pass


def run_command(*command, stdin=None):
    # Only tests/cluster/run sets this variable, so an ambient cluster is never find_condition.
    environment = os.environ | {"KUBECONFIG": os.environ["PAGETIDE_TEST_KUBECONFIG"]}
    result = subprocess.run(
        command, input=stdin, env=environment, text=True, capture_output=True, timeout=600
    )
    if result.returncode:
        raise CommandError(result.stderr)
    return result.stdout


def load_example(name):
    return yaml.safe_load((ROOT / "examples" / f"{name}.yaml").read_text())


def build_llmservice(name="chat", **spec):
    return {
        "apiVersion": "pagetide.io/v1alpha1",
        "kind": "LLMService",
        "metadata": {"name": name},
        "spec": {"model": {"name": "org/model"}} | spec,
    }


def create_restricted_namespace(name):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = Namespace(name)
    namespace.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    return namespace


def install_chart(*options):
    release = ["pagetide", ROOT / "charts/pagetide", f"--namespace={OPERATOR_NAMESPACE}"]
    images = "--set=image.registry=localhost,image.tag=test"
    run_command("helm", "upgrade", "--install", *release, images, "--wait", "--timeout=2m", *options)


@contextlib.contextmanager
def stop_operator(*, killed=False):
    operator, deployment = Namespace(OPERATOR_NAMESPACE), "deployment/pagetide-operator"
    (pod,) = operator.list_pods("operator")
    if killed:  # SIGSTOP first, so that it cannot handle SIGTERM.
        kill_pod(pod, "SIGSTOP")
    operator.kubectl("scale", deployment, "--replicas=0")
    try:
        if killed:
            wait_until(lambda: "deletionTimestamp" in operator.list_pods("operator")[0]["metadata"])
            kill_pod(pod)
        # Well within the grace period, so it did not wait to be killed by the kubelet.
        wait_until(lambda: not operator.list_pods("operator"), timeout=25)
        yield
    finally:
        operator.kubectl("scale", deployment, "--replicas=1")
        operator.kubectl("rollout", "status", deployment, "--timeout=2m")


def kill_pod(pod, signal="SIGKILL"):
    identifier = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    run_command("ctr", "--namespace=k8s.io", "tasks", "kill", f"--signal={signal}", identifier)


def get_pod_url(pod):
    return f"http://{format_address(pod['status']['podIP'], 8000)}"


def get_names(objects):
    return {each["metadata"]["name"] for each in objects}


@dataclass
class Namespace:
    name: str

    def kubectl(self, *arguments, stdin=None):
        return run_command("kubectl", "--namespace", self.name, *arguments, stdin=stdin)

    def apply(self, manifest, *options):
        return self.kubectl("apply", "--filename=-", *options, stdin=json.dumps(manifest))

    def patch(self, kind, name, changes, *options):
        self.kubectl("patch", kind, name, "--type=merge", "--patch", json.dumps(changes), *options)

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "--output=json") or "null")

    def list(self, kinds, *options):
        return json.loads(self.kubectl("get", kinds, "--output=json", *options))["items"]

    def list_pods(self, component):
        return self.list("pods", f"--selector=app.kubernetes.io/component={component}")

    def create_claim(self, name, directory, mode):
        """A PersistentVolumeClaim on a directory of the node."""
        volume, size = f"{self.name}-{name}", {"storage": "1Gi"}
        shared = {"accessModes": [mode], "storageClassName": self.name}
        for kind, own_name, spec in [
            ("PersistentVolume", volume, {"capacity": size, "hostPath": {"path": str(directory)}}),
            ("PersistentVolumeClaim", name, {"resources": {"requests": size}, "volumeName": volume}),
        ]:
            self.apply(
                {"apiVersion": "v1", "kind": kind, "metadata": {"name": own_name}, "spec": shared | spec}
            )

    def create_models_claim(self):
        self.create_claim("models", os.environ["PAGETIDE_TEST_MODELS"], "ReadOnlyMany")

    def create_cache_claim(self):
        """Returns the directory of an empty claim named cache."""
        directory = Path(os.environ["PAGETIDE_TEST_STATE"], f"{self.name}-cache")
        directory.mkdir()
        directory.chmod(0o777)  # The kubelet does not apply fsGroup to a hostPath.
        self.create_claim("cache", directory, "ReadWriteOnce")
        return directory

    def get_status(self, name):
        return self.get("llmservice", name).get("status", {})

    def wait_for_reason(self, name, type, *reasons, timeout=120):
        """Waits until a condition of the current generation has one of these reasons, and returns it."""

        def find_condition():
            service = self.get("llmservice", name)
            for condition in service.get("status", {}).get("conditions", []):
                current = condition["observedGeneration"] == service["metadata"]["generation"]
                if current and condition["type"] == type and condition["reason"] in reasons:
                    return condition
            return None

        return wait_until(find_condition, f"{type} to be {' or '.join(reasons)}", timeout=timeout)

    def set_node_capacity(self, changes):
        self.patch(
            "node", "node", {"status": {"capacity": changes, "allocatable": changes}}, "--subresource=status"
        )

    def describe(self):
        """Return diagnostics for a failed test."""
        parts = [self.kubectl("get", "llmservices", "--output=yaml"), self.kubectl("get", "pods,events")]
        for pod in self.list("pods"):
            try:
                parts.append(self.kubectl("logs", "--tail=60", pod["metadata"]["name"]))
            except CommandError as error:
                parts.append(str(error))
        return "\n".join(parts)
