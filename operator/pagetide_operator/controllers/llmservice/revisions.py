"""A revision is a spec and the pod templates built from it, stored in a ControllerRevision.

Pods run from the stored templates. So an operator upgrade, with other images or builders, replaces no pod
until the spec changes, and the last ready templates survive an operator restart.
"""

from typing import Self

from pagetide_operator.api.v1alpha1.schema import Object, Schema
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.manifests import common, prefill, router, server
from pagetide_operator.settings import Settings

KIND = "ControllerRevision"
TEMPLATE_BUILDERS = {
    "server": server.build_template,
    "router": router.build_template,
    prefill.ROLE: prefill.build_template,
}


class Revision(Schema):
    """The field names are the stored format."""

    number: int
    spec: Spec
    restart: str | None = None  # The LLMService's restart annotation.
    templates: dict[str, Object]  # By role.

    @classmethod
    def from_manifest(cls, manifest: Object) -> Self:
        return cls.model_validate(manifest["data"])

    def build_manifest(self, owner: Object) -> Object:
        return common.build_child(
            owner, "apps/v1", KIND, f"-{self.number}", revision=self.number, data=self.to_object()
        )


def get_desired_revision(owner: Object, spec: Spec, settings: Settings, latest: Revision | None) -> Revision:
    """Return `latest`, or a new revision if the spec has changed in a way that affects a pod template."""
    restart = owner["metadata"].get("annotations", {}).get(common.RESTART_ANNOTATION)
    restart = restart or (latest.restart if latest else None)
    if latest and (latest.spec, latest.restart) == (spec, restart):
        return latest
    templates = _build_templates(owner, spec, settings, restart)
    if latest and templates == _build_templates(owner, latest.spec, settings, latest.restart):
        return latest
    return Revision(
        number=latest.number + 1 if latest else 1, spec=spec, restart=restart, templates=templates
    )


def adopt_templates(revision: Revision, deployments: dict[str, Object]) -> Revision:
    """Take the templates of Deployments that match the spec but predate ControllerRevisions."""
    running = {role: deployment["spec"]["template"] for role, deployment in deployments.items()}
    return revision.model_copy(update={"templates": revision.templates | running})


def _build_templates(owner: Object, spec: Spec, settings: Settings, restart: str | None) -> dict[str, Object]:
    annotations = {common.RESTART_ANNOTATION: restart} if restart else {}
    roles = [role for role in TEMPLATE_BUILDERS if spec.prefill or role != prefill.ROLE]
    return {role: TEMPLATE_BUILDERS[role](owner, spec, settings, annotations) for role in roles}
