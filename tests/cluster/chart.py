"""Helm, and users with few permissions, for the chart's tests."""

import json

import yaml

from tests.cluster.kubectl import OPERATOR_NAMESPACE, ROOT, run_command

CHART = ROOT / "charts/pagetide"
CHART_SELECTOR = "--selector=app.kubernetes.io/name=pagetide"
FIRST_CHART = ROOT / "tests/chart/released/0.1.0"  # unchanged since its release, to upgrade from


def run_helm(command, *arguments, namespace=OPERATOR_NAMESPACE, values=None):
    files = [] if values is None else ["--values=-"]
    options = [f"--namespace={namespace}", *files]
    return run_command("helm", command, "pagetide", *arguments, *options, stdin=json.dumps(values))


def render_chart(values, kind=None, chart=CHART):
    values = {"image": {"registry": "localhost"}} | values
    manifests = yaml.safe_load_all(run_helm("template", chart, "--skip-tests", values=values))
    return [manifest for manifest in manifests if manifest and kind in (None, manifest["kind"])]


def grant_permission(namespace, user, resources, verbs, **more):
    name = f"{user}-{resources}".replace("*", "all")
    rule = {"apiGroups": ["*"], "resources": [resources], "verbs": verbs, **more}
    shared = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": name}}
    namespace.apply(shared | {"kind": "Role", "rules": [rule]})
    namespace.kubectl("create", "rolebinding", name, f"--role={name}", f"--user={user}")
