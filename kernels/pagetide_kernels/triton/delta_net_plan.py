"""Find a batch's sequences, their stores and their chunks on the device, and address their paged states.

A state is float32: the matrices [value heads, value dim, key dim], then the convolution's inputs
[conv size, channels], oldest first. Blocks hold a multiple of 256 values, so an aligned row of up to 256
never straddles two. A long sequence is divided into segments that end at its stores, and those into chunks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.attention import Batch
from pagetide_kernels.ops.delta_net import StateBatch
from pagetide_kernels.triton.plan_helpers import find_sequence, reserve_entries, store_records

MAX_RECURRENT_TOKENS = tl.constexpr(16)  # a sequence with more tokens in the batch is long
CHUNK_SIZE = tl.constexpr(32)
# The widths of the int32 records.
SEQUENCE_WIDTH = tl.constexpr(8)  # first token, token count, table row, load index, store count
CHUNK_WIDTH = tl.constexpr(2)  # first token, token count

_SCAN_SIZE = tl.constexpr(512)


class Plan(NamedTuple):
    table_rows: Tensor
    block_tables: Tensor
    store_indices: Tensor
    update_counts: Tensor  # [tokens]: the sequence's tokens that have updated its state, up to this one
    load_indices: Tensor  # [tokens]: the sequence's, at each of its tokens
    store_tokens: Tensor  # [tokens]: the batch indices of a sequence's stores, listed from its first token
    sequences: Tensor  # [capacity, SEQUENCE_WIDTH]
    sequence_count: Tensor
    long_sequences: Tensor  # [capacity]: indices into `sequences`
    long_sequence_count: Tensor
    chunks: Tensor  # [tokens, CHUNK_WIDTH]
    chunk_count: Tensor


def create_plan(batch: Batch, state_batch: StateBatch) -> Plan:
    tables, num_tokens = batch.block_tables, len(batch.table_rows)
    capacity = min(num_tokens, len(tables))
    counts = tables.new_zeros(3, 2, dtype=torch.int64)  # each is aligned to 16 bytes
    plan = Plan(
        batch.table_rows,
        tables,
        state_batch.store_indices,
        update_counts=tables.new_empty(num_tokens),
        load_indices=tables.new_empty(num_tokens),
        store_tokens=tables.new_empty(num_tokens),
        sequences=tables.new_empty(capacity, SEQUENCE_WIDTH.value),
        sequence_count=counts[0],
        long_sequences=tables.new_empty(capacity),
        long_sequence_count=counts[1],
        chunks=tables.new_empty(num_tokens, CHUNK_WIDTH.value),
        chunk_count=counts[2],
    )
    _plan_sequences_kernel[(len(tables),)](
        batch.table_rows, *state_batch, plan.update_counts, plan.load_indices, plan.store_tokens,
        plan.sequences, plan.sequence_count, plan.long_sequences, plan.long_sequence_count,
        plan.chunks, plan.chunk_count, num_tokens, maxnreg=128,
    )  # fmt: skip
    return plan


@triton.jit(do_not_specialize=["num_tokens"])
def _plan_sequences_kernel(
    table_rows: tl.tensor,
    first_load_indices: tl.tensor,
    is_repeated: tl.tensor,
    store_indices: tl.tensor,
    update_counts: tl.tensor,  # this and the later tensors are the outputs that `Plan` describes
    load_indices: tl.tensor,
    store_tokens: tl.tensor,
    sequences: tl.tensor,
    sequence_count: tl.tensor,
    long_sequences: tl.tensor,
    long_sequence_count: tl.tensor,
    chunks: tl.tensor,
    chunk_count: tl.tensor,
    num_tokens: int,
) -> None:
    """One program for each table row. The order of the lists' entries never affects a result."""
    row, lane, one = tl.program_id(0), tl.arange(0, _SCAN_SIZE), tl.full([], 1, tl.int32)
    first_token, token_count = find_sequence(table_rows, num_tokens, row)
    if token_count == 0:
        return
    load_index, num_repeated = tl.load(first_load_indices + first_token), tl.load(is_repeated + first_token)
    store_count = 0
    for start in range(0, token_count, _SCAN_SIZE):
        token, mask = first_token + start + lane, start + lane < token_count
        tl.store(update_counts + token, start + lane + 1 - num_repeated, mask)
        tl.store(load_indices + token, load_index, mask)
        has_store = (tl.load(store_indices + token, mask, other=-1) >= 0).to(tl.int32)
        tl.store(store_tokens + first_token + store_count + tl.cumsum(has_store, 0) - 1, token, has_store > 0)
        store_count += tl.sum(has_store)
    sequence = reserve_entries(sequence_count, one)
    store_records(
        sequences + sequence * SEQUENCE_WIDTH,
        (first_token, token_count, row, load_index, store_count),
        one > 0,
    )

    if token_count > MAX_RECURRENT_TOKENS:
        tl.store(long_sequences + reserve_entries(long_sequence_count, one), sequence)
        tl.debug_barrier()  # other threads wrote `store_tokens`
        segment_start = first_token
        for segment in range(store_count + 1):
            segment_end = get_segment_end(store_tokens, first_token, token_count, store_count, segment)
            num_chunks = (segment_end - segment_start + CHUNK_SIZE - 1) // CHUNK_SIZE
            first_chunk = reserve_entries(chunk_count, num_chunks)
            for start in range(0, num_chunks, _SCAN_SIZE):
                chunk_start = segment_start + (start + lane) * CHUNK_SIZE
                store_records(
                    chunks + (first_chunk + start + lane) * CHUNK_WIDTH,
                    (chunk_start, tl.minimum(segment_end - chunk_start, CHUNK_SIZE)),
                    chunk_start < segment_end,
                )
            segment_start = segment_end


@triton.jit
def load_sequence(
    sequences: tl.tensor, index: tl.tensor, block_tables: tl.tensor, table_stride: int
) -> tuple:
    """Return a sequence's first token, token count, block table, load index and store count."""
    record = sequences + index * SEQUENCE_WIDTH
    table = block_tables + tl.load(record + 2) * table_stride
    return tl.load(record), tl.load(record + 1), table, tl.load(record + 3), tl.load(record + 4)


@triton.jit
def get_segment_end(
    store_tokens: tl.tensor,
    first_token: tl.tensor,
    token_count: tl.tensor,
    store_count: tl.tensor,
    segment: tl.tensor,
) -> tl.tensor:
    """The last segment has the tokens after the last store, and may be empty."""
    last_token = first_token + token_count - 1
    return tl.load(store_tokens + first_token + segment, segment < store_count, other=last_token) + 1


@triton.jit
def get_state_pointers(
    memory: tl.tensor,  # [blocks, BLOCK_SIZE]
    table: tl.tensor,
    state_index: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
) -> tl.tensor:
    block = tl.load(table + state_index * STATE_BLOCKS + offset // BLOCK_SIZE, mask, other=0)
    # Every offset is a multiple of 16. The compiler vectorizes a row's access only if it can prove that.
    return memory + block.to(tl.int64) * BLOCK_SIZE + offset % BLOCK_SIZE // 16 * 16
