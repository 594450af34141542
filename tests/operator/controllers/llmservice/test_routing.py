import pytest

from pagetide_operator.controllers.llmservice.pods import Pools
from pagetide_operator.controllers.llmservice.routing import get_next_routing
from pagetide_operator.manifests.common import BEHIND_ROUTER, COMPONENT_LABEL

pytestmark = pytest.mark.unit
EARLIER, NOW, LATER = (f"2030-01-0{day}T00:00:00Z" for day in (1, 2, 3))


def build_pod(component, labels=(), ready=True, **metadata):
    return {
        "metadata": {"labels": {COMPONENT_LABEL: component, **dict(labels)}, **metadata},
        "status": {
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [{"name": component, "started": ready}],
        },
    }


UNROUTED, BEHIND, ROUTER = build_pod("server"), build_pod("server", BEHIND_ROUTER), build_pod("router")


@pytest.mark.parametrize(
    ("enabled", "pods", "routed", "behind_router"),
    [
        pytest.param(True, [], True, True, id="a new service"),
        pytest.param(
            True, [UNROUTED, build_pod("router", ready=False)], False, False, id="on: no router runs yet"
        ),
        pytest.param(True, [UNROUTED, BEHIND, ROUTER], False, True, id="on: the servers roll"),
        pytest.param(
            True, [build_pod("server", deletionTimestamp=LATER), BEHIND, ROUTER], True, True, id="on"
        ),
        pytest.param(True, [BEHIND], True, True, id="lost routers do not expose the servers"),
        pytest.param(False, [ROUTER], True, True, id="off: at zero, the routers stay for now"),
        pytest.param(False, [BEHIND, ROUTER], False, True, id="off: the Service switches first"),
        pytest.param(
            False, [BEHIND, build_pod("router", deletionTimestamp=LATER)], False, True, id="off: draining"
        ),
        pytest.param(
            False, [BEHIND, build_pod("router", deletionTimestamp=EARLIER)], False, False, id="a lost node"
        ),
        pytest.param(False, [BEHIND], False, False, id="off"),
    ],
)
def test_get_next_routing_keeps_service_available(enabled, pods, routed, behind_router):
    step = get_next_routing(enabled, Pools.from_pods(pods, NOW, {}))
    assert (step.routed, step.behind_router) == (routed, behind_router)
