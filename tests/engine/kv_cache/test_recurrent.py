"""Where snapshots of a recurrent state are stored, and who hits them."""

import pytest

from pagetide.protocol.engine import TokenParams
from tests.support.scheduler import add_sequence, create_layout, create_scheduler, run_step

pytestmark = pytest.mark.unit

STATE_BLOCKS = 3 * 22  # so snapshots are at least 32 tokens apart, and periodic ones 4,224


def create_hybrid_scheduler(num_blocks=5000, **options):
    return create_scheduler(num_blocks, layout=create_layout(state_pages=(22, 22, 22)), **options)


def run_request(scheduler, token_ids, max_tokens=1):
    sequence = add_sequence(scheduler, token_ids)
    while sequence.num_output_tokens < max_tokens:
        run_step(scheduler)
    scheduler.finish_sequence(sequence)
    return sequence


def list_snapshot_positions(scheduler, sequence):
    first_page = bytes(6)  # of group 0
    hashes = enumerate(sequence.block_hashes, 1)
    return [16 * count for count, each in hashes if scheduler.kv_cache.pool.is_cached(each + first_page)]


def test_sequence_leaves_snapshots_only_near_the_end_of_its_prompt_and_of_its_output():
    scheduler = create_hybrid_scheduler()
    sequence = run_request(scheduler, range(500), max_tokens=400)
    assert list_snapshot_positions(scheduler, sequence) == [480, 896]
    assert scheduler.kv_cache.usage == 0


def test_long_prompt_gets_periodic_snapshots():
    scheduler = create_hybrid_scheduler(max_num_batched_tokens=3000)
    assert list_snapshot_positions(scheduler, run_request(scheduler, range(9000))) == [4224, 8448, 8992]


def test_next_turn_hits_though_the_template_changes_the_last_tokens_of_the_prompt():
    scheduler = create_hybrid_scheduler()
    run_request(scheduler, range(322), max_tokens=50)
    assert run_request(scheduler, [*range(318), *[1] * 100]).num_cached_tokens == 304


def test_third_request_hits_where_the_first_two_diverged():
    scheduler = create_hybrid_scheduler()
    hits = [run_request(scheduler, [*range(200), *[n] * 100]).num_cached_tokens for n in range(3)]
    assert hits == [0, 0, 192]


@pytest.mark.parametrize(("suffix_length", "expected_hits"), [(0, 304), (5, 304), (150, 320)])
def test_prefix_shared_by_simultaneous_requests_is_computed_once(suffix_length, expected_hits):
    scheduler = create_hybrid_scheduler()
    sequences = [add_sequence(scheduler, [1] * 320 + [n] * suffix_length) for n in range(2, 8)]
    while not all(sequence.num_output_tokens for sequence in sequences):
        run_step(scheduler)
    assert [sequence.num_cached_tokens for sequence in sequences] == [0] + 5 * [expected_hits]


def test_request_does_not_wait_for_a_prefix_that_gets_no_snapshot():
    scheduler = create_hybrid_scheduler(max_num_batched_tokens=200)
    first, second = (add_sequence(scheduler, [1] * 20 + [n] * 60) for n in (2, 3))
    assert run_step(scheduler) == {first: 80, second: 80}


def test_snapshot_is_skipped_rather_than_preempted_for():
    scheduler = create_hybrid_scheduler(num_blocks=3 * STATE_BLOCKS + 9)
    sequences = [add_sequence(scheduler, [n] * 40) for n in (1, 2)]
    for _ in range(200):
        assert len(run_step(scheduler)) == 2
    assert [list_snapshot_positions(scheduler, sequence) for sequence in sequences] == [[32], []]


def test_preempted_sequence_resumes_from_its_rolling_snapshot():
    scheduler = create_hybrid_scheduler(max_num_seqs=1)
    preempted = add_sequence(scheduler, range(40), priority=1)
    for _ in range(100):
        run_step(scheduler)
    run_request(scheduler, [1])
    assert run_step(scheduler) == {preempted: 140 - 128}


def test_prompt_snapshot_outlives_blocks_that_were_freed_while_its_sequence_ran():
    scheduler = create_hybrid_scheduler()
    pool, sequence = scheduler.kv_cache.pool, add_sequence(scheduler, range(100))
    run_step(scheduler)
    run_request(scheduler, [1] * 100)
    scheduler.finish_sequence(sequence)
    pool.free_blocks(pool.allocate_blocks(pool.num_blocks - STATE_BLOCKS - 6))
    assert run_request(scheduler, range(100)).num_cached_tokens == 80


def test_corrupted_sequence_leaves_no_snapshot():
    scheduler = create_hybrid_scheduler()
    sequence = add_sequence(scheduler, range(63))
    for _ in range(2):  # the first snapshot is cached, and the second only stored
        run_step(scheduler)
    scheduler.kv_cache.evict_sequence(sequence)
    scheduler.finish_sequence(sequence)
    assert list_snapshot_positions(scheduler, sequence) == []


def test_kv_producer_caches_what_a_consumer_requests_though_it_could_hit_further():
    scheduler = create_hybrid_scheduler()
    kv_cache, kv_cache.is_kv_producer = scheduler.kv_cache, True
    run_request(scheduler, range(105))
    keys = create_hybrid_scheduler().kv_cache.list_prefix_keys(run_request(scheduler, range(100)))
    assert len(kv_cache.pool.find_cached_blocks(keys)) == len(keys) == 5 + STATE_BLOCKS


def test_accepted_draft_tokens_are_computed_again_as_a_decode():
    scheduler = create_hybrid_scheduler(prefill_budget=1)
    sequence = add_sequence(scheduler, range(20), TokenParams(max_tokens=100))
    run_step(scheduler)
    scheduler.add_drafts(scheduler.schedule(), {sequence: [7] * 5})
    scheduler.accept_draft_tokens(sequence, [7] * 4)
    sequence.append_token(8)
    prefill = add_sequence(scheduler, [1] * 50)
    assert run_step(scheduler) == {sequence: 5, prefill: 1}
