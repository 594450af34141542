import pytest

from pagetide_operator.api.v1alpha1.status import AutoscalerStatus, RolloutStatus, ScaleEvent
from pagetide_operator.controllers.llmservice.pod_errors import (
    ConditionReason,
    get_pod_error,
    is_persistently_failing,
)
from pagetide_operator.controllers.llmservice.pods import Pool, Pools
from pagetide_operator.controllers.llmservice.routing import Routing
from pagetide_operator.controllers.llmservice.snapshot import Snapshot
from pagetide_operator.controllers.llmservice.status import build_status

pytestmark = pytest.mark.unit
OWNER = {"metadata": {"name": "chat", "namespace": "team", "generation": 3}}
NEW = {"metadata": {}}
READY = NEW | {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
EARLIER, NOW = "2030-01-01T00:00:00Z", "2030-01-02T00:00:00Z"
CRASH = {"terminated": {"exitCode": 1}}
# As servers of 0.3.0 log them. tests/protocol/test_exit_reasons.py covers reason codes.
RANK_KILLED, RANK_EXITED, ENGINE_EXITED = (
    f"2030-01-01 00:00:00,000 ERROR {message}."
    for message in (
        "Rank 1 was killed (often for lack of memory)",
        "Rank 1 exited with status 1",
        "The engine exited with status 1",
    )
)


def build_deployment(desired=1, **status):
    counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), desired)
    status = counts | {"observedGeneration": 7} | status
    return {"metadata": {"generation": 7}, "spec": {"replicas": desired, "template": NEW}, "status": status}


def build_unready_pod(**container):
    return NEW | {"status": {"containerStatuses": [{"name": "server", "image": "mine"} | container]}}


def build_crashed_pod(*log):
    return build_unready_pod(state={"terminated": {"exitCode": 1, "message": "\n".join(log) + "\n"}})


def build_unrouted_pools(server_deployment, servers):
    return Pools(Pool("server", servers, [], server_deployment))


def build_routed_snapshot(desired, servers, routers=(READY, READY), owner=OWNER):
    server_deployment = build_deployment(desired, readyReplicas=servers.count(READY))
    router = build_deployment(2, readyReplicas=routers.count(READY))
    pools = Pools(Pool("server", servers, [], server_deployment), Pool("router", list(routers), [], router))
    return Snapshot(owner, pools, routing=Routing(True, True, True))


def list_reasons(snapshot):
    return [
        (each.status, each.reason) for each in build_status(snapshot, AutoscalerStatus(), NOW).conditions[:2]
    ]


def test_status_of_rolled_out_service():
    snapshot = Snapshot(OWNER, build_unrouted_pools(build_deployment(2), [READY, READY]))
    status = build_status(snapshot, AutoscalerStatus(), NOW)
    assert (status.url, status.ready_replicas) == ("http://chat.team.svc:8000/v1", 2)
    assert {each.observed_generation for each in status.conditions} == {3}
    assert list_reasons(snapshot) == [("True", "Serving"), ("True", "RolledOut")]


@pytest.mark.parametrize("lag", [{"observedGeneration": 6}, {"updatedReplicas": 0}, {"replicas": 2}])
def test_old_replicas_are_ready_but_not_up_to_date(lag):
    assert list_reasons(Snapshot(OWNER, build_unrouted_pools(build_deployment(**lag), [READY]))) == [
        ("True", "Serving"),
        ("False", "Progressing"),
    ]


def test_rejected_edit_leaves_service_ready():
    snapshot = Snapshot(
        OWNER, build_unrouted_pools(build_deployment(), [READY]), ConditionReason("Refused", "no")
    )
    assert list_reasons(snapshot) == [("True", "Serving"), ("False", "Refused")]


@pytest.mark.parametrize(
    ("pod", "reason", "message"),
    [
        (NEW, "Starting", "0 of 1 servers are ready"),
        (build_unready_pod(state={"waiting": {"reason": "ContainerCreating"}}), "Starting", "0 of 1"),
        (
            build_unready_pod(state={"waiting": {"reason": "ErrImagePull", "message": "denied"}}),
            "ImagePullFailed",
            "The image mine",
        ),
        (
            build_unready_pod(lastState={"terminated": {"exitCode": 1, "message": "a\nGated.\n"}}),
            "ServerFailed",
            "Gated.",
        ),
        (build_crashed_pod(RANK_KILLED, ENGINE_EXITED), "OutOfMemory", "Rank 1 was killed"),
        (
            build_crashed_pod(
                "  File x", "torch.OutOfMemoryError: CUDA out of memory.", RANK_EXITED, ENGINE_EXITED
            ),
            "OutOfMemory",
            "torch.OutOfMemoryError: CUDA out of memory. / Rank 1 exited with status 1",
        ),
        (build_crashed_pod(ENGINE_EXITED), "ServerFailed", "The engine exited with status 1."),
        (
            build_unready_pod(state={"terminated": {"exitCode": 3}}),
            "ServerFailed",
            "The server exited with code 3",
        ),
        (
            build_unready_pod(state={"terminated": {"exitCode": 139, "message": "Serving"}}),
            "ServerFailed",
            "The server was terminated by signal 11",
        ),
        (
            build_unready_pod(state={"terminated": {"exitCode": 137, "reason": "OOMKilled"}}),
            "OutOfMemory",
            "The server",
        ),
    ],
)
def test_status_reports_pod_error(pod, reason, message):
    ready, *_ = build_status(
        Snapshot(OWNER, build_unrouted_pools(build_deployment(readyReplicas=0), [pod])),
        AutoscalerStatus(),
        NOW,
    ).conditions
    assert (ready.status, ready.reason) == ("False", reason)
    assert ready.message.startswith(message)


