"""PagedAttention with an online softmax. A task is one work item of the plan, for one KV head.

A task's rows are its tokens times that KV head's query heads, so they all share one read of the keys and
values.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import literal_unroll
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu import attention_plan, fp8_cache
from pagetide_kernels.cpu.activation import apply_softcap
from pagetide_kernels.cpu.attention_plan import MAX_ITEM_ROWS
from pagetide_kernels.cpu.fp8_cache import add_fp8_products, get_operand_dtype, is_fp8
from pagetide_kernels.cpu.kv_cache import (
    MAX_HEAD_DIM,
    PAGE_SIZE,
    TILE_WIDTH,
    Cache,
    get_padded_head_dim,
    get_page_index,
    rope_and_cache_kernel,
)
from pagetide_kernels.cpu.launcher import ALL_ROWS, Launcher
from pagetide_kernels.cpu.simd import (
    LANES,
    LOG2_E,
    allocate_stack_array,
    any_less,
    exp2,
    get_address,
    get_elements_per_word,
    get_lane_indices,
    jit_helper,
    jit_inline,
    load,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    select_less,
    splat,
    store,
)
from pagetide_kernels.cpu.tiles import (
    HAS_WIDE_REGISTERS,
    VECTOR_BYTES,
    Tile,
    add_products,
    create_zero_tiles,
    get_tile_height,
    load_addresses,
    load_tile,
    store_tile,
)
from pagetide_kernels.ops.attention import AttentionParams, AttentionShape, Batch, HeadTransform

CHUNK_SIZE = 128  # keys for each softmax update
CHUNK_PAGES = CHUNK_SIZE // PAGE_SIZE
TILE_HEIGHT = 6 if HAS_WIDE_REGISTERS else 5
# A row's state is its output accumulator, then one vector each for its running max and running sum.
STATE_EXTRA = 2 * LANES
MIN_SCORE = -1e30  # the initial running max: finite, so that a row with no visible key yet gives no NaN

# The running max moves only once a weight would exceed 2**this. That loses no precision, and avoids most
# rescaling.
_RESCALE_THRESHOLD = 8
_STATE_SIZE = MAX_ITEM_ROWS * (MAX_HEAD_DIM + STATE_EXTRA)
_SCORES_SIZE = MAX_ITEM_ROWS * CHUNK_SIZE
_LOOKUP_PAGES = 2 * CHUNK_PAGES  # this chunk's pages, and the next chunk's for prefetching
_NO_WINDOW = 2**30
_ITEMS_PER_THREAD = 3  # enough to balance work items of unequal cost
# An absent tensor is passed as an empty one, so that one compiled kernel serves every model.
_EMPTY_VECTOR, _EMPTY_MATRIX = (torch.empty([0] * ndim, dtype=torch.float32, device="cpu") for ndim in (1, 2))


class Plan(NamedTuple):
    batch: Batch
    work_items: Tensor
    slots: Tensor
    counts: Tensor  # [2]: the number of work items, and of slots
    partials: Tensor  # [slots, heads, splits, state size]


class CpuAttentionOps:
    def __init__(self, launcher: Launcher, dtype: torch.dtype, *, has_fp8_cache: bool = False) -> None:
        if has_fp8_cache and not fp8_cache.IS_SUPPORTED:
            raise ValueError("An FP8 KV cache requires a processor with F16C")
        self._launcher, self._dtype = launcher, dtype
        self._cache_dtype = torch.int8 if has_fp8_cache else dtype
        self._decode_divisor = float(fp8_cache.DECODE_DIVISOR if has_fp8_cache else 1)

    def view_cache(self, memory: Tensor, shape: AttentionShape) -> Cache:
        page_elements = PAGE_SIZE * get_padded_head_dim(shape.head_dim)
        pages = memory.view(self._cache_dtype).view(-1, shape.num_kv_heads, 2, page_elements)
        return Cache(pages, shape, memory.shape[1] // self.get_bytes_per_token(shape))

    def get_bytes_per_token(self, shape: AttentionShape) -> int:
        _check_shape(shape)
        return 2 * shape.num_kv_heads * get_padded_head_dim(shape.head_dim) * self._cache_dtype.itemsize

    def apply_rope_and_cache(
        self, qkv: Tensor, batch: Batch, cache: Cache, transform: HeadTransform
    ) -> Tensor:
        norm_weights, normalizes_values, eps, cos_sin_cache, query_scales, key_scale, value_scale = transform
        num_heads, _, head_dim = cache.shape
        out = self._launcher.allocate((len(qkv), num_heads * head_dim), self._dtype)
        context = (self._get_batch_args(batch), cache.pages, cache.block_size, head_dim)
        norm = (_EMPTY_MATRIX if norm_weights is None else norm_weights, normalizes_values, float(eps))
        position_tables = (
            _EMPTY_MATRIX if cos_sin_cache is None else cos_sin_cache,
            _EMPTY_VECTOR if query_scales is None else query_scales,
        )
        args = (qkv, *context, norm, position_tables, (float(key_scale), float(value_scale)), out)
        self._launcher.launch(rope_and_cache_kernel, args, len(out), 8)
        return out

    def plan_attention(self, batch: Batch, cache: Cache) -> Plan:
        _, shape, block_size = cache
        num_tokens, num_slots = len(batch.positions), attention_plan.MAX_SPLIT_TOKENS
        state_size = get_padded_head_dim(shape.head_dim) + STATE_EXTRA
        plan = Plan(
            batch,
            work_items=self._launcher.allocate(
                (num_tokens + num_slots * attention_plan.MAX_SPLITS, 6), torch.int64
            ),
            slots=self._launcher.allocate((num_slots, 2), torch.int64),
            counts=self._launcher.allocate((2,), torch.int64),
            partials=self._launcher.allocate(
                (num_slots, shape.num_heads, attention_plan.MAX_SPLITS, state_size), torch.float32
            ),
        )
        tokens_per_item = attention_plan.MAX_ITEM_ROWS * shape.num_kv_heads // shape.num_heads
        target_items = -(-_ITEMS_PER_THREAD * torch.get_num_threads() // shape.num_kv_heads)
        args = (self._get_batch_args(batch), block_size, tokens_per_item, target_items, *plan[1:4])
        self._launcher.launch(attention_plan.plan_attention_kernel, args, num_tokens, ALL_ROWS)
        return plan

    def limit_output_rows(self, plan: Plan, cache: Cache, num_output_rows: Tensor) -> Plan:
        if not self._launcher.recording:
            return plan
        self._launcher.row_count = num_output_rows
        return self.plan_attention(plan.batch, cache)

    def compute_attention(self, queries: Tensor, cache: Cache, plan: Plan, params: AttentionParams) -> Tensor:
        scale, window, softcap, sinks, value_scale = params
        scale, value_scale = scale * self._decode_divisor, value_scale * self._decode_divisor
        queries = queries.unflatten(1, (cache.shape.num_heads, -1))
        out = self._launcher.allocate(queries.shape, self._dtype)
        context = (self._get_batch_args(plan.batch), cache.pages, cache.block_size, window or _NO_WINDOW)
        softmax = (scale, float(softcap or 0), _EMPTY_VECTOR if sinks is None else sinks)
        output = (plan.partials, value_scale, out)
        args = (queries, *context, softmax, plan.work_items, output)
        self._launcher.launch(_paged_attention_kernel, args, plan.counts[:1], 1, cache.shape.num_kv_heads)
        self._launcher.launch(_merge_partials_kernel, (plan.slots, output), plan.counts[1:], 1)
        return out.flatten(1)

    def _get_batch_args(self, batch: Batch) -> tuple[Tensor, ...]:
        return self._launcher.row_count, batch.positions, batch.table_rows, batch.block_tables


def _check_shape(shape: AttentionShape) -> None:
    """The kernels index fixed-size stack arrays without bounds checks."""
    num_heads, num_kv_heads, head_dim = shape
    if head_dim % LANES or head_dim > MAX_HEAD_DIM or num_heads > MAX_ITEM_ROWS * num_kv_heads:
        raise ValueError(
            f"The CPU backend supports a head_dim that is a multiple of {LANES} up to {MAX_HEAD_DIM}, and up "
            f"to {MAX_ITEM_ROWS} query heads for each KV head, got {shape}"
        )


def _paged_attention_kernel(args: Any, item: int, _: int, kv_head: int) -> None:
    queries, batch, pages, block_size, window, (scale, softcap, sinks), work_items, output = args[0]
    partials, value_scale, out = output
    _, positions, table_rows, tables = batch
    token = work_items[item, attention_plan.FIRST_TOKEN]
    num_tokens = work_items[item, attention_plan.NUM_TOKENS]
    split = work_items[item, attention_plan.SPLIT]
    head_dim = queries.shape[2]
    padded_dim = pages.shape[3] // PAGE_SIZE
    group_size = queries.shape[1] // pages.shape[1]
    rows = num_tokens * group_size

    tile_queries = allocate_stack_array(get_operand_dtype(pages), _STATE_SIZE, (rows, head_dim))
    state = allocate_stack_array(np.float32, _STATE_SIZE, (rows, padded_dim + STATE_EXTRA))
    scores = allocate_stack_array(np.float32, _SCORES_SIZE, (rows, CHUNK_SIZE))
    weights = allocate_stack_array(tile_queries.dtype, _SCORES_SIZE, (rows, CHUNK_SIZE))
    page_addresses = allocate_stack_array(np.int64, _LOOKUP_PAGES, (_LOOKUP_PAGES,))

    start = end = work_items[item, attention_plan.END]
    for member in range(num_tokens):
        start = min(start, positions[token + member] + 1 - window)
        for query in range(group_size):
            row, head = member * group_size + query, kv_head * group_size + query
            for column in range(0, head_dim, LANES):
                store(tile_queries, (row, column), load(queries, (token + member, head, column)))
            for column in range(0, state.shape[1], LANES):
                store(state, (row, column), splat(MIN_SCORE if column == padded_dim else 0))
            # A sink is the first score of the softmax, so only a token's first work item has it.
            if len(sinks) and split in (attention_plan.UNSPLIT, 0):
                store(state, (row, padded_dim), maximum(MIN_SCORE, sinks[head] * LOG2_E))
                state[row, padded_dim + LANES] = 1

    log2_scale = scale * LOG2_E
    for chunk in range(
        max(start // PAGE_SIZE * PAGE_SIZE, work_items[item, attention_plan.START]), end, CHUNK_SIZE
    ):
        for index in range(_LOOKUP_PAGES):
            page = get_page_index(
                tables, table_rows[token], min(chunk + index * PAGE_SIZE, end - 1), block_size
            )
            page_addresses[index] = get_address(pages, (page, kv_head))
        length = min(CHUNK_SIZE, end - chunk)
        _compute_scores(tile_queries, pages, page_addresses, length, scores)
        if softcap:
            for index in range(0, scores.size, LANES):
                store(scores, (0, index), apply_softcap(load(scores, (0, index)), softcap / scale))
        for member in range(num_tokens):
            visible_end = positions[token + member] + 1 - chunk
            for row in range(member * group_size, (member + 1) * group_size):
                _update_softmax(
                    scores, row, visible_end - window, min(visible_end, length), log2_scale, weights, state
                )
        _accumulate_values(weights, pages, page_addresses, length, state)

    for member in range(num_tokens):
        for query in range(group_size):
            row, head = member * group_size + query, kv_head * group_size + query
            if split == attention_plan.UNSPLIT:
                _store_output(state, row, value_scale, out, token + member, head)
            else:
                partial_index = (work_items[item, attention_plan.FIRST_SLOT] + member, head, split)
                for column in range(0, state.shape[1], LANES):
                    store(partials, (*partial_index, column), load(state, (row, column)))


def _merge_partials_kernel(args: Any, slot: int, _end: int, _column: int) -> None:
    slots, (partials, value_scale, out) = args[0]
    padded_dim = partials.shape[3] - STATE_EXTRA
    state = allocate_stack_array(np.float32, _STATE_SIZE, (1, partials.shape[3]))
    for head in range(partials.shape[1]):
        running_max = splat(MIN_SCORE)
        for split in range(slots[slot, attention_plan.NUM_SPLITS]):
            running_max = maximum(running_max, load(partials, (slot, head, split, padded_dim)))
        for split in range(slots[slot, attention_plan.NUM_SPLITS]):
            weight = exp2(load(partials, (slot, head, split, padded_dim)) - running_max, True)
            for column in range(0, partials.shape[3], LANES):
                accumulated = load(state, (0, column)) if split else splat(0)
                store(state, (0, column), accumulated + weight * load(partials, (slot, head, split, column)))
        _store_output(state, 0, value_scale, out, slots[slot, attention_plan.TOKEN], head)


@jit_helper
def _compute_scores(
    tile_queries: ndarray, pages: ndarray, page_addresses: ndarray, length: int, scores: ndarray
) -> None:
    """scores = tile_queries @ keys.T, while prefetching the same pages' values."""
    for first in range(0, length, TILE_WIDTH * PAGE_SIZE):
        columns = load_addresses(page_addresses, first // PAGE_SIZE, TILE_WIDTH)
        for row in range(0, len(tile_queries), TILE_HEIGHT):
            tiles = create_zero_tiles(TILE_HEIGHT, TILE_WIDTH)
            for tile in literal_unroll(tiles):
                if get_tile_height(tile) == min(TILE_HEIGHT, len(tile_queries) - row):
                    sums = _accumulate_key_tile(tile, tile_queries, row, pages, columns)
                    store_tile(sums, get_address(scores, (row, first)), scores.strides[0])


@jit_inline
def _accumulate_key_tile(sums: Tile, tile_queries: ndarray, row: int, pages: ndarray, columns: Any) -> Tile:
    for word in range(tile_queries.shape[1] // get_elements_per_word(pages)):
        if row == 0:
            for page in columns:
                prefetch(page + pages.strides[2] + word * VECTOR_BYTES)
        if is_fp8(pages):
            sums = add_fp8_products(sums, tile_queries, row, word, columns, word * VECTOR_BYTES)
        else:
            sums = add_products(sums, tile_queries, row, word, columns, word * VECTOR_BYTES)
    return sums


@jit_inline
def _update_softmax(
    scores: ndarray,
    row: int,
    low: int,
    high: int,
    scale: float,
    weights: ndarray,
    state: ndarray,
) -> None:
    """Convert a row's scores in [low, high) to weights, and rescale its state if the running max moves."""
    if low > 0 or high < CHUNK_SIZE:
        for column in range(0, CHUNK_SIZE, LANES):
            index = get_lane_indices() + column
            masked = select_less(index, high, load(scores, (row, column)), -math.inf)
            store(scores, (row, column), select_less(index, low, -math.inf, masked))
    chunk_max = splat(-math.inf)
    for column in range(0, CHUNK_SIZE, LANES):
        chunk_max = maximum(chunk_max, load(scores, (row, column)))

    padded_dim = state.shape[1] - STATE_EXTRA
    running_max, running_sum = load(state, (row, padded_dim)), load(state, (row, padded_dim + LANES))
    if any_less(running_max + _RESCALE_THRESHOLD, chunk_max * scale):
        new_max = reduce_max(chunk_max) * np.float32(scale)
        rescale = exp2(running_max - new_max, True)
        for column in range(0, padded_dim, LANES):
            store(state, (row, column), load(state, (row, column)) * rescale)
        running_max, running_sum = splat(new_max), running_sum * rescale
        store(state, (row, padded_dim), running_max)
    for column in range(0, CHUNK_SIZE, LANES):
        weight = exp2(load(scores, (row, column)) * scale - running_max, get_elements_per_word(weights) == 1)
        store(weights, (row, column), weight)
        running_sum += weight
    store(state, (row, padded_dim + LANES), running_sum)


@jit_helper
def _accumulate_values(
    weights: ndarray, pages: ndarray, page_addresses: ndarray, length: int, state: ndarray
) -> None:
    """state += weights @ values, while prefetching the next chunk's keys."""
    for column in range(0, state.shape[1] - STATE_EXTRA, TILE_WIDTH * LANES):
        for row in range(0, len(state), TILE_HEIGHT):
            start = get_address(state, (row, column))
            tiles = create_zero_tiles(TILE_HEIGHT, TILE_WIDTH)
            for tile in literal_unroll(tiles):
                if get_tile_height(tile) == min(TILE_HEIGHT, len(state) - row):
                    initial_sums = load_tile(tile, start, state.strides[0])
                    sums = _accumulate_value_tile(
                        initial_sums, weights, row, pages, page_addresses, column, length
                    )
                    store_tile(sums, start, state.strides[0])


@jit_inline
def _accumulate_value_tile(
    sums: Tile, weights: ndarray, row: int, pages: ndarray, page_addresses: ndarray, column: int, length: int
) -> Tile:
    # Stop at the last token's word: later slots may hold NaN, and 0 * NaN is NaN.
    page_bytes, page_words = pages.strides[2], PAGE_SIZE // get_elements_per_word(pages)
    for word in range((length - 1) // get_elements_per_word(pages) + 1):
        page, offset = word // page_words, word % page_words * (page_bytes // page_words) + 4 * column
        if row == 0:
            for line in range(TILE_WIDTH):
                prefetch(page_addresses[CHUNK_PAGES + page] + offset + line * VECTOR_BYTES)
        if is_fp8(pages):
            sums = add_fp8_products(sums, weights, row, word, page_addresses[page] + page_bytes, offset)
        else:
            sums = add_products(sums, weights, row, word, page_addresses[page] + page_bytes, offset)
    return sums


@jit_inline
def _store_output(state: ndarray, row: int, scale: float, out: ndarray, token: int, head: int) -> None:
    row_scale = scale / reduce_sum(load(state, (row, state.shape[1] - LANES)))
    for column in range(0, out.shape[2], LANES):
        store(out, (token, head, column), load(state, (row, column)) * row_scale)
