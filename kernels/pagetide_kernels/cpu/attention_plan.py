"""Divide a batch's attention into work items: adjacent tokens against a range of one sequence's keys.

Most tokens are in one work item. A token is in several, each with a partial result, if its context is split
to occupy idle threads or starts with a prefix that adjacent tokens share.
"""

from typing import Any

from numpy import ndarray

from pagetide_kernels.cpu.kv_cache import PAGE_SIZE
from pagetide_kernels.cpu.simd import jit_helper

MAX_ITEM_ROWS = 48  # tokens times the query heads of one KV head
MAX_SPLITS = 8
MAX_SPLIT_TOKENS = 64
MIN_SPLIT_LENGTH = 128  # a shorter KV split costs more to merge than it saves

# The fields of a work item. It writes the final output if its SPLIT is UNSPLIT.
FIRST_TOKEN, NUM_TOKENS, START, END, FIRST_SLOT, SPLIT = range(6)
UNSPLIT = -1
# The fields of a slot, which collects one token's partial results.
TOKEN, NUM_SPLITS = range(2)


def plan_attention_kernel(args: Any, _first: int, _end: int, _column: int) -> None:
    batch, block_size, tokens_per_item, target_items, work_items, slots, counts = args[0]
    num_tokens, positions, table_rows, _ = batch
    batch_size = num_tokens[0]
    counts[0] = counts[1] = token = 0
    while token < batch_size:
        limit = min(batch_size, token + tokens_per_item)
        end, shared_length = _find_shared_prefix(batch, block_size, token, limit)
        if end - token < 2 or counts[1] + end - token > MAX_SPLIT_TOKENS:
            end, shared_length = token + 1, 0
            while end < limit and table_rows[end] == table_rows[token]:
                end += 1
        common_length = shared_length or positions[end - 1] + 1
        num_splits = min((target_items * (end - token) + batch_size - 1) // batch_size, MAX_SPLITS - 1)
        num_splits = max(1, min(num_splits, common_length // MIN_SPLIT_LENGTH))
        if not shared_length and (num_splits == 1 or counts[1] + end - token > MAX_SPLIT_TOKENS):
            _add_work_item(work_items, counts, token, end - token, 0, common_length, 0, UNSPLIT)
        else:
            split_length = (
                (common_length + num_splits * PAGE_SIZE - 1) // (num_splits * PAGE_SIZE) * PAGE_SIZE
            )
            for split in range(num_splits):
                stop = min((split + 1) * split_length, common_length)
                _add_work_item(
                    work_items, counts, token, end - token, split * split_length, stop, counts[1], split
                )
            for member in range(token, end):
                if shared_length:
                    stop = positions[member] + 1
                    _add_work_item(work_items, counts, member, 1, shared_length, stop, counts[1], num_splits)
                slots[counts[1], TOKEN] = member
                slots[counts[1], NUM_SPLITS] = num_splits + (shared_length > 0)
                counts[1] += 1
        token = end


@jit_helper
def _find_shared_prefix(batch: Any, block_size: int, first: int, limit: int) -> tuple[int, int]:
    """Return the end of the run of decode tokens from `first` that share a prefix, and its length."""
    num_tokens, positions, table_rows, tables = batch
    num_blocks, end = positions[first] // block_size, first
    while end < limit and (end + 1 == num_tokens[0] or table_rows[end + 1] != table_rows[end]):
        num_equal, max_equal = 0, min(num_blocks, positions[end] // block_size)
        while (
            num_equal < max_equal
            and tables[table_rows[end], num_equal] == tables[table_rows[first], num_equal]
        ):
            num_equal += 1
        # Stop at a token that would shorten the shared prefix by more than half.
        if num_equal * block_size < MIN_SPLIT_LENGTH or (end > first + 1 and 2 * num_equal < num_blocks):
            break
        num_blocks, end = num_equal, end + 1
    return end, num_blocks * block_size


@jit_helper
def _add_work_item(work_items: ndarray, counts: ndarray, *fields: int) -> None:
    first_token, num_tokens, start, end, first_slot, split = fields
    row = counts[0]
    work_items[row, FIRST_TOKEN], work_items[row, NUM_TOKENS] = first_token, num_tokens
    work_items[row, START], work_items[row, END] = start, end
    work_items[row, FIRST_SLOT], work_items[row, SPLIT] = first_slot, split
    counts[0] += 1
