"""PagedAttention: process a plan's work queues, then merge the partial results of split tokens."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.attention import AttentionParams, AttentionShape, Batch, HeadTransform
from pagetide_kernels.triton.attention_plan import (
    MERGE_WIDTH,
    QUERY_RANGE_WIDTH,
    WORK_ITEM_WIDTH,
    Plan,
    create_plan,
)
from pagetide_kernels.triton.device_info import INTERPRETED, DeviceInfo
from pagetide_kernels.triton.elementwise import compute_tanh
from pagetide_kernels.triton.fp8 import decode_e4m3
from pagetide_kernels.triton.kv_cache import Cache, launch_rope_and_cache

_NO_WINDOW = tl.constexpr(2**30)  # greater than any position
# The initial running max. Unlike -inf, subtracting it from itself does not give NaN.
_MIN_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MERGE_CHUNK_SIZE = tl.constexpr(16)
_MERGE_PROGRAMS_PER_SM = 16
# Counting keys from the window's first block does not change the result. On sm_90, the large tile spills
# registers without it under Triton 3.9, and with it under Triton 3.6.
_REBASES_KEYS = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9))


class TritonAttentionOps:
    def __init__(
        self, dtype: torch.dtype, cache_dtype: torch.dtype, device_info: DeviceInfo, shares_prefixes: bool
    ) -> None:
        self._dtype, self._cache_dtype = dtype, cache_dtype
        self._device_info, self._shares_prefixes = device_info, shares_prefixes

    def view_cache(self, memory: Tensor, shape: AttentionShape) -> Cache:
        return Cache(
            shape, memory.view(self._cache_dtype).unflatten(1, (shape.num_kv_heads, 2, -1, shape.head_dim))
        )

    def get_bytes_per_token(self, shape: AttentionShape) -> int:
        return 2 * shape.num_kv_heads * shape.head_dim * self._cache_dtype.itemsize

    def apply_rope_and_cache(
        self, qkv: Tensor, batch: Batch, cache: Cache, transform: HeadTransform
    ) -> Tensor:
        return launch_rope_and_cache(qkv, batch, cache, transform, self._dtype)

    def plan_attention(self, batch: Batch, cache: Cache) -> Plan:
        return create_plan(
            self._device_info, self._dtype, batch, cache.shape, cache.block_size, self._shares_prefixes
        )

    def limit_output_rows(self, plan: Plan, cache: Cache, num_output_rows: Tensor) -> Plan:
        return plan

    def compute_attention(self, queries: Tensor, cache: Cache, plan: Plan, params: AttentionParams) -> Tensor:
        num_heads, num_kv_heads, head_dim = cache.shape
        padded_dim = max(16, triton.next_power_of_2(head_dim))
        window = min(params.window or _NO_WINDOW.value, _NO_WINDOW.value)
        scale = _LOG2_E.value * (params.softcap or params.scale)
        tanh_scale = params.scale / params.softcap if params.softcap else None
        value_scale = float(params.value_scale) if cache.is_fp8 else None
        tables = plan.batch.block_tables
        output = torch.empty_like(queries)
        for tile, work_items, queue_length, completed_count in plan.queues:
            _paged_attention_kernel[(tile.num_programs,)](
                queries, cache.blocks, tables, plan.batch.positions,
                plan.query_ranges, work_items, queue_length, completed_count,
                output, plan.partials, plan.lse, params.sinks,
                tables.stride(0), window, value_scale, scale, tanh_scale,
                num_kv_heads, num_heads // num_kv_heads, head_dim, padded_dim, cache.block_size,
                tile.rows, tile.keys, num_warps=tile.num_warps, num_stages=tile.num_stages, maxnreg=255,
            )  # fmt: skip
        num_programs = min(len(queries) * num_heads, _MERGE_PROGRAMS_PER_SM * self._device_info.num_sms)
        _merge_partials_kernel[(num_programs,)](
            plan.merges, plan.merge_count, plan.partials, plan.lse, params.sinks, output,
            num_heads, head_dim, padded_dim, num_warps=2, maxnreg=128,
        )  # fmt: skip
        return output


@triton.jit(do_not_specialize=["window"])
def _paged_attention_kernel(
    queries: tl.tensor,  # [tokens, KV_HEADS, GROUP_SIZE, HEAD_DIM]
    cache: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    query_ranges: tl.tensor,
    work_items: tl.tensor,
    queue_length: tl.tensor,
    completed_count: tl.tensor,
    output: tl.tensor,  # same shape as `queries`
    partials: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    table_stride: int,
    window: int,
    value_scale: tl.tensor,  # a scalar, or None unless the cache is FP8
    SCALE: tl.constexpr,  # for scores in base 2
    TANH_SCALE: tl.constexpr,  # with a softcap, a product becomes tanh(product * TANH_SCALE) before SCALE
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """A persistent kernel: each program runs one task (a work item and a KV head), then claims the next."""
    num_tasks = tl.load(queue_length).to(tl.int32) * KV_HEADS
    task = tl.program_id(0)
    # Values hoisted out of this loop would spill. The interpreter supports the hint only from Triton 3.9.
    while task < num_tasks if INTERPRETED else tl.condition(task < num_tasks, disable_licm=True):
        work_item, kv_head = work_items + task // KV_HEADS * WORK_ITEM_WIDTH, task % KV_HEADS
        table_row, split, num_splits = tl.load(work_item + 2), tl.load(work_item + 3), tl.load(work_item + 4)
        dim = tl.arange(0, PADDED_DIM)[None, :]

        query_range, head, mask = _get_tile_rows(query_ranges, work_item, kv_head, GROUP_SIZE, TILE_ROWS)
        token = tl.load(query_range)
        position, last_key = tl.load(positions + token), tl.load(query_range + 2)
        # A token whose window starts past 0 reads all of it through its own table, and skips the shared
        # prefix: between the windows of two members of a group, the leader's entries may be stale.
        is_past_window = position >= window
        first_key = tl.where(is_past_window, position - window + 1, tl.load(query_range + 1))
        last_key = tl.where(is_past_window & (last_key < position), -1, last_key)
        head_index = token * (KV_HEADS * GROUP_SIZE) + head
        q = tl.load(queries + head_index.to(tl.int64)[:, None] * HEAD_DIM + dim, dim < HEAD_DIM, other=0.0)
        split_output, row_lse = _compute_kv_split(
            q, first_key, last_key, split, num_splits,
            cache + kv_head * (2 * BLOCK_SIZE * HEAD_DIM), block_tables + table_row * table_stride,
            SCALE, TANH_SCALE, KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_KEYS,
        )  # fmt: skip
        if value_scale is not None:
            split_output *= value_scale

        # Recomputing the row indices frees their registers for the loop over keys.
        query_range, head, mask = _get_tile_rows(query_ranges, work_item, kv_head, GROUP_SIZE, TILE_ROWS)
        if tl.load(query_ranges + tl.load(work_item) * QUERY_RANGE_WIDTH + 3) < 0:
            head_index = tl.load(query_range) * (KV_HEADS * GROUP_SIZE) + head
            if sinks is not None:  # a token with several partials gets its sink in the merge instead
                split_output *= 1 / (1 + tl.exp2(tl.load(sinks + head) * _LOG2_E - row_lse))[:, None]
            result = split_output.to(output.dtype.element_ty)
            tl.store(
                output + head_index.to(tl.int64)[:, None] * HEAD_DIM + dim,
                result,
                mask[:, None] & (dim < HEAD_DIM),
            )
        else:
            head_index = (tl.load(query_range + 3) + split) * (KV_HEADS * GROUP_SIZE) + head
            tl.store(
                partials + head_index.to(tl.int64)[:, None] * HEAD_DIM + dim,
                split_output,
                mask[:, None] & (dim < HEAD_DIM),
            )
            tl.store(lse + head_index, row_lse, mask)

        # The last task to complete resets the counter for the next layer.
        completion_index = tl.atomic_add(completed_count, 1, sem="relaxed").to(tl.int32)
        tl.store(completed_count, 0, completion_index == num_tasks - 1)
        task = tl.num_programs(0) + completion_index


@triton.jit
def _get_tile_rows(
    query_ranges: tl.tensor,
    work_item: tl.tensor,
    kv_head: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tuple:
    """Return each row's query range, head and validity mask. Padding rows repeat the last query range."""
    # Volatile, or the compiler would keep the first call's results in registers for the second.
    first_range, num_ranges = tl.load(work_item, volatile=True), tl.load(work_item + 1, volatile=True)
    row, last_range = first_range * GROUP_SIZE + tl.arange(0, TILE_ROWS), first_range + num_ranges - 1
    query_range = query_ranges + tl.minimum(row // GROUP_SIZE, last_range) * QUERY_RANGE_WIDTH
    return query_range, kv_head * GROUP_SIZE + row % GROUP_SIZE, row // GROUP_SIZE <= last_range


@triton.jit
def _compute_kv_split(
    q: tl.tensor,  # [rows, padded dim]
    first_key: tl.tensor,  # [rows]
    last_key: tl.tensor,  # [rows]
    split: tl.tensor,
    num_splits: tl.tensor,
    head_cache: tl.tensor,
    table: tl.tensor,
    SCALE: tl.constexpr,
    TANH_SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tuple:
    """Online softmax over one KV split of the rows' keys. Returns the output and its base-2 log-sum-exp."""
    # Tiles start at the first block that any row sees, so that none loads a stale block: 0 * NaN is NaN.
    first_block = tl.min(first_key) // BLOCK_SIZE
    origin = first_block * BLOCK_SIZE
    if _REBASES_KEYS:
        table += first_block
        first_key -= origin
        last_key -= origin
        origin = 0
    # Splitting the keys here, not in the plan, keeps the splits even for any layer's window.
    end = tl.max(last_key) + 1
    num_tiles = tl.maximum((end - origin + TILE_KEYS - 1) // TILE_KEYS, 0)
    unmasked_first, unmasked_last = tl.max(first_key), tl.min(last_key)
    num_visible = tl.maximum(last_key + 1 - first_key, 0).to(tl.uint32)

    offset, dim = tl.arange(0, TILE_KEYS), tl.arange(0, q.shape[1])[None, :]
    running_max = tl.full([q.shape[0]], _MIN_SCORE, tl.float32)
    running_sum = tl.full([q.shape[0]], 0, tl.float32)
    accumulator = tl.full(q.shape, 0, tl.float32)
    for tile in range(num_tiles * split // num_splits, num_tiles * (split + 1) // num_splits):
        start = origin + tile * TILE_KEYS
        # Relative to the tile's first block. If a tile is a whole number of blocks, this is loop-invariant.
        key = offset if TILE_KEYS % BLOCK_SIZE == 0 else start % BLOCK_SIZE + offset
        key_mask = offset < end - start
        block = tl.load(table + start // BLOCK_SIZE + key // BLOCK_SIZE, key_mask, other=0)
        block_pointers = head_cache + (key % BLOCK_SIZE)[:, None] * HEAD_DIM + dim
        k_pointers = block_pointers + block.to(tl.int64)[:, None] * (KV_HEADS * 2 * BLOCK_SIZE * HEAD_DIM)
        load_mask = key_mask[:, None] & (dim < HEAD_DIM)
        k = tl.load(k_pointers, load_mask, other=0.0)
        v = tl.load(k_pointers + BLOCK_SIZE * HEAD_DIM, load_mask, other=0.0)
        if k.dtype != q.dtype:
            k, v = decode_e4m3(k, q.dtype), decode_e4m3(v, q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TANH_SCALE is not None:
            scores = compute_tanh(scores * TANH_SCALE)
        if (start < unmasked_first) | (start + TILE_KEYS - 1 > unmasked_last):
            # Keys before `first_key` wrap around as uint32, so one comparison checks both bounds.
            is_visible = (offset[None, :] + (start - first_key)[:, None]).to(tl.uint32) < num_visible[:, None]
            scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_sum = running_sum * rescale + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(v.dtype), v, accumulator * rescale[:, None], input_precision="ieee")
        running_max = new_max
    running_sum = tl.where(running_sum > 0, running_sum, 1.0)
    return accumulator * (1 / running_sum)[:, None], running_max + tl.log2(running_sum)


@triton.jit
def _merge_partials_kernel(
    merges: tl.tensor,
    merge_count: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    dim = tl.arange(0, PADDED_DIM)
    for task in range(tl.program_id(0), tl.load(merge_count).to(tl.int32) * HEADS, tl.num_programs(0)):
        merge, head = merges + task // HEADS * MERGE_WIDTH, task % HEADS
        token, first_slot, num_slots = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
        running_max = tl.full([], _MIN_SCORE, tl.float32)
        running_sum = tl.full([], 0, tl.float32)
        accumulator = tl.full([PADDED_DIM], 0, tl.float32)
        if sinks is not None:
            running_max = tl.load(sinks + head) * _LOG2_E
            running_sum += 1
        for chunk in range(0, num_slots, _MERGE_CHUNK_SIZE):
            index = chunk + tl.arange(0, _MERGE_CHUNK_SIZE)
            partial, mask = ((first_slot + index) * HEADS + head).to(tl.int64), index < num_slots
            row_lse = tl.load(lse + partial, mask, other=float("-inf"))
            split_outputs = tl.load(
                partials + partial[:, None] * HEAD_DIM + dim, mask[:, None] & (dim < HEAD_DIM), other=0.0
            )
            new_max = tl.maximum(running_max, tl.max(row_lse))
            weights, rescale = tl.exp2(row_lse - new_max), tl.exp2(running_max - new_max)
            running_sum = running_sum * rescale + tl.sum(weights)
            accumulator = accumulator * rescale + tl.sum(weights[:, None] * split_outputs, 0)
            running_max = new_max
        # The largest partial has weight 1, so the lower bound only affects padding tokens.
        merged = (accumulator / tl.maximum(running_sum, 1.0)).to(output.dtype.element_ty)
        tl.store(output + (token * HEADS + head).to(tl.int64) * HEAD_DIM + dim, merged, dim < HEAD_DIM)
