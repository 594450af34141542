"""Divide a batch's attention into work items of similar cost, on the device.

A query range is a token and a range of keys. Every token has one for its own keys, and a token in a prefix
group has a second for the shared prefix. A segment is a run of query ranges that read through one block
table: a sequence's, or a group leader's. A work item is one tile of a segment against one KV split, in the
queue of the small or the large tile. A token with several work items gets a slot for each partial result, and
a merge record.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.attention import AttentionShape, Batch
from pagetide_kernels.triton.device_info import AttentionTile, DeviceInfo, select_attention_tiles
from pagetide_kernels.triton.plan_helpers import reserve_entries, store_records
from pagetide_kernels.triton.shared_prefixes import (
    find_prefixes_kernel,
    find_sequences_kernel,
    get_prefix_group,
)

# The widths of the int32 records.
QUERY_RANGE_WIDTH = tl.constexpr(4)  # token, first key, last key, first slot (negative: no merge)
WORK_ITEM_WIDTH = tl.constexpr(8)  # first query range, range count, table row, split, split count
MERGE_WIDTH = tl.constexpr(4)  # token, first slot, slot count

_CHUNK_SIZE = tl.constexpr(256)
# Segments are split until each program has this many work items, which shortens the last wave.
_NUM_WAVES = 2


class WorkQueue(NamedTuple):
    tile: AttentionTile
    work_items: Tensor  # [capacity, WORK_ITEM_WIDTH]
    length: Tensor
    completed_count: Tensor  # tasks (work items times KV heads) that the running launch has completed


class Plan(NamedTuple):
    batch: Batch
    query_ranges: Tensor  # [2 * tokens, QUERY_RANGE_WIDTH]
    queues: list[WorkQueue]
    merges: Tensor  # [tokens, MERGE_WIDTH]
    merge_count: Tensor
    partials: Tensor  # [slots, heads, head dim] float32
    lse: Tensor  # [slots, heads] float32: each partial's log-sum-exp, in base 2


def create_plan(
    device_info: DeviceInfo,
    dtype: torch.dtype,
    batch: Batch,
    shape: AttentionShape,
    block_size: int,
    shares_prefixes: bool = True,
) -> Plan:
    tables = batch.block_tables
    num_tokens, num_rows = len(batch.positions), len(tables)
    padded_rows = triton.next_power_of_2(num_rows)
    small, large = tiles = select_attention_tiles(device_info, dtype, shape, block_size)
    small_tile_tokens, large_tile_tokens = (
        tile.rows * shape.num_kv_heads // shape.num_heads for tile in tiles
    )
    small_target, large_target = (
        triton.cdiv(_NUM_WAVES * tile.num_programs, shape.num_kv_heads) for tile in tiles
    )
    # A queue's split segments total at most its target of work items. Unsplit segments need slots only in a
    # prefix group.
    capacity = 2 * num_tokens + max(small_target, large_target)
    num_slots = (
        small_target * small_tile_tokens
        + large_target * large_tile_tokens
        + 2 * min(num_tokens, num_rows * small_tile_tokens)
    )

    per_sequence = tables.new_empty(6, padded_rows)
    first_tokens, token_counts, start_positions, prefix_block_ids, leaders, common_lengths = per_sequence
    queue_costs, lengths, completed_counts, (slot_count, merge_count) = tables.new_zeros(
        4, 2, dtype=torch.int64
    )
    query_ranges = tables.new_empty(2 * num_tokens, QUERY_RANGE_WIDTH.value)
    work_items = tables.new_empty(2, capacity, WORK_ITEM_WIDTH.value)
    merges = tables.new_empty(num_tokens, MERGE_WIDTH.value)

    find_sequences_kernel[(num_rows,)](
        batch.table_rows, batch.positions, tables,
        first_tokens, token_counts, start_positions, prefix_block_ids,
        num_tokens, tables.stride(0), small_tile_tokens, block_size,
    )  # fmt: skip
    if not shares_prefixes:
        prefix_block_ids.fill_(-1)
    find_prefixes_kernel[(num_rows,)](
        tables, start_positions, prefix_block_ids, leaders, common_lengths,
        tables.stride(0), block_size, padded_rows,
    )  # fmt: skip
    _sum_costs_kernel[(num_rows,)](
        token_counts, start_positions, leaders, common_lengths, queue_costs,
        small_tile_tokens, large_tile_tokens, padded_rows,
    )  # fmt: skip
    _split_segments_kernel[(num_rows,)](
        batch.table_rows, first_tokens, token_counts, start_positions, leaders, common_lengths, queue_costs,
        query_ranges, work_items, lengths, merges, merge_count, slot_count,
        num_tokens, capacity, small_tile_tokens, large_tile_tokens, small_target, large_target,
        small.min_split_keys, large.min_split_keys, padded_rows,
    )  # fmt: skip

    queues = [WorkQueue(*fields) for fields in zip(tiles, work_items, lengths, completed_counts, strict=True)]
    return Plan(
        batch,
        query_ranges,
        queues[:1] if num_tokens == 1 else queues,  # one token needs no large tile
        merges,
        merge_count,
        partials=tables.new_empty(num_slots, shape.num_heads, shape.head_dim, dtype=torch.float32),
        lse=tables.new_empty(num_slots, shape.num_heads, dtype=torch.float32),
    )


@triton.jit(do_not_specialize=["small_tile_tokens", "large_tile_tokens"])
def _sum_costs_kernel(
    token_counts: tl.tensor,
    start_positions: tl.tensor,
    leaders: tl.tensor,
    common_lengths: tl.tensor,
    queue_costs: tl.tensor,  # [2] out: the total keys that the small tiles read, and the large tiles
    small_tile_tokens: int,
    large_tile_tokens: int,
    PADDED_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token_count = tl.load(token_counts + row)
    if token_count > 0:
        shared_length, max_shared_length, group_tokens, _ = get_prefix_group(
            token_counts, leaders, common_lengths, PADDED_ROWS
        )
        num_keys = tl.load(start_positions + row) + token_count - shared_length
        queue = (token_count > small_tile_tokens).to(tl.int32)
        tl.atomic_add(
            queue_costs + queue,
            tl.cdiv(token_count, large_tile_tokens).to(tl.int64) * num_keys,
            sem="relaxed",
        )
        if tl.load(leaders + row) == row:
            tl.atomic_add(
                queue_costs + 1,
                tl.cdiv(group_tokens, large_tile_tokens).to(tl.int64) * max_shared_length,
                sem="relaxed",
            )


@triton.jit(
    do_not_specialize=[
        "num_tokens",
        "capacity",
        "small_tile_tokens",
        "large_tile_tokens",
        "small_target",
        "large_target",
    ]
)
def _split_segments_kernel(
    table_rows: tl.tensor,
    first_tokens: tl.tensor,
    token_counts: tl.tensor,
    start_positions: tl.tensor,
    leaders: tl.tensor,
    common_lengths: tl.tensor,
    queue_costs: tl.tensor,
    query_ranges: tl.tensor,
    work_items: tl.tensor,
    lengths: tl.tensor,
    merges: tl.tensor,
    merge_count: tl.tensor,
    slot_count: tl.tensor,
    num_tokens: int,
    capacity: int,
    small_tile_tokens: int,
    large_tile_tokens: int,
    small_target: int,
    large_target: int,
    SMALL_MIN_SPLIT: tl.constexpr,
    LARGE_MIN_SPLIT: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
) -> None:
    """Programs reserve list entries atomically. Their order affects a result's address, never its value."""
    row = tl.program_id(0)
    token_count = tl.load(token_counts + row)
    if token_count > 0:
        first_token, start_position = tl.load(first_tokens + row), tl.load(start_positions + row)
        shared_length, max_shared_length, group_tokens, group_offset = get_prefix_group(
            token_counts, leaders, common_lengths, PADDED_ROWS
        )
        num_keys = start_position + token_count - shared_length
        if token_count > small_tile_tokens:
            queue = 1
            num_splits = _count_splits(num_keys, queue_costs + 1, large_target, LARGE_MIN_SPLIT)
        else:
            queue = 0
            num_splits = _count_splits(num_keys, queue_costs, small_target, SMALL_MIN_SPLIT)
        # A segment in the small queue is one tile, so counting in large tiles is correct for both queues.
        _enqueue_work_items(
            work_items + queue * capacity * WORK_ITEM_WIDTH,
            lengths + queue,
            first_token,
            token_count,
            large_tile_tokens,
            num_splits,
        )

        num_slots = num_splits
        if shared_length > 0:
            num_group_splits = _count_splits(
                max_shared_length, queue_costs + 1, large_target, LARGE_MIN_SPLIT
            )
            num_slots += num_group_splits
            if tl.load(leaders + row) == row:
                _enqueue_work_items(
                    work_items + capacity * WORK_ITEM_WIDTH,
                    lengths + 1,
                    num_tokens + group_offset,
                    group_tokens,
                    large_tile_tokens,
                    num_group_splits,
                )

        num_merges = tl.where(num_slots > 1, token_count, 0)
        first_slot = reserve_entries(slot_count, num_merges * num_slots)
        first_merge = reserve_entries(merge_count, num_merges)
        for chunk in range(0, token_count, _CHUNK_SIZE):
            index = chunk + tl.arange(0, _CHUNK_SIZE)
            token, mask = first_token + index, index < token_count
            slot = tl.where(num_slots > 1, first_slot + index * num_slots, -1)
            store_records(
                query_ranges + token * QUERY_RANGE_WIDTH,
                (token, shared_length, start_position + index, slot),
                mask,
            )
            if shared_length > 0:
                store_records(
                    query_ranges + (num_tokens + group_offset + index) * QUERY_RANGE_WIDTH,
                    (token, 0, shared_length - 1, slot + num_splits),
                    mask,
                )
            store_records(
                merges + (first_merge + index) * MERGE_WIDTH, (token, slot, num_slots), index < num_merges
            )

    # A padding token gets a merge with no slots, which outputs zeros.
    for chunk in range(row * _CHUNK_SIZE, num_tokens, tl.num_programs(0) * _CHUNK_SIZE):
        token = chunk + tl.arange(0, _CHUNK_SIZE)
        is_padding = (tl.load(table_rows + token, token < num_tokens, other=0) < 0).to(tl.int32)
        merge = reserve_entries(merge_count, tl.sum(is_padding)) + tl.cumsum(is_padding, 0) - 1
        store_records(merges + merge * MERGE_WIDTH, (token, 0, 0), is_padding > 0)


