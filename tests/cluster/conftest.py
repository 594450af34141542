import itertools
import os
from pathlib import Path

import pytest

from tests.cluster.chart import CHART_SELECTOR, run_helm
from tests.cluster.kubectl import OPERATOR_NAMESPACE, create_restricted_namespace, install_chart, run_command

_numbers = itertools.count()


def pytest_configure(config):
    config.addinivalue_line("markers", "networking: also runs on an IPv6-only cluster")


@pytest.fixture(scope="session")
def operator():
    if "PAGETIDE_TEST_KUBECONFIG" not in os.environ:
        pytest.fail("These tests need their own cluster: run `make test-cluster`.", pytrace=False)
    namespace = create_restricted_namespace(OPERATOR_NAMESPACE)
    try:
        install_chart()
    except Exception:
        print(namespace.describe())
        raise
    return namespace


@pytest.fixture
def namespace(operator, request):
    namespace = create_restricted_namespace(f"test-{next(_numbers)}")
    failures = request.session.testsfailed
    yield namespace
    if request.session.testsfailed > failures:
        print(namespace.describe(), operator.kubectl("logs", "deployment/pagetide-operator", "--tail=40"))
    namespace.kubectl("delete", "llmservices,deployments", "--all", "--wait=false")
    # Whatever a test did, the operator neither crashed nor lacked a permission.
    (pod,) = operator.list_pods("operator")
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
    log = operator.kubectl("logs", pod["metadata"]["name"])
    assert "Traceback" not in log
    assert "forbidden: User" not in log


@pytest.fixture
def bare_cluster(namespace):
    """Removes the chart and the CRD for the test, and reinstalls them afterwards."""

    def remove_everything():
        for release_namespace in OPERATOR_NAMESPACE, namespace.name:
            run_helm("uninstall", "--ignore-not-found", namespace=release_namespace)
        run_command("kubectl", "delete", "crd", "llmservices.pagetide.io")
        policies = "validatingadmissionpolicies,validatingadmissionpolicybindings"
        run_command("kubectl", "delete", policies, CHART_SELECTOR)

    remove_everything()
    yield
    remove_everything()
    install_chart()


@pytest.fixture
def cordoned_node(namespace):
    """For tests whose pods need not run."""
    namespace.kubectl("cordon", "node")
    yield
    namespace.kubectl("delete", "llmservices,deployments,replicasets,pods", "--all", "--wait=false")
    namespace.kubectl("uncordon", "node")


@pytest.fixture
def models():
    return Path(os.environ["PAGETIDE_TEST_MODELS"])


@pytest.fixture
def claim(namespace):
    namespace.create_models_claim()
