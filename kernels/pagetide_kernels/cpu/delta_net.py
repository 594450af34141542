"""Gated DeltaNet in two kernels, the convolution and the delta rule. A task is one head of one sequence.

A state is each value head's matrix as strips [value dim / LANES, key dim, LANES], and then each query, key
and value head's convolution inputs [conv size, head dim]. The delta rule treats a matrix's columns
independently, so one strip stays in L1 for all of a sequence's tokens. That takes four multiply-adds for
each element and token, about as many as the chunked form.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.activation import apply_sigmoid_gate
from pagetide_kernels.cpu.launcher import ALL_ROWS, Launcher
from pagetide_kernels.cpu.norm import compute_inverse_rms
from pagetide_kernels.cpu.paged_state import SEGMENT_ROWS, copy_state, fill_zeros, get_segment_address
from pagetide_kernels.cpu.simd import (
    LANES,
    Vector,
    allocate_stack_array,
    get_address,
    get_elements_per_word,
    jit_inline,
    load,
    load_scalar,
    prefetch,
    reduce_sum,
    splat,
    store,
    view_address,
)
from pagetide_kernels.cpu.tiles import VECTOR_BYTES
from pagetide_kernels.ops.attention import Batch
from pagetide_kernels.ops.delta_net import NO_STATE, DeltaNetWeights, StateBatch
from pagetide_kernels.reference.delta_net import L2_NORM_EPS

MAX_HEAD_DIM, MAX_CONV_SIZE = 256, 16
_WINDOW_SIZE = (MAX_CONV_SIZE + 1) * MAX_HEAD_DIM
_STRIP_SIZE = MAX_HEAD_DIM * LANES
_SOFTPLUS_THRESHOLD = 20  # above it, softplus is the identity in float32
# The coefficients of one token in one value head.
DECAY, STRENGTH, QUERY_DOT_KEY = range(3)


class Plan(NamedTuple):
    batch: Batch
    state_batch: StateBatch
    starts: Tensor  # each sequence's first token, and then the number of tokens
    sequence_count: Tensor  # [1]


class CpuDeltaNetOps:
    def __init__(self, launcher: Launcher, dtype: torch.dtype) -> None:
        self._launcher, self._dtype = launcher, dtype

    def plan_delta_net(self, batch: Batch, state_batch: StateBatch) -> Plan:
        allocate, num_tokens = self._launcher.allocate, len(batch.table_rows)
        starts, count = allocate((num_tokens + 1,), torch.int64), allocate((1,), torch.int64)
        self._launcher.launch(_find_sequences_kernel, (batch.table_rows, starts, count), num_tokens, ALL_ROWS)
        return Plan(batch, state_batch, starts, count)

    def apply_delta_net(
        self, projected: Tensor, weights: DeltaNetWeights, memory: Tensor, plan: Plan
    ) -> Tensor:
        allocate, launch, num_tokens = self._launcher.allocate, self._launcher.launch, len(projected)
        num_key_heads, num_heads, key_dim, value_dim, conv_size = shape = weights.shape
        if max(key_dim, value_dim) > MAX_HEAD_DIM or conv_size > MAX_CONV_SIZE:
            raise ValueError(
                f"The CPU backend supports key_dim and value_dim up to {MAX_HEAD_DIM} and conv_size up to "
                f"{MAX_CONV_SIZE}, got {shape}"
            )
        sequences = (plan.starts, plan.batch.table_rows, *plan.state_batch)
        blocks_per_state = -(-shape.state_bytes // memory.shape[1])
        pages = (memory.view(torch.float32), plan.batch.block_tables, blocks_per_state)
        # Head-major, so that each task streams contiguous memory.
        queries_and_keys = allocate((2 * num_key_heads, num_tokens, key_dim), torch.float32)
        values = allocate((num_heads, num_tokens, value_dim), torch.float32)
        inputs = (projected, sequences, pages, queries_and_keys, values)
        conv_args = (*inputs, weights.conv_weight, L2_NORM_EPS)
        launch(_conv_kernel, conv_args, plan.sequence_count, 1, len(queries_and_keys) + num_heads)

        coefficients = allocate((num_heads, num_tokens, 3), torch.float32)
        out = allocate((num_tokens, num_heads * value_dim), self._dtype)
        gating, norm = (weights.decay_rates, weights.dt_bias), (weights.norm_weight, float(weights.eps))
        args = (*inputs, gating, norm, coefficients, out)
        launch(_delta_rule_kernel, args, plan.sequence_count, 1, num_heads)
        return out


def _find_sequences_kernel(args: Any, _first: int, num_tokens: int, _column: int) -> None:
    table_rows, starts, sequence_count = args[0]
    count = 0
    for token in range(num_tokens):
        if token == 0 or table_rows[token] != table_rows[token - 1]:
            starts[count] = token
            count += 1
    starts[count], sequence_count[0] = num_tokens, count


def _conv_kernel(args: Any, sequence: int, _: int, conv_head: int) -> None:
    """The convolution and SiLU of one query, key or value head, and the L2 norm of a query or key."""
    projected, sequences, pages, queries_and_keys, values, conv_weight, eps = args[0]
    starts, table_rows, load_indices, is_repeated, store_indices = sequences
    first_token, conv_size = starts[sequence], len(conv_weight)
    num_qk_heads, _, key_dim = queries_and_keys.shape
    if conv_head < num_qk_heads:
        out, head, first_channel = queries_and_keys, conv_head, conv_head * key_dim
    else:
        out, head = values, conv_head - num_qk_heads
        first_channel = num_qk_heads * key_dim + head * values.shape[2]
    head_dim, paged = out.shape[2], (*pages, table_rows[first_token])
    offset = len(values) * key_dim * values.shape[2] + first_channel * conv_size

    # One more row, past its end, holds the new input.
    window = allocate_stack_array(np.float32, _WINDOW_SIZE, (conv_size, head_dim))
    if load_indices[first_token] == NO_STATE:
        fill_zeros(window)
    else:
        copy_state(paged, load_indices[first_token], offset, window, False)
    for token in range(first_token, starts[sequence + 1]):
        shift = 0 if token == first_token and is_repeated[token] else 1
        sum_of_squares = splat(0)
        for column in range(0, head_dim, LANES):
            channel, total = first_channel + column, splat(0)
            prefetch(get_address(projected, (token + 2, channel)))
            store(window, (conv_size, column), load(projected, (token, channel)))
            for tap in range(conv_size):
                x = load(window, (tap + shift, column))
                store(window, (tap, column), x)
                total += x * load(conv_weight, (tap, channel))
            total = apply_sigmoid_gate(total, total, True)
            store(out, (head, token, column), total)
            sum_of_squares += total * total
        if conv_head < num_qk_heads:
            scale = 1 / math.sqrt(reduce_sum(sum_of_squares) + eps)
            for column in range(0, head_dim, LANES):
                store(out, (head, token, column), load(out, (head, token, column)) * scale)
        if store_indices[token] != NO_STATE:
            copy_state(paged, store_indices[token], offset, window, True)


def _delta_rule_kernel(args: Any, sequence: int, _: int, head: int) -> None:
    """Replaces the head's `values` with its outputs, and then normalizes and gates those into `out`."""
    projected, sequences, pages, queries_and_keys, values, gating, norm, coefficients, out = args[0]
    starts, table_rows, load_indices, is_repeated, store_indices = sequences
    first_token, end_token = starts[sequence], starts[sequence + 1]
    paged, load_index = (*pages, table_rows[first_token]), load_indices[first_token]
    num_key_heads, key_dim, value_dim = len(queries_and_keys) // 2, queries_and_keys.shape[2], values.shape[2]
    key_head = head * num_key_heads // len(values)
    queries, keys = queries_and_keys[key_head], queries_and_keys[num_key_heads + key_head]
    head_values, head_coefficients = values[head], coefficients[head]

    for token in range(first_token, end_token):
        _compute_coefficients(projected, queries, keys, gating, head, token, head_coefficients)
    if is_repeated[first_token]:
        head_coefficients[first_token, DECAY], head_coefficients[first_token, STRENGTH] = 1, 0

    # Holds the strip after a token with no store. Decoding reads and writes the cache blocks directly.
    local = allocate_stack_array(np.float32, _STRIP_SIZE, (key_dim, LANES))
    for column in range(0, value_dim, LANES):
        offset, source_index = (head * value_dim + column) * key_dim, load_index
        if load_index == NO_STATE:
            fill_zeros(local)
        # The convolution's inputs follow the last strip, so this offset is within the state.
        next_strip = get_segment_address(paged, load_index, offset + local.size, local, 0)
        for token in range(first_token, end_token):
            by_query = by_key = splat(0)
            for row in range(0, key_dim, SEGMENT_ROWS):
                source = get_segment_address(paged, source_index, offset, local, row)
                _prefetch_half_segment(next_strip, row)
                by_query, by_key = _multiply_segment(source, queries, keys, token, row, by_query, by_key)
            decay = head_coefficients[token, DECAY]
            error = load(head_values, (token, column)) - decay * by_key
            correction = head_coefficients[token, STRENGTH] * error
            # The query times the updated strip, without a third pass over it.
            output = decay * by_query + head_coefficients[token, QUERY_DOT_KEY] * correction
            store(head_values, (token, column), output * (1 / math.sqrt(key_dim)))
            for row in range(0, key_dim, SEGMENT_ROWS):
                source = get_segment_address(paged, source_index, offset, local, row)
                target = get_segment_address(paged, store_indices[token], offset, local, row)
                _prefetch_half_segment(next_strip, key_dim + row)
                _update_segment(source, target, decay, keys, token, row, correction)
            source_index = store_indices[token]

    z_column = 2 * num_key_heads * key_dim + (len(values) + head) * value_dim
    for token in range(first_token, end_token):
        _store_gated_norm(head_values, projected, z_column, norm, out, token, head * value_dim)


