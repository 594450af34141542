import pytest

from pagetide_operator.api.v1alpha1.spec import RolloutPolicy
from pagetide_operator.api.v1alpha1.status import RolloutStatus
from pagetide_operator.controllers.llmservice.pods import Pool
from pagetide_operator.controllers.llmservice.rollout import advance_rollout, get_max_unavailable
from tests.support.llmservices import (
    build_pod,
)

pytestmark = pytest.mark.unit
HOURS_AGO, ONE_MINUTE_AGO, NOW = (f"2030-01-01T{time}:00Z" for time in ("01:00", "11:59", "12:00"))
STARTED = RolloutStatus(revision=2, last_ready=1)
IN_PLACE = RolloutStatus(revision=2, last_ready=1, in_place={"server": 1})
CRASH = {"terminated": {"exitCode": 1, "message": "Broken."}}


OLD, NEW, STARTING = build_pod("old", ready=True), build_pod("new", ready=True), build_pod("new")
NO_GPU = build_pod("new", scheduling_error="1 Insufficient nvidia.com/gpu.")
CRASHING = {"state": {"waiting": {}}, "lastState": CRASH, "restartCount": 1}


def build_pool(pods, desired=2):
    return Pool("server", pods, [], {"spec": {"replicas": desired, "template": NEW}})


def get_next_status(rollout, pods, *, desired=2, draining=(), changed=("server",), **policy):
    return advance_rollout(
        rollout, [build_pool(pods, desired)], set(changed), set(draining), RolloutPolicy(**policy), NOW
    )


@pytest.mark.parametrize(
    ("pods", "options", "unavailable"),
    [
        pytest.param([OLD, OLD, STARTING], {}, 0, id="surge with capacity"),
        pytest.param([OLD, OLD, NO_GPU], {}, 1, id="no free GPU"),
        pytest.param([OLD, OLD, NO_GPU], {"replace_in_place": False}, 0, id="replaceInPlace is false"),
        pytest.param([OLD, NEW, NO_GPU], {"draining": ["server"]}, 0, id="a draining pod will free capacity"),
        pytest.param([OLD, OLD, STARTING, NO_GPU], {}, 0, id="a starting pod will free capacity"),
        pytest.param(
            [OLD, OLD, build_pod("new", scheduling_error="didn't match selector")],
            {},
            0,
            id="not a capacity error",
        ),
        pytest.param([NEW, NO_GPU], {}, 0, id="a scale-up is no rollout"),
        pytest.param(
            [OLD, OLD, NO_GPU], {"desired": 5}, 4, id="fewer GPUs than replicas: still one at a time"
        ),
        pytest.param([OLD, build_pod("old"), NO_GPU], {}, 1, id="an unready pod is deleted first"),
    ],
)
def test_max_unavailable_is_zero_unless_capacity_is_lacking(pods, options, unavailable):
    rollout = get_next_status(STARTED, pods, **options)
    assert (get_max_unavailable(rollout, build_pool(pods, options.get("desired", 2))), rollout.failure) == (
        unavailable,
        None,
    )


@pytest.mark.parametrize(
    ("rollout", "pods", "options", "failure"),
    [
        pytest.param(
            STARTED, [OLD, build_pod("new", **CRASHING)], {}, "ServerFailed: Broken.", id="it crashes"
        ),
        pytest.param(
            STARTED,
            [OLD, build_pod("new", created=ONE_MINUTE_AGO, **CRASHING)],
            {},
            None,
            id="before rollbackAfterSeconds",
        ),
        pytest.param(STARTED, [OLD, build_pod("new", state=CRASH)], {}, None, id="one crash"),
        pytest.param(STARTED, [OLD, build_pod("new", lastState=CRASH)], {}, None, id="a retry is running"),
        pytest.param(
            STARTED, [OLD, build_pod("new", created=HOURS_AGO)], {}, "TimedOut", id="it never gets ready"
        ),
        pytest.param(STARTED, [build_pod("old", **CRASHING), STARTING], {}, None, id="an old pod crashes"),
        pytest.param(STARTED, [NO_GPU], {}, None, id="a cold start finds no GPU"),
        pytest.param(
            STARTED, [build_pod("new", **CRASHING)], {"changed": []}, None, id="another pool changed"
        ),
        pytest.param(
            RolloutStatus(revision=1), [build_pod("new", **CRASHING)], {}, None, id="no last ready revision"
        ),
        pytest.param(IN_PLACE, [OLD, NO_GPU], {}, "NoGPUFree", id="the freed GPU went elsewhere"),
        pytest.param(IN_PLACE, [OLD, NO_GPU], {"draining": ["server"]}, None, id="it is not yet free"),
    ],
)
def test_revision_is_rolled_back_only_on_failure(rollout, pods, options, failure):
    result = get_next_status(rollout, pods, **options)
    assert result.active_revision == (1 if failure else rollout.revision)
    assert result.failure.startswith(failure) if failure else result.failure is None


def test_revision_is_last_ready_when_ready_with_no_outdated_pods():
    assert get_next_status(IN_PLACE, [OLD, NEW]) == IN_PLACE
    assert get_next_status(STARTED, [], desired=0) == STARTED
    assert get_next_status(IN_PLACE, [NEW, STARTING]) == RolloutStatus(revision=2, last_ready=2)
    failed = RolloutStatus(revision=2, last_ready=1, failure="why")
    assert get_next_status(failed, [NEW, NEW]) == failed
