"""Behavior specific to the Triton backend: padding, very large caches, and how plans divide the work."""

import random

import pytest
import torch

from pagetide_kernels import AttentionShape, Batch, allocate_kv_cache
from tests.kernels.attention_case import AttentionCase, Sequence, create_batch
from tests.kernels.compare import assert_rows_close, copy_to_device, create_reference

attention_plan = pytest.importorskip("pagetide_kernels.triton.attention_plan", reason="needs triton")

H100 = attention_plan.DeviceInfo(capability=90, num_sms=132)
SMALL = AttentionShape(num_heads=3, num_kv_heads=1, head_dim=64)
LLAMA_8B = AttentionShape(num_heads=32, num_kv_heads=8, head_dim=128)
SMALL_QUEUE, LARGE_QUEUE = 0, 1


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("sinks", [None, torch.tensor([-3.0, 0.0, 3.0])], ids=["plain", "sinks"])
def test_padding_outputs_zeros_and_does_not_write_cache(triton_kernels, sinks):
    case = AttentionCase(SMALL, 16, [Sequence(20), Sequence(3, 9)])
    case.params = case.params._replace(sinks=sinks)
    _, expected = case.compute_outputs(create_reference(triton_kernels))
    # Indexing with table row -1 would read the row before the tables, so point that row at a live block.
    step = case.step
    tables = torch.cat([step.block_tables[step.table_rows[:1]], step.block_tables])
    columns = (
        torch.cat([column, torch.full([5], fill).int()])
        for column, fill in zip(step, (0, 0, -1), strict=False)
    )
    padded = copy_to_device(triton_kernels, Batch(*columns, tables))
    padded = padded._replace(block_tables=padded.block_tables[1:])
    qkv = torch.cat([case.step_qkv, torch.full((5, case.step_qkv.shape[1]), torch.nan)])

    cache = case.create_cache(triton_kernels)
    transform = copy_to_device(triton_kernels, case.transform._replace(cos_sin_cache=case.cos_sin_cache))
    qkv = qkv.to(triton_kernels.device, triton_kernels.dtype)
    queries = triton_kernels.attention.apply_rope_and_cache(qkv, padded, cache, transform)
    actual = case.compute_attention(
        triton_kernels, queries, cache, triton_kernels.attention.plan_attention(padded, cache)
    )
    assert_rows_close(actual[:-5], expected, triton_kernels.dtype)
    assert not actual[-5:].any()


