"""How the chart renders its values."""

import json

import pytest
import yaml

from tests.cluster.chart import CHART, FIRST_CHART, render_chart, run_helm
from tests.cluster.kubectl import CommandError, get_names

VERSION = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
IMAGE = {"registry": "registry.example.com:5000/team"}
FIRST_VALUES = [
    {"image": IMAGE},
    {"image": IMAGE | {"tag": 7}, "crd": {"install": False}, "resources": {"limits": {"cpu": 1.5}}},
    {"image": IMAGE | {"tag": "v1"}, "imagePullSecrets": [{"name": "pull"}], "resources": None},
    {"image": IMAGE | {"tag": None, "pullPolicy": "x"}, "crd": {"install": "true"}, "global": {}, "other": 1},
]


def get_pod_spec(manifests):
    (deployment,) = (each for each in manifests if each["kind"] == "Deployment")
    return deployment["spec"]["template"]["spec"]


@pytest.mark.parametrize("values", FIRST_VALUES)
def test_first_chart_values_render_equivalent_operator(values):
    def get_effective_settings(manifests):
        pod = get_pod_spec(manifests)
        (container,) = pod["containers"]
        # Every argument, because values that pin a tag keep running the first operator.
        command = [arg.replace(":0.1.0", f":{VERSION}") for arg in (container["image"], *container["args"])]
        has_crd = any(each["kind"] == "CustomResourceDefinition" for each in manifests)
        return command, container["resources"], pod.get("imagePullSecrets", []), has_crd

    def get_keys(manifests):
        return {(each["kind"], each["metadata"]["name"]) for each in manifests}

    before, after = render_chart(values, chart=FIRST_CHART), render_chart(values)
    assert get_effective_settings(after) == get_effective_settings(before)
    assert get_keys(after) >= get_keys(before)


def test_every_second_chart_value_has_effect():
    stored = yaml.safe_load((FIRST_CHART.parent / "0.2.0/values.yaml").read_text())
    complete = render_chart(stored)
    for name in stored:
        assert render_chart({key: value for key, value in stored.items() if key != name}) != complete, name


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"image": {}}, "Set image.registry"),
        ({"image": {"registry": "https://example.com"}}, "registry"),
        ({"podMonitor": {"enable": True}}, "enable"),
        ({"singleNamespace": "no"}, "singleNamespace"),
        ({"networkPolicy": {"peers": [{"matchLabels": {}}]}}, "matchLabels"),
        ({"prometheusRule": {"enabled": True, "disabled": ["Down"]}}, "no alert is named Down"),
    ],
)
def test_invalid_input_is_rejected_with_field_name(values, expected_message):
    with pytest.raises(CommandError, match=expected_message):
        render_chart(values)


def test_unknown_values_are_named_in_the_notes():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    values |= {"image": IMAGE | {"tags": "v1"}, "podMonitors": {}}
    notes = run_helm("install", CHART, "--dry-run=client", namespace="unused", values=values)
    assert notes.rstrip().endswith("ignored them: image.tags, podMonitors")


def test_options_reach_the_operator():
    peer = {"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}
    placement = {"nodeSelector": {"pool": "system"}, "tolerations": [{"operator": "Exists"}]}
    values = {"defaultCache": {"size": "1Gi"}, "networkPolicy": {"enabled": True, "peers": [peer]}}
    manifests = render_chart(values | placement | {"logFormat": "json", "image": IMAGE | {"tag": 20270101}})
    pod = get_pod_spec(manifests)
    flags = dict(argument.split("=", 1) for argument in pod["containers"][0]["args"][1:])
    assert pod.items() >= placement.items()
    assert flags["--cpu-image"].endswith(":20270101-cpu")
    assert flags["--log-format"] == "json"
    assert json.loads(flags["--default-cache"]) == values["defaultCache"]
    assert json.loads(flags["--network-policy"])[1:] == [peer]
    (policy,) = (each["spec"] for each in manifests if each["kind"] == "NetworkPolicy")
    assert policy["ingress"][0]["from"] == [peer]


def test_alerts_can_be_disabled_and_link_to_runbooks():
    options = {"enabled": True, "disabled": ["PagetidePreempting"], "runbookUrl": "https://example.com/ops"}
    (rule,) = render_chart({"prometheusRule": options}, "PrometheusRule")
    links = {each["alert"]: each["annotations"]["runbook_url"] for each in rule["spec"]["groups"][0]["rules"]}
    assert "PagetidePreempting" not in links
    assert links["PagetideServiceDown"] == "https://example.com/ops#pagetideservicedown"


def test_crd_is_always_installed_with_its_policies():
    policies = render_chart({"admissionPolicies": {"install": False}}, "ValidatingAdmissionPolicy")
    assert get_names(policies) == {"pagetide-operator-schema", "pagetide-operator-secrets"}
