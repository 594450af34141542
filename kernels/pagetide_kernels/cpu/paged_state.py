"""Access to a recurrent state, which is a float32 array paged over cache blocks.

`paged` is (memory [blocks, block size], block tables, blocks per state, table row): one sequence's states.
Offsets count floats.
"""

from typing import Any

from numpy import ndarray

from pagetide_kernels.cpu.simd import (
    LANES,
    get_address,
    jit_helper,
    jit_inline,
    load,
    splat,
    store,
)
from pagetide_kernels.ops.delta_net import NO_STATE

# A segment is this many vectors. Its 1024 bytes divide the size of a block, so it is contiguous.
SEGMENT_ROWS = 16


@jit_inline
def get_segment_address(paged: Any, state_index: int, offset: int, local: ndarray, first_row: int) -> int:
    """Locate a segment of the strip at `offset` in a state, or of the strip `local` for NO_STATE."""
    memory, tables, blocks_per_state, table_row = paged
    if state_index == NO_STATE:
        return get_address(local, first_row)
    entry, block_offset = divmod(offset + first_row * LANES, memory.shape[1])
    return get_address(memory, (tables[table_row, state_index * blocks_per_state + entry], block_offset))


@jit_inline
def fill_zeros(local: ndarray) -> None:
    for index in range(0, local.size, LANES):
        store(local, (0, index), splat(0))


@jit_helper
def copy_state(paged: Any, state_index: int, offset: int, local: ndarray, is_store: bool) -> None:
    """Copy `local` to a state at `offset` if `is_store`, and otherwise from it."""
    memory, tables, blocks_per_state, table_row = paged
    block_size = memory.shape[1]
    entry = state_index * blocks_per_state + offset // block_size
    # `start` is the index in `local` of a block's first float, so it is negative for a partial first block.
    for start in range(-(offset % block_size), local.size, block_size):
        block = tables[table_row, entry]
        for index in range(max(start, 0), min(start + block_size, local.size), LANES):
            if is_store:
                store(memory, (block, index - start), load(local, (0, index)))
            else:
                store(local, (0, index), load(memory, (block, index - start)))
        entry += 1
