"""How evicted pods, which are not garbage-collected, affect the status and the rollout."""

from datetime import datetime, timedelta

import pytest

from pagetide_operator.api.v1alpha1.spec import RolloutPolicy
from pagetide_operator.api.v1alpha1.status import AutoscalerStatus, RolloutStatus
from pagetide_operator.controllers.llmservice.pods import Pools
from pagetide_operator.controllers.llmservice.rollout import advance_rollout
from pagetide_operator.controllers.llmservice.snapshot import Snapshot
from pagetide_operator.controllers.llmservice.status import build_status
from pagetide_operator.manifests.common import COMPONENT_LABEL
from tests.support.llmservices import (
    build_pod,
)

pytestmark = pytest.mark.unit
NOW = "2030-01-01T12:00:00Z"
NEW = build_pod("new", ready=True)
STARTED = RolloutStatus(revision=2, last_ready=1)
OWNER = {"metadata": {"name": "chat", "namespace": "team", "generation": 3}}
DISK_FULL = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi."
SHUTDOWN = "Pod was terminated in response to imminent node shutdown."
NO_CPU = "Pod was rejected: Node didn't have enough resource: cpu"


def get_past_timestamp(seconds):
    return f"{datetime.fromisoformat(NOW) - timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"


def build_server_pod(created, template="new", **state):
    built = build_pod(template, created=get_past_timestamp(created), **state)
    built["metadata"]["labels"][COMPONENT_LABEL] = "server"
    return built


def build_evicted_pod(created, terminated, template="new"):
    sandbox = {
        "type": "PodReadyToStartContainers",
        "status": "False",
        "lastTransitionTime": get_past_timestamp(terminated),
    }
    status = {"phase": "Failed", "reason": "Evicted", "message": DISK_FULL + " ", "conditions": [sandbox]}
    return build_server_pod(created, template) | {"status": status}


def build_completed_pod(created, terminated, disruption=None):
    """As a real kubelet leaves an evicted server that exits with 0."""
    built = build_evicted_pod(created, terminated)
    conditions = [{"type": "DisruptionTarget", "status": "True", "message": disruption}] if disruption else []
    return built | {
        "status": {"phase": "Succeeded", "conditions": built["status"]["conditions"] + conditions}
    }


def build_rejected_pod(created):
    return build_server_pod(created) | {
        "status": {"phase": "Failed", "reason": "OutOfcpu", "message": NO_CPU}
    }


def build_pools(pods, desired=1):
    deployment = {"metadata": {"generation": 1}, "spec": {"replicas": desired, "template": NEW}}
    return Pools.from_pods(pods, NOW, {"server": deployment})


TWO_EVICTIONS = [build_evicted_pod(700, 400), build_evicted_pod(400, 100)]
OLD = build_server_pod(9000, "old", ready=True)


@pytest.mark.parametrize(
    ("desired", "pods", "expected_reason", "is_rolled_back"),
    [
        pytest.param(
            1, [OLD, build_evicted_pod(400, 100), build_server_pod(100)], "Evicted", False, id="once"
        ),
        pytest.param(1, [OLD, *TWO_EVICTIONS, build_server_pod(100)], "Evicted", True, id="again"),
        pytest.param(
            1,
            [build_completed_pod(600, 300), build_completed_pod(300, 0)],
            "Evicted",
            True,
            id="a clean exit",
        ),
        pytest.param(
            1,
            [OLD, build_evicted_pod(600, 300), build_evicted_pod(300, 0)],
            "Evicted",
            True,
            id="not yet replaced",
        ),
        pytest.param(
            1, [OLD, *map(build_rejected_pod, range(0, 150, 30))], "OutOfcpu", True, id="always rejected"
        ),
        pytest.param(
            1,
            [OLD, build_rejected_pod(301), build_rejected_pod(300), build_server_pod(300)],
            "OutOfcpu",
            False,
            id="brief node pressure",
        ),
        pytest.param(
            2,
            [OLD, *TWO_EVICTIONS, build_server_pod(100, ready=True), build_server_pod(50)],
            None,
            False,
            id="a newer pod is ready",
        ),
        pytest.param(
            1, [OLD, *TWO_EVICTIONS, build_server_pod(10)], None, False, id="before scaling to zero"
        ),
        pytest.param(0, [build_evicted_pod(600, 300), build_evicted_pod(300, 0)], None, False, id="at zero"),
        pytest.param(
            2,
            [build_server_pod(900, ready=True), build_evicted_pod(800, 9), build_server_pod(9)],
            None,
            False,
            id="one that served",
        ),
        pytest.param(
            1,
            [OLD, build_evicted_pod(400, 100, "old"), build_server_pod(100)],
            None,
            False,
            id="another revision's",
        ),
        pytest.param(
            1, [build_completed_pod(400, 100, SHUTDOWN), build_server_pod(100)], None, False, id="a shutdown"
        ),
    ],
)
def test_evictions_are_reported_only_while_they_block_replicas(
    desired, pods, expected_reason, is_rolled_back
):
    pools = build_pools(pods, desired)
    up_to_date = build_status(Snapshot(OWNER, pools), AutoscalerStatus(), NOW).conditions[1]
    assert up_to_date.reason == (expected_reason or "Progressing")
    failure = advance_rollout(STARTED, [pools.servers], {"server"}, set(), RolloutPolicy(), NOW).failure
    assert failure == (f"{expected_reason}: {up_to_date.message}" if is_rolled_back else None)


@pytest.mark.parametrize(
    ("terminated", "expected_message"),
    [
        (build_evicted_pod(9, 0), DISK_FULL),
        (build_rejected_pod(0), NO_CPU),
        (build_completed_pod(9, 0, "The node was low on resource: memory."), "low on resource: memory"),
        (build_completed_pod(9, 0), "probably for exceeding its ephemeral-storage limit"),
    ],
)
def test_status_includes_kubelet_eviction_message(terminated, expected_message):
    assert (
        expected_message
        in build_status(Snapshot(OWNER, build_pools([terminated])), AutoscalerStatus(), NOW)
        .conditions[0]
        .message
    )
