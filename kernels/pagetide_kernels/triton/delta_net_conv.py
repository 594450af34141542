"""Gated DeltaNet's causal convolution. It only reads states: a later launch stores the new inputs."""

import triton
import triton.language as tl

from pagetide_kernels.triton.delta_net_plan import get_state_pointers


@triton.jit(do_not_specialize=["num_tokens"])
def convolve_kernel(
    projected: tl.tensor,  # [tokens, WIDTH]
    conv_weight: tl.tensor,
    memory: tl.tensor,
    block_tables: tl.tensor,
    table_rows: tl.tensor,
    update_counts: tl.tensor,
    load_indices: tl.tensor,
    qkv: tl.tensor,  # [tokens, CHANNELS] float32 out, unwritten for a padding token
    num_tokens: int,
    table_stride: int,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    CONV_OFFSET: tl.constexpr,  # of the inputs within a state
    BLOCK_SIZE: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    first_channel, lane = tl.program_id(1) * TILE_CHANNELS, tl.arange(0, TILE_CHANNELS)[None, :]
    table_row = tl.load(table_rows + token, token < num_tokens, other=-1)
    update_count = tl.load(update_counts + token, token < num_tokens)
    load_index = tl.load(load_indices + token, token < num_tokens)
    total = tl.full([TILE_TOKENS, TILE_CHANNELS], 0, tl.float32)
    for tap in tl.static_range(CONV_SIZE):
        inputs = _load_inputs(
            projected + first_channel, token, tap, update_count, table_row >= 0,
            memory, block_tables + table_row * table_stride, load_index, CONV_OFFSET + first_channel,
            WIDTH, CHANNELS, CONV_SIZE, BLOCK_SIZE, STATE_BLOCKS, TILE_CHANNELS,
        )  # fmt: skip
        total += inputs * tl.load(conv_weight + tap * CHANNELS + first_channel + lane)
    output_pointers = qkv + token.to(tl.int64) * CHANNELS + first_channel + lane
    tl.store(output_pointers, total / (1 + tl.exp(-total)), table_row >= 0)


@triton.jit
def store_conv_inputs(
    projected: tl.tensor,
    memory: tl.tensor,
    table: tl.tensor,
    update_counts: tl.tensor,
    store_indices: tl.tensor,
    store_tokens: tl.tensor,  # one sequence's
    store_count: tl.tensor,
    load_index: tl.tensor,
    first_channel: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    PADDED_CONV_SIZE: tl.constexpr,
    CONV_OFFSET: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Each store continues from the one before, because that may have overwritten the loaded state."""
    tap, offset = tl.arange(0, PADDED_CONV_SIZE)[:, None], CONV_OFFSET + first_channel
    previous_index, previous_count = load_index, 0
    for store in range(store_count):
        token = tl.load(store_tokens + store)
        update_count, store_index = tl.load(update_counts + token), tl.load(store_indices + token)
        inputs = _load_inputs(
            projected + first_channel, token, tap, update_count - previous_count, tap < CONV_SIZE,
            memory, table, previous_index, offset,
            WIDTH, CHANNELS, CONV_SIZE, BLOCK_SIZE, STATE_BLOCKS, TILE_CHANNELS,
        )  # fmt: skip
        rows = get_state_pointers(
            memory, table, store_index, offset + tap * CHANNELS, tap < CONV_SIZE, BLOCK_SIZE, STATE_BLOCKS
        )
        # The rows shift, so a thread writes what another has read, and then reads what another has written.
        tl.debug_barrier()
        tl.store(rows + tl.arange(0, TILE_CHANNELS)[None, :], inputs, tap < CONV_SIZE)
        tl.debug_barrier()
        previous_index, previous_count = store_index, update_count


@triton.jit
def _load_inputs(
    projected: tl.tensor,
    token: tl.tensor,
    tap: tl.tensor,
    new_count: tl.tensor,
    mask: tl.tensor,
    memory: tl.tensor,
    table: tl.tensor,
    state_index: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Return input `tap` of `token`. The last `new_count` are in the batch, and the rest in the state."""
    lane, is_new = tl.arange(0, TILE_CHANNELS)[None, :], tap + new_count >= CONV_SIZE
    source_token = (token + tap - (CONV_SIZE - 1)).to(tl.int64)
    # Four values for each thread, as in float32, or the two loads would meet through shared memory.
    sources = tl.max_contiguous(projected + source_token * WIDTH + lane, [1, 4])
    new_inputs = tl.load(sources, mask & is_new, other=0.0).to(tl.float32)
    is_stored = mask & ~is_new & (tl.broadcast_to(state_index, mask.shape) >= 0)
    rows = get_state_pointers(
        memory, table, state_index, offset + (tap + new_count) * CHANNELS, is_stored, BLOCK_SIZE, STATE_BLOCKS
    )
    return new_inputs + tl.load(rows + lane, is_stored, other=0.0)