def test_scheduler_message_suffix_is_removed():
    detail = '0/1 nodes are available: persistentvolumeclaim "c" not found.'
    for rest in " not found", " preemption: 0/1 nodes are available.":
        pod = {
            "status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": detail + rest}]}
        }
        assert get_pod_error("server", pod) == (
            "VolumeMissing",
            f"A PersistentVolumeClaim is missing or unbound: {detail}",
        )


def test_status_is_stable_until_cluster_changes():
    first = build_status(
        Snapshot(OWNER, build_unrouted_pools(build_deployment(), [READY])),
        AutoscalerStatus(last_scale=ScaleEvent(time=EARLIER, reason="why"), startup_seconds=3),
        EARLIER,
    )
    owner = OWNER | {"status": first.to_object()}
    assert (
        build_status(
            Snapshot(owner, build_unrouted_pools(build_deployment(), [READY])), AutoscalerStatus(), NOW
        )
        == first
    )

    growing = build_status(
        Snapshot(owner, build_unrouted_pools(build_deployment(2, readyReplicas=1), [READY])),
        AutoscalerStatus(),
        NOW,
    )
    assert [each.last_transition_time for each in growing.conditions] == [EARLIER, NOW, EARLIER]


def test_service_is_ready_at_zero_and_during_cold_start_unless_it_fails():
    at_zero = build_routed_snapshot(0, [])
    assert list_reasons(at_zero) == [("True", "ScaledToZero"), ("True", "RolledOut")]
    owner = OWNER | {"status": build_status(at_zero, AutoscalerStatus(), NOW).to_object()}
    assert list_reasons(build_routed_snapshot(1, [NEW], owner=owner)) == [
        ("True", "Waking"),
        ("False", "Progressing"),
    ]
    crashed = build_unready_pod(state={"terminated": {"exitCode": 1}})
    assert list_reasons(build_routed_snapshot(1, [crashed], owner=owner))[0] == ("False", "ServerFailed")
    assert list_reasons(build_routed_snapshot(1, [NEW]))[0] == ("False", "Starting")


def test_failure_persists_at_zero_until_next_start_or_edit():
    def store_status(snapshot):
        return OWNER | {"status": build_status(snapshot, AutoscalerStatus(), NOW).to_object()}

    owner = store_status(build_routed_snapshot(1, [build_crashed_pod("It is gated.")]))
    for _ in range(2):
        owner = store_status(build_routed_snapshot(0, [], owner=owner))
        ready = owner["status"]["conditions"][0]
        assert (ready["status"], ready["reason"]) == ("False", "AsleepAfterFailure")
        assert ready["message"] == "The next request retries. ModelGated: It is gated."
    assert list_reasons(build_routed_snapshot(1, [NEW], owner=owner))[0] == ("False", "Starting")
    edited = owner | {"metadata": OWNER["metadata"] | {"generation": 4}}
    routers_failed = store_status(build_routed_snapshot(0, [], [build_crashed_pod("No.")]))
    for fixed in edited, routers_failed:
        assert list_reasons(build_routed_snapshot(0, [], owner=fixed))[0] == ("True", "ScaledToZero")


@pytest.mark.parametrize(
    ("container", "fails"),
    [
        pytest.param({"state": {"waiting": {"reason": "ContainerCreating"}}}, False, id="a slow pull"),
        pytest.param({"state": {"waiting": {"reason": "ImagePullBackOff"}}}, True, id="no image"),
        pytest.param({"state": {"running": {}}, "lastState": CRASH, "restartCount": 1}, False, id="a retry"),
        pytest.param(
            {"state": {"running": {}}, "lastState": CRASH, "restartCount": 2}, True, id="a crash loop"
        ),
    ],
)
def test_is_persistently_failing_ignores_slow_pull_and_first_retry(container, fails):
    assert (
        is_persistently_failing("server", build_unready_pod(**container) | {"spec": {"nodeName": "a"}})
        == fails
    )


def test_ready_requires_one_router_and_up_to_date_requires_all():
    crashed = build_unready_pod(state={"terminated": {"exitCode": 1}})
    assert list_reasons(build_routed_snapshot(1, [READY], [READY, crashed])) == [
        ("True", "Serving"),
        ("False", "RouterFailed"),
    ]
    for servers in ([], [READY]):
        assert list_reasons(build_routed_snapshot(len(servers), servers, [crashed]))[0] == (
            "False",
            "RouterFailed",
        )


def test_toggling_router_is_progressing():
    snapshot = Snapshot(
        OWNER, build_unrouted_pools(build_deployment(), [READY]), routing=Routing(behind_router=True)
    )
    assert list_reasons(snapshot) == [("True", "Serving"), ("False", "Progressing")]


def test_rolled_back_service_is_ready_but_not_up_to_date():
    snapshot = Snapshot(
        OWNER,
        build_unrouted_pools(build_deployment(), [READY]),
        rollout=RolloutStatus(revision=2, last_ready=1, failure="why"),
    )
    assert list_reasons(snapshot) == [("True", "Serving"), ("False", "RolledBack")]


def test_status_reports_replica_blocked_by_single_node_claim():
    first = build_unready_pod(state={"running": {}}) | {"spec": {"nodeName": "a"}}
    first["status"] |= READY["status"]
    for node, reason in (("a", "Progressing"), ("b", "VolumeNotShared")):
        second = build_unready_pod(state={"waiting": {"reason": "ContainerCreating"}}) | {
            "spec": {"nodeName": node}
        }
        snapshot = Snapshot(
            OWNER,
            build_unrouted_pools(build_deployment(2, readyReplicas=1), [first, second]),
            single_node_claims=["c"],
        )
        assert list_reasons(snapshot) == [("True", "Serving"), ("False", reason)]
