import re
import tomllib
from pathlib import Path

import pytest
import yaml

import pagetide_operator.codegen.crd
import pagetide_operator.codegen.reference

pytestmark = pytest.mark.unit
ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("directory", ["crds", "charts/pagetide/files"])
def test_committed_crd_is_current(directory):
    committed = yaml.safe_load((ROOT / directory / "llmservices.yaml").read_text())
    assert committed == pagetide_operator.codegen.crd.build_crd(), "run `make crds`"


def test_reference_page_is_current():
    page = (ROOT / "docs/llmservice.md").read_text()
    assert page == pagetide_operator.codegen.reference.render_page(), (
        "run the command in the page's first line"
    )


def test_kubectl_explain_describes_every_field():
    def list_undescribed_fields(schema):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            if not field.get("description"):
                yield name
            yield from list_undescribed_fields(field)

    (version,) = pagetide_operator.codegen.crd.build_crd()["spec"]["versions"]
    assert list(list_undescribed_fields(version["schema"]["openAPIV3Schema"])) == []


def test_crd_patterns_use_no_unicode_dependent_classes():
    """These classes are ASCII in Go and Unicode in pydantic, which would reject a pasted no-break space."""
    patterns = re.findall(r"pattern: (.*)", pagetide_operator.codegen.crd.render_crd())
    assert patterns and not [each for each in patterns if re.search(r"\\[sdwb]", each, re.IGNORECASE)]


def test_chart_app_version_matches_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    chart = yaml.safe_load((ROOT / "charts/pagetide/Chart.yaml").read_text())
    assert chart["appVersion"] == project["version"]