def test_attention_handles_offsets_past_int32(triton_kernels):
    if triton_kernels.dtype.itemsize > 2:
        pytest.skip("the offsets are the same in half the address space")
    # The blocks before these are never touched, so on the host they take no memory.
    low_blocks = AttentionCase(SMALL, 16, [Sequence(40), Sequence(3, 9)])
    torch.manual_seed(0)
    high_blocks = AttentionCase(SMALL, 16, [Sequence(40), Sequence(3, 9)], first_block=2**31 // (2 * 16 * 64))
    _, expected = low_blocks.compute_outputs(create_reference(triton_kernels))
    assert_rows_close(high_blocks.compute_outputs(triton_kernels)[1], expected, triton_kernels.dtype)


def test_attention_handles_interleaved_multi_tile_groups(triton_kernels):
    members = [Sequence(1400 + i, 1 + i % 2, parent=i % 2, num_shared=1392) for i in range(12)]
    case = AttentionCase(AttentionShape(8, 1, 16), 48, [Sequence(1400, 2), Sequence(1392), *members])
    plan = triton_kernels.attention.plan_attention(
        copy_to_device(triton_kernels, case.step), allocate_kv_cache(triton_kernels, case.shape, 1, 48)
    )
    assert len(get_work_items(plan, LARGE_QUEUE)[:, 2].unique()) == 2
    case.assert_matches_reference(triton_kernels)


def create_h100_plan(device, sequences, shape=LLAMA_8B, **options):
    """Create an H100's plan, for block tables with no cache behind them."""
    blocks = max(sequence.num_cached + sequence.num_new for sequence in sequences) // 16 + 1
    tables = torch.arange(len(sequences) * blocks).int().view(-1, blocks)
    for row, sequence in enumerate(sequences):
        tables[row, : sequence.num_shared // 16] = tables[sequence.parent or 0, : sequence.num_shared // 16]
    batch = create_batch(
        [
            (row, sequence.num_cached, sequence.num_cached + sequence.num_new)
            for row, sequence in enumerate(sequences)
        ],
        tables,
    )
    return attention_plan.create_plan(
        H100, torch.bfloat16, Batch(*(x.to(device) for x in batch)), shape, 16, **options
    )


def get_work_items(plan, queue):
    _, work_items, length, _ = plan.queues[queue]
    assert length <= len(work_items)
    return work_items[:length, :5].cpu()


def count_keys_read(plan, queue):
    query_ranges = plan.query_ranges.cpu()
    tiles = [
        query_ranges[first : first + size]
        for first, size, _, split, _ in get_work_items(plan, queue)
        if split == 0
    ]
    return sum(int(tile[:, 2].max() - tile[:, 1].min() + 1) for tile in tiles)


@pytest.mark.parametrize(
    ("group_size", "prefix_length", "is_shared"),
    [(8, 8192, True), (3, 8192, False), (8, 512, False), (80, 128, False)],
)
def test_plan_shares_prefix_only_above_thresholds(device, group_size, prefix_length, is_shared):
    members = [Sequence(prefix_length + 9, parent=0, num_shared=prefix_length)] * (group_size - 1)
    plan = create_h100_plan(device, [Sequence(prefix_length + 9), *members])
    assert count_keys_read(plan, LARGE_QUEUE) == (prefix_length if is_shared else 0)
    assert count_keys_read(plan, SMALL_QUEUE) == group_size * (10 if is_shared else prefix_length + 10)


def test_plan_reads_prefix_per_sequence_when_sharing_is_disabled(device):
    plan = create_h100_plan(device, [Sequence(8200, parent=0, num_shared=8192)] * 4, shares_prefixes=False)
    assert (count_keys_read(plan, LARGE_QUEUE), count_keys_read(plan, SMALL_QUEUE)) == (0, 4 * 8201)


def test_plan_splits_long_context_across_all_programs(device):
    plan = create_h100_plan(device, [Sequence(0, 2048), Sequence(32_000)])
    assert (
        len(get_work_items(plan, SMALL_QUEUE)) * LLAMA_8B.num_kv_heads
        >= plan.queues[SMALL_QUEUE].tile.num_programs
    )
    assert get_work_items(plan, LARGE_QUEUE)[:, 4].max() == 1


@pytest.mark.parametrize("seed", range(6))
def test_plan_assigns_unique_slots_within_capacity(device, seed):
    rng = random.Random(seed)
    shape = rng.choice([SMALL, LLAMA_8B, AttentionShape(32, 32, 96)])
    sequences = [Sequence(60_000)]
    for _ in range(rng.choice([1, 8, 20])):
        num_shared = rng.choice([0, 4096, 50_000])
        sequences.append(
            Sequence(num_shared + rng.randrange(40_000), rng.choice([1, 1, 4, 32, 128]), 0, num_shared)
        )
    plan = create_h100_plan(device, sequences, shape)

    query_ranges = plan.query_ranges.tolist()
    written = [
        (token, slot + split)
        for queue in (SMALL_QUEUE, LARGE_QUEUE)
        for first, size, _, split, _ in get_work_items(plan, queue).tolist()
        for token, _, _, slot in query_ranges[first : first + size]
        if slot >= 0
    ]
    merges = plan.merges[: plan.merge_count].tolist()
    assert sorted(written) == sorted(
        (token, first + i) for token, first, slots, _ in merges for i in range(slots)
    )
    assert sorted(slot for _, slot in written) == list(range(len(written)))
    assert 0 < len(written) <= len(plan.partials)
