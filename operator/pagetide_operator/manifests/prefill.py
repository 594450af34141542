"""The prefill pool's pod template, and the Services for its discovery."""

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.manifests import common, server
from pagetide_operator.settings import Settings

ROLE = "prefill"


def build_template(owner: Object, spec: Spec, settings: Settings, annotations: dict[str, str]) -> Object:
    """A prefill server never decodes, so it needs no speculative decoding."""
    assert spec.prefill
    overrides = {
        "engine": spec.engine.model_copy(update={"speculative": None}),
        "resources": spec.prefill.resources or spec.resources,
        "node_selector": spec.prefill.node_selector or spec.node_selector,
    }
    return server.with_behind_router(
        server.build_template(owner, spec.model_copy(update=overrides), settings, annotations, ROLE), True
    )


def build_dependencies(owner: Object) -> list[Object]:
    """Build the objects that must exist before any pod trusts their DNS names."""
    # Publish a pod before it is ready, so that DNS caches have its address by then.
    peer_service = {"clusterIP": "None", "publishNotReadyAddresses": True}
    # Peers resolve it in the family of status.podIP, which need not be the Services' default family.
    peer_service["ipFamilyPolicy"] = "PreferDualStack"
    return [
        common.build_service(
            owner, common.get_selector(owner, ROLE), common.get_deployment_suffix(ROLE), clusterIP="None"
        ),
        common.build_service(owner, server.get_peer_selector(owner), server.PEERS_SUFFIX, **peer_service),
        common.build_disruption_budget(owner, ROLE, common.get_deployment_suffix(ROLE)),
    ]
