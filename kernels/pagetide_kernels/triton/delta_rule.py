"""The gated delta rule: token by token for short sequences, and in chunks on the tensor cores for long ones.

A program owns TILE_VALUES rows of one head's state matrix [value dim, key dim], so no other program reads or
writes them. Within a chunk that starts from the matrix S, with D[i, j] the decay from token j to token i,
d the decay from the chunk's start, e the decay to its end, and a row of K, Q and V for each token:

    T = inverse(I + beta * strictly_lower(D * K @ K.T)) * beta.T      P = lower(D * Q @ K.T)
    U = T @ (V - d * K @ S.T)        output = d * Q @ S.T + P @ U        S = d[-1] * S + (e * U).T @ K

T and P do not depend on S, so all chunks compute them in parallel.
"""

import triton
import triton.language as tl

from pagetide_kernels.reference.delta_net import L2_NORM_EPS
from pagetide_kernels.triton.delta_net_conv import store_conv_inputs
from pagetide_kernels.triton.delta_net_plan import (
    CHUNK_SIZE,
    CHUNK_WIDTH,
    MAX_RECURRENT_TOKENS,
    get_segment_end,
    get_state_pointers,
    load_sequence,
)

# One token's float32 factors for one head: its rows of T and P, then the scales of Q @ S.T, K @ S.T and U,
# and d. The scales include the L2 norms.
FACTORS_WIDTH = tl.constexpr(2 * CHUNK_SIZE.value + 4)

_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)
_INVERSION_LEVELS = tl.constexpr(CHUNK_SIZE.value.bit_length() - 1)


