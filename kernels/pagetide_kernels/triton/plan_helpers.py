"""What the kernels that plan attention and Gated DeltaNet share. A plan is made of lists of int32 records."""

import triton
import triton.language as tl

_CHUNK_SIZE = tl.constexpr(1024)


@triton.jit
def find_sequence(table_rows: tl.tensor, num_tokens: int, row: tl.tensor) -> tuple:
    """Return the batch index of the first token with table row `row`, and the number of such tokens."""
    first_token = num_tokens
    token_count = 0
    for chunk in range(0, num_tokens, _CHUNK_SIZE):
        token = chunk + tl.arange(0, _CHUNK_SIZE)
        is_in_sequence = tl.load(table_rows + token, token < num_tokens, other=-1) == row
        first_token = tl.minimum(first_token, tl.min(tl.where(is_in_sequence, token, num_tokens)))
        token_count += tl.sum(is_in_sequence.to(tl.int32))
    return first_token, token_count


@triton.jit
def reserve_entries(counter: tl.tensor, amount: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counter, amount.to(tl.int64), sem="relaxed").to(tl.int32)


@triton.jit
def store_records(records: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(records + field, fields[field], mask)
