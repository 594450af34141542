"""The chart's files agree with their sources and with the manual. tests/cluster runs the chart itself."""

import json
import re
from pathlib import Path

import pytest
import yaml

from dashboards.__main__ import OUTPUT_DIRECTORY, render_files
from pagetide_operator.codegen import crd, schema_policy, secret_policy

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/pagetide"
OPERATIONS_PAGE = (ROOT / "docs/operations.md").read_text()


def test_committed_dashboards_are_current():
    assert {path.name: path.read_text() for path in OUTPUT_DIRECTORY.iterdir()} == render_files(), (
        "run `make dashboards`"
    )


@pytest.mark.parametrize("directory", [ROOT / "crds", CHART / "files"])
def test_committed_policies_are_current(directory):
    assert (directory / "schema-policy.yaml").read_text() == schema_policy.render_policy(), "run `make crds`"
    assert (directory / "secret-policy.yaml").read_text() == secret_policy.render_policy(), "run `make crds`"


def list_field_paths(schema, path):
    """The path of each field. A list is followed into its items."""
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}"
        yield from list_field_paths(field, f"{path}.{name}")


def test_secret_policy_checks_every_field_that_can_reach_a_secret():
    (version,) = crd.build_crd()["spec"]["versions"]
    spec = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    sensitive = re.compile(r"(?i)(secret|serviceAccount|claim)\w*$|[.](env|envFrom|labels|annotations)$")
    paths = set(filter(sensitive.search, list_field_paths(spec, "object.spec")))
    (policy, _) = secret_policy.build_policy()
    # It reads the items of `env` as `each`, and a field that may be absent with `.?`.
    read = json.dumps(policy).replace(".?", ".").replace("each.", "object.spec.env.")
    assert "object.spec.apiKeySecretRef" in paths
    assert {path for path in paths if path not in read} == set()


def test_every_alert_has_a_runbook_entry_and_a_case_that_fires_it():
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    alerts = {rule["alert"] for rule in group["rules"]}
    assert set(re.findall(r"^### (Pagetide\w+)$", OPERATIONS_PAGE, re.MULTILINE)) == alerts
    cases = yaml.safe_load((ROOT / "tests/chart/alerts.test.yaml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == alerts


def test_every_value_has_default_schema_and_documentation():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    assert defaults.keys() == schema.keys()
    for name, default in defaults.items():
        keys = schema[name].get("properties", {}) if default else {}
        assert not keys or keys.keys() == default.keys()
        for path in [f"{name}.{key}" for key in keys] or [name]:
            assert f"`{path}`" in OPERATIONS_PAGE
