"""The API server and Helm accept the manual's YAML and `helm` examples."""

from tests.cluster.chart import CHART, render_chart, run_helm
from tests.cluster.kubectl import OPERATOR_NAMESPACE, build_llmservice, run_command
from tests.support.manual import find_commands, find_yaml_examples

# This cluster lacks the Prometheus Operator's kinds.
UNMONITORED = "--set=podMonitor.enabled=false,prometheusRule.enabled=false"


def assert_no_warning(output):
    """The chart cannot reject an unknown key at the top level, so its notes warn of one."""
    assert "WARNING" not in output.partition("NOTES:")[2]


def test_llmservices_are_admitted(namespace):
    for example in find_yaml_examples("service"):
        namespace.apply(
            example if "kind" in example else build_llmservice(**example["spec"]), "--dry-run=server"
        )


def test_documented_values_render_valid_objects(operator):
    for example in find_yaml_examples("values"):
        values = {"image": {"registry": "localhost"}} | example
        assert_no_warning(run_helm("upgrade", CHART, "--dry-run=client", UNMONITORED, values=values))
        items = [each for each in render_chart(values) if "monitoring.coreos.com" not in each["apiVersion"]]
        operator.apply({"apiVersion": "v1", "kind": "List", "items": items}, "--dry-run=server")


def test_helm_commands_are_accepted(operator):
    dry_run_flags = {
        "install": ["--dry-run=client"],
        "upgrade": ["--dry-run=client", f"--namespace={OPERATOR_NAMESPACE}"],
        "test": ["--help"],  # it has no dry run, and test_chart.py runs it
    }
    for arguments in find_commands("helm"):
        assert_no_warning(run_command("helm", *arguments, *dry_run_flags[arguments[0]]))