@triton.jit
def run_recurrent_kernel(
    projected: tl.tensor,  # [tokens, WIDTH]
    qkv: tl.tensor,  # [tokens, CHANNELS] float32: the convolution's output
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    memory: tl.tensor,
    block_tables: tl.tensor,
    update_counts: tl.tensor,
    store_indices: tl.tensor,
    store_tokens: tl.tensor,
    sequences: tl.tensor,
    sequence_count: tl.tensor,
    outputs: tl.tensor,  # [tokens, HEADS, VALUE_DIM] float32
    table_stride: int,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    PADDED_CONV_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """To save a launch, the programs after the matrices' tiles store every sequence's convolution inputs."""
    MATRIX_TILES: tl.constexpr = HEADS * VALUE_DIM // TILE_VALUES
    tile, sequence = tl.program_id(0), tl.program_id(1)
    if sequence >= tl.load(sequence_count):
        return
    first_token, token_count, table, load_index, store_count = load_sequence(
        sequences, sequence, block_tables, table_stride
    )
    if tile >= MATRIX_TILES:
        store_conv_inputs(
            projected, memory, table, update_counts, store_indices, store_tokens + first_token, store_count,
            load_index, (tile - MATRIX_TILES) * TILE_CHANNELS, WIDTH, CHANNELS, CONV_SIZE, PADDED_CONV_SIZE,
            HEADS * VALUE_DIM * KEY_DIM, BLOCK_SIZE, STATE_BLOCKS, TILE_CHANNELS,
        )  # fmt: skip
    elif token_count <= MAX_RECURRENT_TOKENS:
        row, head = tile * TILE_VALUES + tl.arange(0, TILE_VALUES)[:, None], tile * TILE_VALUES // VALUE_DIM
        key_column = head // (HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
        state = _load_matrix(memory, table, load_index, row, KEY_DIM, BLOCK_SIZE, STATE_BLOCKS)
        for index in range(token_count):
            token = (first_token + index).to(tl.int64)
            store_index, inputs = tl.load(store_indices + token), qkv + token * CHANNELS
            query, key = tl.load(inputs + key_column), tl.load(inputs + KEY_HEADS * KEY_DIM + key_column)
            value = tl.load(inputs + 2 * KEY_HEADS * KEY_DIM + row)
            beta, log_decay = _compute_gates(
                projected, decay_rates, dt_bias, update_counts, token, head, token >= 0, WIDTH, HEADS
            )
            key *= _compute_l2_scales(key)[:, None]
            query *= _compute_l2_scales(query)[:, None] * KEY_DIM**-0.5
            state *= tl.exp(log_decay)
            state += beta * (value - tl.sum(state * key, 1, keep_dims=True)) * key
            tl.store(outputs + token * (HEADS * VALUE_DIM) + row, tl.sum(state * query, 1, keep_dims=True))
            if store_index >= 0:
                _store_matrix(state, memory, table, store_index, row, BLOCK_SIZE, STATE_BLOCKS)


@triton.jit
def factorize_chunks_kernel(
    projected: tl.tensor,
    qkv: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    update_counts: tl.tensor,
    chunks: tl.tensor,
    chunk_count: tl.tensor,
    factors: tl.tensor,  # [tokens, HEADS, FACTORS_WIDTH] out
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    head, index = tl.program_id(0), tl.arange(0, CHUNK_SIZE)
    row, column = index[:, None], index[None, :]
    TILE_DIM: tl.constexpr = 32 if KEY_DIM > 32 else KEY_DIM  # whole heads would spill registers
    key_column = head // (HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, TILE_DIM)[None, :]
    # Values hoisted out of the outer loop would spill, here and in `run_chunks_kernel`.
    for chunk in tl.range(
        tl.program_id(1), tl.load(chunk_count).to(tl.int32), tl.num_programs(1), disable_licm=True
    ):
        record = chunks + chunk * CHUNK_WIDTH
        token, mask = tl.load(record).to(tl.int64) + index, index < tl.load(record + 1)
        beta, log_decay = _compute_gates(
            projected, decay_rates, dt_bias, update_counts, token, head, mask, WIDTH, HEADS
        )
        query_keys = tl.full([CHUNK_SIZE, CHUNK_SIZE], 0, tl.float32)
        key_keys = tl.full([CHUNK_SIZE, CHUNK_SIZE], 0, tl.float32)
        query_squares = tl.full([CHUNK_SIZE, TILE_DIM], 0, tl.float32)
        key_squares = tl.full([CHUNK_SIZE, TILE_DIM], 0, tl.float32)
        for start in range(0, KEY_DIM, TILE_DIM):
            inputs = qkv + token[:, None] * CHANNELS + key_column + start
            query = tl.load(inputs, mask[:, None], other=0.0)
            key = tl.load(inputs + KEY_HEADS * KEY_DIM, mask[:, None], other=0.0)
            # After a large decay, a head's output is one of these sums, and its norm amplifies their error.
            query_keys = tl.dot(query, tl.trans(key), query_keys, input_precision="tf32x3")
            key_keys = tl.dot(key, tl.trans(key), key_keys, input_precision=PRECISION)
            query_squares += query * query
            key_squares += key * key
        query_scales = tl.rsqrt(tl.sum(query_squares, 1) + _L2_NORM_EPS) * KEY_DIM**-0.5
        key_scales = tl.rsqrt(tl.sum(key_squares, 1) + _L2_NORM_EPS)

        # After one large decay, differences of a float32 sum would lose the small ones.
        cumulative = tl.cumsum(log_decay.to(tl.float64), 0)
        log_decays = tl.where(row > column, (cumulative[:, None] - cumulative[None, :]).to(tl.float32), 0.0)
        scaled_decays = tl.where(row >= column, tl.exp(log_decays) * key_scales[None, :], 0.0)
        inverse = _invert_unit_lower((beta * key_scales)[:, None] * key_keys * scaled_decays, PRECISION)
        start_decay = tl.exp(cumulative.to(tl.float32))
        total = tl.sum(tl.where(index == CHUNK_SIZE - 1, cumulative, 0.0))
        end_decay = tl.exp((total - cumulative).to(tl.float32))
        output = factors + (token * HEADS + head) * FACTORS_WIDTH
        tl.store(output[:, None] + column, inverse * beta[None, :], mask[:, None])
        output += CHUNK_SIZE
        tl.store(output[:, None] + column, query_scales[:, None] * query_keys * scaled_decays, mask[:, None])
        output += CHUNK_SIZE
        tl.store(output, start_decay * query_scales, mask)
        tl.store(output + 1, start_decay * key_scales, mask)
        tl.store(output + 2, end_decay * key_scales, mask)
        tl.store(output + 3, start_decay, mask)


@triton.jit
def run_chunks_kernel(
    qkv: tl.tensor,
    factors: tl.tensor,
    memory: tl.tensor,
    block_tables: tl.tensor,
    store_indices: tl.tensor,
    store_tokens: tl.tensor,
    sequences: tl.tensor,
    long_sequences: tl.tensor,
    long_sequence_count: tl.tensor,
    outputs: tl.tensor,
    table_stride: int,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Every product is transposed, so that its rows are the state's and its columns are tokens."""
    tile, index = tl.program_id(0), tl.arange(0, CHUNK_SIZE)
    row, head = tile * TILE_VALUES + tl.arange(0, TILE_VALUES)[:, None], tile * TILE_VALUES // VALUE_DIM
    key_column = head // (HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    num_entries = tl.load(long_sequence_count).to(tl.int32)
    for entry in tl.range(tl.program_id(1), num_entries, tl.num_programs(1), disable_licm=True):
        first_token, token_count, table, load_index, store_count = load_sequence(
            sequences, tl.load(long_sequences + entry), block_tables, table_stride
        )
        state = _load_matrix(memory, table, load_index, row, KEY_DIM, BLOCK_SIZE, STATE_BLOCKS)
        segment_start = first_token
        for segment in range(store_count + 1):
            segment_end = get_segment_end(store_tokens, first_token, token_count, store_count, segment)
            for start in range(segment_start, segment_end, CHUNK_SIZE):
                token, mask = (start + index).to(tl.int64), start + index < segment_end
                inputs, own_factors = qkv + token * CHANNELS, factors + (token * HEADS + head) * FACTORS_WIDTH
                key = tl.load(inputs[:, None] + KEY_HEADS * KEY_DIM + key_column, mask[:, None], other=0.0)
                query = tl.load(inputs[:, None] + key_column, mask[:, None], other=0.0)
                value = tl.load(inputs[None, :] + 2 * KEY_HEADS * KEY_DIM + row, mask[None, :], other=0.0)
                t = tl.load(own_factors[:, None] + index[None, :], mask[:, None], other=0.0)
                p = tl.load(own_factors[:, None] + CHUNK_SIZE + index[None, :], mask[:, None], other=0.0)
                scales = own_factors[None, :] + 2 * CHUNK_SIZE
                query_scales = tl.load(scales, mask[None, :], other=0.0)
                key_scales = tl.load(scales + 1, mask[None, :], other=0.0)
                update_scales = tl.load(scales + 2, mask[None, :], other=0.0)
                last_token = tl.minimum(start + CHUNK_SIZE, segment_end).to(tl.int64) - 1
                decay = tl.load(factors + (last_token * HEADS + head) * FACTORS_WIDTH + 2 * CHUNK_SIZE + 3)

                error = value - key_scales * tl.dot(state, tl.trans(key), input_precision=PRECISION)
                output = query_scales * tl.dot(state, tl.trans(query), input_precision=PRECISION)
                update = tl.dot(error, tl.trans(t), input_precision=PRECISION)
                output = tl.dot(update, tl.trans(p), output, input_precision=PRECISION)
                tl.store(outputs + token[None, :] * (HEADS * VALUE_DIM) + row, output, mask[None, :])
                state = tl.dot(update * update_scales, key, state * decay, input_precision=PRECISION)
            if segment < store_count:
                store_index = tl.load(store_indices + segment_end - 1)
                _store_matrix(state, memory, table, store_index, row, BLOCK_SIZE, STATE_BLOCKS)
            segment_start = segment_end


@triton.jit
def _compute_gates(
    projected: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    update_counts: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple:
    """Return beta and the decay's logarithm. Both are 0 for a masked or repeated token."""
    inputs = projected + token * WIDTH + (WIDTH - 2 * HEADS) + head
    b = tl.load(inputs, mask, other=0.0).to(tl.float32)
    a = tl.load(inputs + HEADS, mask, other=0.0).to(tl.float32) + tl.load(dt_bias + head)
    softplus = tl.where(a > 0, a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    updates_state = tl.load(update_counts + token, mask, other=0) > 0
    log_decay = -tl.load(decay_rates + head) * softplus
    return tl.where(updates_state, 1 / (1 + tl.exp(-b)), 0.0), tl.where(updates_state, log_decay, 0.0)


@triton.jit
def _compute_l2_scales(rows: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(rows * rows, 1) + _L2_NORM_EPS)


@triton.jit
def _invert_unit_lower(matrix: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return inverse(I + strictly_lower(matrix)), by doubling the size of the inverted diagonal blocks.

    Every intermediate is part of the result. A power series would have huge terms when keys are similar.
    """
    row, column = tl.arange(0, CHUNK_SIZE)[:, None], tl.arange(0, CHUNK_SIZE)[None, :]
    lower = tl.where(row > column, matrix, 0.0)
    inverse = tl.where(row == column, 1.0, 0.0) - tl.where((row ^ column) == 1, lower, 0.0)
    for level in range(1, _INVERSION_LEVELS):
        corners = tl.where((row ^ column) >> level == 1, lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit
def _load_matrix(
    memory: tl.tensor,
    table: tl.tensor,
    state_index: tl.tensor,
    row: tl.tensor,
    KEY_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
) -> tl.tensor:
    mask = tl.broadcast_to(state_index, row.shape) >= 0  # the interpreter cannot broadcast a scalar mask
    rows = get_state_pointers(memory, table, state_index, row * KEY_DIM, mask, BLOCK_SIZE, STATE_BLOCKS)
    state = tl.load(rows + tl.arange(0, KEY_DIM)[None, :], mask, other=0.0)
    tl.debug_barrier()  # a store in place may come from a different thread than the load
    return state


@triton.jit
def _store_matrix(
    state: tl.tensor,
    memory: tl.tensor,
    table: tl.tensor,
    state_index: tl.tensor,
    row: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
) -> None:
    offset = row * state.shape[1]
    rows = get_state_pointers(memory, table, state_index, offset, row >= 0, BLOCK_SIZE, STATE_BLOCKS)
    tl.store(rows + tl.arange(0, state.shape[1])[None, :], state)
