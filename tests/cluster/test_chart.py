"""The chart's lifecycle on a real cluster: upgrade, `helm test`, uninstall, and one namespace."""

import contextlib
import json

import pytest

from pagetide_operator.codegen import crd
from tests.cluster.chart import CHART, CHART_SELECTOR, FIRST_CHART, grant_permission, run_helm
from tests.cluster.clients import ONE_THREAD, ask_capital, create_client
from tests.cluster.kubectl import (
    ROOT,
    CommandError,
    build_llmservice,
    install_chart,
    run_command,
    wait_until,
)

IMAGES = "--set=image.registry=localhost,image.tag=test"


def is_secret_policy_enforced(namespace):
    service = build_llmservice("other", apiKeySecretRef={"name": "forbidden"})
    try:
        namespace.apply(service, "--as=author", "--dry-run=server")
    except CommandError as error:
        return "names a Secret that you may not read" in str(error)
    return False


def test_service_survives_upgrade_from_first_chart_and_uninstall(namespace, claim, bare_cluster):
    grant_permission(namespace, "author", "llmservices", ["get", "create"])
    # No image has this tag. Only the first chart's objects matter here.
    run_helm("install", FIRST_CHART, "--set=image.registry=localhost,image.tag=first")
    run_command("kubectl", "wait", "crd/llmservices.pagetide.io", "--for=condition=Established")
    service = build_llmservice(
        model={"name": "smollm2", "volume": {"claimName": "models", "path": "smollm2"}},
        gpus=0,
        engine={"kvCacheMemoryBytes": 2**27},
        router={"replicas": 1},
        resources={"requests": {"cpu": "100m", "memory": "1Gi"}},
        env=[ONE_THREAD],
    )
    namespace.apply(service)
    with pytest.raises(CommandError, match="unknown field"):
        namespace.apply(build_llmservice("new", nodeSelector={"a": "b"}), "--dry-run=server")

    install_chart("--reuse-values")
    namespace.apply(build_llmservice("new", nodeSelector={"a": "b"}), "--dry-run=server")
    assert "Succeeded" in run_helm("test")

    def list_pod_uids():
        return {pod["metadata"]["uid"] for pod in namespace.list("pods")}

    with create_client(namespace, "chat") as client:
        first_pods = list_pod_uids()
        run_helm("uninstall", "--wait")
        assert "Paris" in ask_capital(client, "smollm2")
        assert run_command("kubectl", "get", "clusterroles,clusterrolebindings", CHART_SELECTOR) == ""
        assert wait_until(lambda: is_secret_policy_enforced(namespace))

        install_chart("--set=networkPolicy.enabled=true,dashboards.enabled=true")
        (policy,) = wait_until(lambda: namespace.list("networkpolicies"))
        assert '"app.kubernetes.io/component": "operator"' in json.dumps(policy["spec"]["ingress"])
        assert "Paris" in ask_capital(client, "smollm2")
        assert list_pod_uids() == first_pods
    namespace.kubectl("delete", "llmservice", "chat")


def test_helm_rollback_removes_no_crd_field_unless_allowed(namespace, operator, bare_cluster):
    run_helm("install", FIRST_CHART, "--set=image.registry=localhost,image.tag=first")
    install_chart()
    namespace.apply(build_llmservice(nodeSelector={"a": "b"}))
    definition = crd.build_crd()
    spec_schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    del spec_schema["properties"]["tolerations"]["items"]["properties"]["tolerationSeconds"]
    with pytest.raises(CommandError, match="lacks spec fields"):
        namespace.apply(definition, "--server-side", "--force-conflicts", "--dry-run=server")

    with pytest.raises(CommandError, match="lacks spec fields"):
        run_helm("rollback", "1")
    assert "pagetide-control:first" in json.dumps(operator.get("deployment", "pagetide-operator"))
    assert namespace.get("llmservice", "chat")["spec"]["nodeSelector"] == {"a": "b"}

    def try_rollback():
        with contextlib.suppress(CommandError):  # until the API server sees that the binding is gone
            return run_helm("rollback", "1")

    run_command("kubectl", "delete", "validatingadmissionpolicybinding", "pagetide-operator-schema")
    wait_until(try_rollback)
    wait_until(lambda: "nodeSelector" not in namespace.get("llmservice", "chat")["spec"])


def test_namespace_admin_installs_without_cluster_permissions(namespace, operator, bare_cluster):
    grant_permission(namespace, "author", "llmservices", ["get", "create"])
    run_command("kubectl", "apply", "--server-side", "--filename", ROOT / "crds")
    run_command("kubectl", "wait", "crd/llmservices.pagetide.io", "--for=condition=Established")
    assert wait_until(lambda: is_secret_policy_enforced(namespace))
    grant_permission(namespace, "tenant", "*", ["*"])
    operator.apply(build_llmservice("elsewhere"))

    def as_tenant(*arguments):
        return run_helm(*arguments, "--kube-as-user=tenant", namespace=namespace.name)

    single_namespace = "--set=singleNamespace=true,crd.install=false,admissionPolicies.install=false"
    as_tenant("install", CHART, IMAGES, single_namespace, "--wait")
    assert "Succeeded" in as_tenant("test")
    assert "forbidden" not in namespace.kubectl("logs", "deployment/pagetide-operator").lower()
    assert operator.get_status("elsewhere") == {}
    operator.kubectl("delete", "llmservice", "elsewhere")

    namespace.kubectl("delete", "deployment/pagetide-operator", "--cascade=foreground")
    wait_until(lambda: not namespace.list("services"))
    with pytest.raises(CommandError):
        as_tenant("test", "--timeout=4s")
    namespace.kubectl("delete", "pods", "--all", "--now")
