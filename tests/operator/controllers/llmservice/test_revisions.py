from dataclasses import replace

import pytest

from pagetide_operator.controllers.llmservice import commit_pinning
from pagetide_operator.controllers.llmservice.revisions import Revision, adopt_templates, get_desired_revision
from pagetide_operator.manifests import server
from pagetide_operator.manifests.common import RESTART_ANNOTATION
from tests.support.llmservices import (
    OWNER,
    SETTINGS,
    build_spec,
)

pytestmark = pytest.mark.unit
UPGRADED = replace(SETTINGS, cuda_image="new", router_image="new")
FIRST = Revision.from_manifest(
    get_desired_revision(OWNER, build_spec({}), SETTINGS, None).build_manifest(OWNER)
)


def list_images(revision):
    return [template["spec"]["containers"][0]["image"] for template in revision.templates.values()]


def test_new_images_apply_only_after_template_change():
    unrelated = {
        "autoscaling": {"maxReplicas": 2},
        "router": {"replicas": 1},
        "service": {"type": "NodePort"},
    }
    assert get_desired_revision(OWNER, build_spec(unrelated), UPGRADED, FIRST) is FIRST
    edited = get_desired_revision(OWNER, build_spec({"engine": {"maxNumSeqs": 1}}), UPGRADED, FIRST)
    assert (edited.number, list_images(edited)) == (2, ["new", "new"])


def test_restart_annotation_creates_one_revision():
    annotated = {"metadata": OWNER["metadata"] | {"annotations": {RESTART_ANNOTATION: "now"}}}
    second = get_desired_revision(annotated, build_spec({}), SETTINGS, FIRST)
    assert all(second.templates[role] != template for role, template in FIRST.templates.items())
    for owner in (annotated, OWNER):
        assert get_desired_revision(owner, build_spec({}), SETTINGS, second) is second


def test_templates_that_predate_revisions_are_adopted():
    container = {"image": "old", "args": ["serve", "--behind-router"]}
    running = {
        "metadata": {"labels": {"pagetide.io/behind-router": "true"}},
        "spec": {"containers": [container]},
    }
    adopted = adopt_templates(FIRST, {"server": {"spec": {"template": running}}})
    kept = get_desired_revision(OWNER, build_spec({}), UPGRADED, adopted)
    assert server.with_behind_router(kept.templates["server"], True) == running


def test_select_commits_keeps_only_those_that_revisions_need():
    recorded = {"org/model@main": "a" * 40, "org/gone@main": "b" * 40}
    specs = [
        build_spec({}),
        build_spec({"model": {"name": "m", "revision": "c" * 40}}),
        build_spec({"model": {"name": "new"}}),
    ]
    assert commit_pinning.select_commits(recorded, specs) == {
        "org/model@main": "a" * 40,
        "m@" + "c" * 40: "c" * 40,
    }