@jit_inline
def _compute_coefficients(
    projected: ndarray, queries: ndarray, keys: ndarray, gating: Any, head: int, token: int, out: ndarray
) -> None:
    decay_rates, dt_bias = gating
    a_column = projected.shape[1] - len(dt_bias) + head
    a, b = projected[token, a_column] + dt_bias[head], projected[token, a_column - len(dt_bias)]
    softplus = a if a > _SOFTPLUS_THRESHOLD else math.log1p(math.exp(a))
    out[token, DECAY], out[token, STRENGTH] = math.exp(-decay_rates[head] * softplus), 1 / (1 + math.exp(-b))
    products = splat(0)
    for column in range(0, keys.shape[1], LANES):
        products += load(queries, (token, column)) * load(keys, (token, column))
    out[token, QUERY_DOT_KEY] = reduce_sum(products)


@jit_inline
def _prefetch_half_segment(strip_address: int, num_visited_rows: int) -> None:
    """Over a token's two passes, this prefetches a whole strip at an even rate."""
    for line in range(SEGMENT_ROWS // 2):
        prefetch(strip_address + (num_visited_rows // 2 + line) * VECTOR_BYTES)


@jit_inline
def _multiply_segment(
    address: int,
    queries: ndarray,
    keys: ndarray,
    token: int,
    first_row: int,
    by_query: Vector,
    by_key: Vector,
) -> tuple[Vector, Vector]:
    """Add the segment's terms of query @ strip and key @ strip to `by_query` and `by_key`."""
    segment = view_address(np.float32, address, (SEGMENT_ROWS, LANES))
    odd_by_query = odd_by_key = splat(0)  # separate sums hide the latency of a multiply-add
    for pair in range(SEGMENT_ROWS // 2):
        even, odd, row = load(segment, 2 * pair), load(segment, 2 * pair + 1), first_row + 2 * pair
        by_query += even * load_scalar(queries, (token, row))
        by_key += even * load_scalar(keys, (token, row))
        odd_by_query += odd * load_scalar(queries, (token, row + 1))
        odd_by_key += odd * load_scalar(keys, (token, row + 1))
    return by_query + odd_by_query, by_key + odd_by_key


@jit_inline
def _update_segment(
    source: int, target: int, decay: float, keys: ndarray, token: int, first_row: int, correction: Vector
) -> None:
    """target = decay * source + outer(key, correction), for the segments at these addresses."""
    old = view_address(np.float32, source, (SEGMENT_ROWS, LANES))
    new = view_address(np.float32, target, (SEGMENT_ROWS, LANES))
    for row in range(SEGMENT_ROWS):
        store(new, row, decay * load(old, row) + load_scalar(keys, (token, first_row + row)) * correction)


@jit_inline
def _store_gated_norm(
    outputs: ndarray, projected: ndarray, z_column: int, norm: Any, out: ndarray, token: int, out_column: int
) -> None:
    weight, eps = norm
    scale = compute_inverse_rms(outputs, token, 0, len(weight), eps)
    for column in range(0, len(weight), LANES):
        prefetch(get_address(projected, (token + 2, z_column + column)))
        z = load(projected, (token, z_column + column))
        normalized = load(outputs, (token, column)) * scale * load(weight, column)
        gated = apply_sigmoid_gate(normalized * z, z, get_elements_per_word(out) == 1)
        store(out, (token, out_column + column), gated)
