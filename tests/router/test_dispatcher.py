"""The dispatch policy, with no I/O."""

import random
from copy import replace

import pytest

from pagetide.protocol.engine import StepCost
from pagetide.protocol.prefix_index import hash_prompt
from pagetide.protocol.router import ReplicaLoad, get_waiting_token_limit
from pagetide.router.dispatcher import (
    MAX_SKIPS,
    MAX_WAIT_FACTOR,
    Dispatcher,
    QueuedRequest,
    Replica,
    Reservations,
)
from tests.protocol.test_prefix_index import generate_text

pytestmark = pytest.mark.unit

IDLE = ReplicaLoad(num_sequences=0, free_sequences=100, free_tokens=10**6, cache_capacity_tokens=10**6)
FULL = replace(IDLE, free_sequences=0)
ONE_FREE_SLOT = replace(IDLE, free_sequences=1)


def create_dispatcher(*loads):
    dispatcher = Dispatcher(target_ttft=5)
    dispatcher.replicas += [Replica(load) for load in loads]
    return dispatcher, *dispatcher.replicas


def assign_requests(dispatcher, *requests, now=0):
    for request in requests:
        dispatcher.add_request(request)
    assignments = {}
    for request, replica in dispatcher.assign_requests(now):
        assignments[request] = replica
        # The replica's next load report would do this.
        replica.prefix_index.add(request.prefix_hashes, replica.load.cache_capacity_tokens)
    return assignments


def create_request(*prompt_parts):
    return QueuedRequest(prefix_hashes=hash_prompt(b"".join(prompt_parts)))


def test_queue_orders_by_priority_then_arrival_and_a_retry_keeps_its_position():
    dispatcher, replica = create_dispatcher(ONE_FREE_SLOT)
    first, second, low_priority, high_priority = (QueuedRequest(priority) for priority in (0, 0, 1, -1))
    assert list(assign_requests(dispatcher, first)) == [first]
    assert not assign_requests(dispatcher, low_priority, second, high_priority)
    replica.load = IDLE
    assert list(assign_requests(dispatcher, first)) == [high_priority, first, second, low_priority]


def test_reservations_consume_capacity():
    dispatcher, _ = create_dispatcher(replace(IDLE, free_sequences=3))
    assert len(assign_requests(dispatcher, *(QueuedRequest(num_sequences=n) for n in (2, 50, 1)))) == 2
    dispatcher, _ = create_dispatcher(replace(IDLE, free_tokens=1000))
    assert len(assign_requests(dispatcher, *(QueuedRequest(num_prompt_tokens=600) for _ in range(5)))) == 2


def test_full_replica_admits_only_a_strictly_higher_priority():
    dispatcher, *_ = create_dispatcher(
        replace(FULL, preemption_threshold=5), replace(IDLE, is_draining=True), None
    )
    high_priority = QueuedRequest(priority=4)
    assert list(assign_requests(dispatcher, QueuedRequest(priority=5), high_priority)) == [high_priority]


def test_stream_waiting_for_its_fingerprint_blocks_no_other_request():
    dispatcher, old, new = create_dispatcher(
        replace(FULL, fingerprint="old"), replace(IDLE, fingerprint="new")
    )
    first, other, second, unstarted = (
        QueuedRequest(fingerprint=fingerprint) for fingerprint in ("old", "new", "old", None)
    )
    assert assign_requests(dispatcher, first, other, second, unstarted) == {other: new, unstarted: new}
    old.load = replace(IDLE, fingerprint="old")
    assert list(assign_requests(dispatcher).items()) == [(first, old), (second, old)]


def test_shared_system_prompt_stays_on_one_replica_until_it_is_overloaded():
    dispatcher, first, second = create_dispatcher(IDLE, IDLE)
    requests = [create_request(generate_text(0, 1024), generate_text(seed, 40)) for seed in range(1, 41)]
    replicas = list(assign_requests(dispatcher, *requests).values())
    assert replicas[:7] == [first] * 7 and second in replicas[:10]
    assert first.num_sequences == second.num_sequences == 20


def test_cached_tokens_extend_the_waiting_token_limit():
    dispatcher, cached, other = create_dispatcher(replace(IDLE, free_tokens=-500), IDLE)
    long, short = create_request(generate_text(0, 1000)), create_request(generate_text(1, 300))
    cached.prefix_index.add([*long.prefix_hashes, *short.prefix_hashes], 10**6)
    assert assign_requests(dispatcher, long, short) == {long: cached, short: other}


