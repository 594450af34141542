"""Find a batch's sequences, and the groups of decoding sequences whose block tables share a prefix.

Each kernel runs one program for each block-table row. PADDED_ROWS is the row count, rounded up to a power of
two, and is the length of every per-sequence array.
"""

import triton
import triton.language as tl

from pagetide_kernels.triton.plan_helpers import find_sequence

# Reading a prefix once for a group takes a large tile, which costs about two small ones, and a merge.
MIN_PREFIX_LENGTH = tl.constexpr(256)
MIN_GROUP_SIZE = tl.constexpr(4)
MIN_KEYS_SAVED = tl.constexpr(8192)

_CHUNK_SIZE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["num_tokens", "small_tile_tokens"])
def find_sequences_kernel(
    table_rows: tl.tensor,  # [tokens]
    positions: tl.tensor,  # [tokens]
    block_tables: tl.tensor,  # [rows, table_stride]
    first_tokens: tl.tensor,  # out: the index of the sequence's first token in the batch
    token_counts: tl.tensor,  # out: its number of tokens in the batch
    start_positions: tl.tensor,  # out: the position of its first token
    prefix_block_ids: tl.tensor,  # out: the block that completes its first MIN_PREFIX_LENGTH tokens, or -1
    num_tokens: int,
    table_stride: int,
    small_tile_tokens: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    first_token, token_count = find_sequence(table_rows, num_tokens, row)
    start_position = tl.load(positions + first_token, token_count > 0, other=0)
    prefix_block_index: tl.constexpr = (MIN_PREFIX_LENGTH - 1) // BLOCK_SIZE
    may_share = (token_count <= small_tile_tokens) & (start_position // BLOCK_SIZE > prefix_block_index)
    tl.store(first_tokens + row, first_token)
    tl.store(token_counts + row, token_count)
    tl.store(start_positions + row, start_position)
    tl.store(
        prefix_block_ids + row,
        tl.load(block_tables + row * table_stride + prefix_block_index, may_share, other=-1),
    )


@triton.jit
def find_prefixes_kernel(
    block_tables: tl.tensor,
    start_positions: tl.tensor,
    prefix_block_ids: tl.tensor,
    leaders: tl.tensor,  # out: the first row with the same prefix block id, or -1
    common_lengths: tl.tensor,  # out: the number of keys that a sequence has in common with its leader
    table_stride: int,
    BLOCK_SIZE: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    prefix_block_id = tl.load(prefix_block_ids + row)
    leader = -1
    common_length = 0
    if prefix_block_id >= 0:
        other_rows = tl.arange(0, PADDED_ROWS)
        has_same_block = (
            tl.load(prefix_block_ids + other_rows, other_rows <= row, other=-1) == prefix_block_id
        )
        leader = tl.min(tl.where(has_same_block, other_rows, row))
        if leader != row:
            num_blocks = (
                tl.minimum(tl.load(start_positions + row), tl.load(start_positions + leader)) // BLOCK_SIZE
            )
            chunk = 0
            while chunk < num_blocks:
                index = chunk + tl.arange(0, _CHUNK_SIZE)
                own_blocks = tl.load(block_tables + row * table_stride + index, index < num_blocks, other=0)
                leader_blocks = tl.load(
                    block_tables + leader * table_stride + index, index < num_blocks, other=0
                )
                num_blocks = tl.min(tl.where(own_blocks != leader_blocks, index, num_blocks))
                chunk += _CHUNK_SIZE
            common_length = num_blocks * BLOCK_SIZE
            leader = tl.where(common_length >= MIN_PREFIX_LENGTH, leader, -1)
    tl.store(leaders + row, leader)
    tl.store(common_lengths + row, common_length)


@triton.jit
def get_prefix_group(
    token_counts: tl.tensor, leaders: tl.tensor, common_lengths: tl.tensor, PADDED_ROWS: tl.constexpr
) -> tuple:
    """Describe the prefix group of this program's sequence, or return zeros if it is too small to share.

    Returns the sequence's shared length, the group's maximum shared length, the group's token count, and the
    offset of the sequence's tokens in a list of all groups' tokens, ordered by group.
    """
    row = tl.program_id(0)
    leader = tl.load(leaders + row)
    shared_length, max_shared_length, group_tokens, group_offset = 0, 0, 0, 0
    if leader >= 0:
        other_rows = tl.arange(0, PADDED_ROWS)
        other_leaders = tl.load(leaders + other_rows, other_rows < tl.num_programs(0), other=-1)
        is_member = other_leaders == leader
        member_lengths = tl.load(common_lengths + other_rows, is_member, other=0)
        if (tl.sum(is_member.to(tl.int32)) >= MIN_GROUP_SIZE) & (tl.sum(member_lengths) >= MIN_KEYS_SAVED):
            other_counts = tl.load(token_counts + other_rows, other_leaders >= 0, other=0)
            max_shared_length = tl.max(member_lengths)
            shared_length = tl.where(row == leader, max_shared_length, tl.load(common_lengths + row))
            group_tokens = tl.sum(tl.where(is_member, other_counts, 0))
            group_offset = tl.sum(
                tl.where((other_leaders < leader) | (is_member & (other_rows < row)), other_counts, 0)
            )
    return shared_length, max_shared_length, group_tokens, group_offset
