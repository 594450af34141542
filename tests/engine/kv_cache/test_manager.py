"""Prefix caching, block hashes, eviction and sliding windows."""

import pytest

from pagetide.engine.kv_cache.block_hash import ExtraKey, extend_block_hashes
from pagetide.engine.kv_cache.block_pool import BlockPool
from tests.support.scheduler import add_sequence, create_layout, create_scheduler, run_step

pytestmark = pytest.mark.unit


def count_used_blocks(scheduler):
    return scheduler.kv_cache.pool.num_blocks - scheduler.kv_cache.pool.num_free_blocks


def run_prefill(scheduler, sequence):
    while not sequence.num_output_tokens:
        run_step(scheduler)


@pytest.mark.parametrize(("salt", "expected_hits"), [("a", 32), ("b", 0), ("", 0)])
def test_only_equal_cache_salts_share_blocks(salt, expected_hits):
    scheduler = create_scheduler()
    add_sequence(scheduler, [1] * 40, cache_salt="a")
    run_step(scheduler)
    second = add_sequence(scheduler, [1] * 40, cache_salt=salt)
    run_step(scheduler)
    assert second.num_cached_tokens == expected_hits


def test_extra_key_changes_the_hashes_from_its_block_onward():
    def compute_hashes(*extra_keys):
        return extend_block_hashes([], [1] * 12, 4, list(extra_keys))

    plain, keyed = compute_hashes(), compute_hashes(ExtraKey(5, b"ab"))
    assert [a == b for a, b in zip(plain, keyed, strict=True)] == [True, False, False]
    assert keyed != compute_hashes(ExtraKey(5, b"a"), ExtraKey(5, b"b"))
    assert keyed != compute_hashes(ExtraKey(6, b"ab"))


def test_pool_evicts_the_tail_of_the_least_recently_used_prefix():
    pool = BlockPool(4)
    old, new = pool.allocate_blocks(2), pool.allocate_blocks(2)
    for block_id, key in zip(old + new, [b"old0", b"old1", b"new0", b"new1"], strict=True):
        pool.cache_block(block_id, key)
    pool.free_blocks(old)
    pool.free_blocks(new)
    assert pool.num_free_blocks == 4
    assert pool.allocate_blocks(1) == old[1:]
    assert pool.find_cached_blocks([b"old0", b"old1"]) == old[:1]
    assert pool.find_cached_blocks([b"new0", b"new1"]) == new


@pytest.mark.parametrize(("windows", "expected_blocks"), [((None,), 28), ((32,), 3), ((None, 32), 28 + 3)])
def test_sliding_window_frees_the_blocks_outside_it(windows, expected_blocks):
    scheduler = create_scheduler(layout=create_layout(windows=windows))
    sequence = add_sequence(scheduler, range(400))
    while sequence.num_computed_tokens < 440:
        run_step(scheduler)
    assert count_used_blocks(scheduler) == expected_blocks


def test_sliding_window_prefill_holds_one_chunk_and_one_window():
    scheduler = create_scheduler(layout=create_layout(windows=(32,)), max_num_batched_tokens=64)
    sequence, block_counts = add_sequence(scheduler, range(1000)), []
    while not sequence.num_output_tokens:
        run_step(scheduler)
        block_counts.append(count_used_blocks(scheduler))
    assert max(block_counts) == (32 + 64) // 16


def test_sliding_window_prefix_hit_needs_only_the_blocks_in_the_window():
    scheduler = create_scheduler(num_blocks=8, layout=create_layout(windows=(32,)), max_num_batched_tokens=32)
    first = add_sequence(scheduler, range(120))
    run_prefill(scheduler, first)
    scheduler.finish_sequence(first)
    scheduler.kv_cache.pool.evict_keys(first.block_hashes[:5])
    second = add_sequence(scheduler, range(120))
    run_step(scheduler)
    assert (second.num_cached_tokens, count_used_blocks(scheduler)) == (112, 3)


def test_eviction_shortens_a_prefix_in_all_groups_together():
    scheduler = create_scheduler(
        num_blocks=14, layout=create_layout(windows=(None, None)), max_num_batched_tokens=200
    )
    first = add_sequence(scheduler, range(100))
    run_step(scheduler)
    scheduler.finish_sequence(first)
    pool = scheduler.kv_cache.pool
    pool.free_blocks(pool.allocate_blocks(2 + 6))  # the partial column, and half of the cached blocks
    second = add_sequence(scheduler, range(100))
    run_step(scheduler)
    assert second.num_cached_tokens == 48


def test_hit_ends_at_a_block_boundary_of_every_group():
    scheduler = create_scheduler(layout=create_layout(windows=(32, None), block_size_factors=(1, 2)))
    first = add_sequence(scheduler, range(90))
    run_step(scheduler)
    assert count_used_blocks(scheduler) == 6 + 3
    scheduler.finish_sequence(first)
    second = add_sequence(scheduler, range(90))
    run_step(scheduler)
    assert second.num_cached_tokens == 64


@pytest.mark.parametrize(("window", "expected_hits"), [(None, 128), (64, 128), (16, 160)])
def test_single_group_looks_up_each_key_once(window, expected_hits, monkeypatch):
    scheduler = create_scheduler(layout=create_layout(windows=(window,)), max_num_batched_tokens=200)
    sequence, pool, lookups = add_sequence(scheduler, range(165)), scheduler.kv_cache.pool, []
    run_step(scheduler)
    pool.evict_keys(sequence.block_hashes[8:9])
    find_cached_blocks = pool.find_cached_blocks
    monkeypatch.setattr(
        pool, "find_cached_blocks", lambda keys: find_cached_blocks(lookups.append(k) or k for k in keys)
    )
    assert scheduler.kv_cache.find_cached_prefix(sequence).num_tokens == expected_hits
    assert len(lookups) == len(set(lookups)) > 0