@triton.jit
def _count_splits(
    num_keys: tl.tensor, queue_cost: tl.tensor, target: int, MIN_SPLIT: tl.constexpr
) -> tl.tensor:
    """Return a tile's number of KV splits: its share of `target`, in proportion to its cost."""
    proportional_splits = (num_keys.to(tl.int64) * target // tl.load(queue_cost)).to(tl.int32)
    return tl.maximum(tl.minimum(proportional_splits, num_keys // MIN_SPLIT), 1)


@triton.jit
def _enqueue_work_items(
    work_items: tl.tensor,
    length: tl.tensor,
    first_range: tl.tensor,
    num_ranges: tl.tensor,
    tokens_per_tile: int,
    num_splits: tl.tensor,
) -> None:
    num_items = tl.cdiv(num_ranges, tokens_per_tile) * num_splits
    work_items += reserve_entries(length, num_items) * WORK_ITEM_WIDTH
    for chunk in range(0, num_items, _CHUNK_SIZE):
        index = chunk + tl.arange(0, _CHUNK_SIZE)
        # A prompt's last tiles attend to the most keys, so they are enqueued first.
        tile_start = (num_items - 1 - index) // num_splits * tokens_per_tile
        tile_tokens = tl.minimum(tokens_per_tile, num_ranges - tile_start)
        store_records(
            work_items + index * WORK_ITEM_WIDTH,
            (first_range + tile_start, tile_tokens, tl.program_id(0), index % num_splits, num_splits),
            index < num_items,
        )