def test_light_traffic_with_one_system_prompt_uses_every_cache():
    dispatcher, *replicas = create_dispatcher(*[replace(IDLE, cache_capacity_tokens=5000)] * 3)
    for seed in range(1, 40):
        request = create_request(generate_text(0, 500), generate_text(seed, 500))
        assign_requests(dispatcher, request)[request].reservations.remove(request)
    assert all(replica.cache_usage > 0.8 for replica in replicas)


def test_request_cached_on_a_full_replica_is_skipped_at_most_max_skips_times():
    dispatcher, full, free = create_dispatcher(FULL, ONE_FREE_SLOT)
    first = create_request(generate_text(0, 1000))
    others = [create_request(generate_text(1, 1000)) for _ in range(20)]
    full.prefix_index.add(first.prefix_hashes, 10**6)
    order = list(assign_requests(dispatcher, first, *others))
    while dispatcher.queue:
        free.reservations = Reservations()
        order += assign_requests(dispatcher)
    assert order == [*others[:MAX_SKIPS], first, *others[MAX_SKIPS:]]


@pytest.mark.parametrize(
    ("oldest_fields", "wait_time", "expected"),
    [
        pytest.param({}, 0.4, "oldest", id="arrival order below the minimum wait"),
        pytest.param({}, 10, "short", id="the shortest that can meet the target"),
        pytest.param({}, 5 * MAX_WAIT_FACTOR, "oldest", id="no starvation"),
        pytest.param({"priority": -1}, 10, "oldest", id="priority takes precedence"),
        pytest.param({"fingerprint": "same"}, 10, "oldest", id="an interrupted stream takes precedence"),
    ],
)
def test_deadline_aware_scheduling(oldest_fields, wait_time, expected):
    dispatcher, _ = create_dispatcher(
        replace(ONE_FREE_SLOT, prefill_seconds_per_token=0.001, fingerprint="same")
    )
    requests = {
        "oldest": QueuedRequest(num_prompt_tokens=1000, arrival_time=1000 - wait_time, **oldest_fields),
        "shortest, infeasible": QueuedRequest(num_prompt_tokens=200, arrival_time=1000 - min(wait_time, 4.9)),
        "long": QueuedRequest(num_prompt_tokens=2000, arrival_time=999.8),
        "short": QueuedRequest(num_prompt_tokens=300, arrival_time=999.9),
    }
    assert list(assign_requests(dispatcher, *requests.values(), now=1000)) == [requests[expected]]


def test_interrupted_stream_stays_ahead_of_requests_past_their_deadline():
    dispatcher, replica = create_dispatcher(replace(ONE_FREE_SLOT, fingerprint="same"))
    overdue, stream = QueuedRequest(arrival_time=0), QueuedRequest(arrival_time=9)
    assert list(assign_requests(dispatcher, overdue, stream, now=10)) == [stream]
    replica.reservations.remove(stream)
    stream.fingerprint = "same"
    assert list(assign_requests(dispatcher, stream, QueuedRequest(arrival_time=19), now=20)) == [stream]


def test_queue_keeps_arrival_order_when_it_is_not_overloaded():
    dispatcher, replica = create_dispatcher(replace(ONE_FREE_SLOT, prefill_seconds_per_token=0.0001))
    rng = random.Random(0)
    requests = [
        QueuedRequest(num_prompt_tokens=rng.randrange(2000), arrival_time=tick / 10) for tick in range(200)
    ]
    order = []
    for tick, request in enumerate(requests):
        replica.reservations = Reservations()
        replica.load = replace(replica.load, free_sequences=int(tick >= 10))
        order += assign_requests(dispatcher, request, now=tick / 10)
    assert order[-100:] == requests[90:190]


def test_request_avoids_a_replica_with_a_long_pending_prefill():
    dispatcher, _, decoding = create_dispatcher(
        replace(IDLE, num_sequences=1, num_pending_prompt_tokens=8000), replace(IDLE, num_sequences=5)
    )
    assert list(assign_requests(dispatcher, QueuedRequest()).values()) == [decoding]


@pytest.mark.parametrize(
    ("cost", "expected"), [(StepCost(), 2000), (StepCost(0.01, 0.001), 250), (StepCost(0.5, 0.02), 100)]
)
def test_waiting_token_limit_follows_the_step_cost(cost, expected):
    assert get_waiting_token_limit(1000, 10**6, cost) == expected
