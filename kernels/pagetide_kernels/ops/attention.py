"""The paged KV cache, RoPE and PagedAttention."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

# Block sizes are multiples of this, so that a CPU kernel's tile of keys never straddles two blocks.
BLOCK_SIZE_UNIT = 16


class AttentionShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class Batch(NamedTuple):
    """One step's tokens, flattened. A sequence's tokens are adjacent, at consecutive positions.

    The token at `position` is cached in block `block_tables[table_row, position // block_size]`, and
    attends to its sequence up to itself. Table entries and cache slots past that hold arbitrary values.
    In the buffers that a captured forward pass reads, padding with table row -1 follows the step's tokens.
    """

    token_ids: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    table_rows: Tensor  # [tokens] int32: the row of `block_tables` for the token's sequence
    block_tables: Tensor  # [max sequences, max blocks] int32

    def slice_tokens(self, count: int) -> "Batch":
        """Return a view of the first `count` tokens."""
        return Batch(
            self.token_ids[:count], self.positions[:count], self.table_rows[:count], self.block_tables
        )


class HeadTransform(NamedTuple):
    """What is applied to each head before attention, in this order. All tensors are float32."""

    qk_norm_weights: Tensor | None = None  # [2, head dim]: RMSNorm of queries, and of keys
    normalizes_values: bool = False  # RMSNorm with no weight. Only together with `qk_norm_weights`
    eps: float = 1e-6
    # [positions, rotary dim]: cosines, then sines. RoPE pairs the two halves of a head's first `rotary dim`.
    cos_sin_cache: Tensor | None = None
    query_scales: Tensor | None = None  # [positions]
    # Only for `Kernels.fp8_attention`: keys and values are divided by these as they are cached.
    key_scale: float = 1.0
    value_scale: float = 1.0


class AttentionParams(NamedTuple):
    """How the products of queries and keys become weights."""

    scale: float
    window: int | None = None  # a token attends to this many tokens, itself included
    softcap: float | None = None  # scaled scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads] float32: one more score in each softmax, whose value is zero
    value_scale: float = 1.0  # multiplies the output, only in `Kernels.fp8_attention`. `scale` has the keys'


class AttentionOps(Protocol):
    def get_bytes_per_token(self, shape: AttentionShape) -> int:
        """Return the size of one token in one layer's cache."""

    def view_cache(self, memory: Tensor, shape: AttentionShape) -> Any:
        """View memory from `MemoryOps.allocate_blocks` as a KV cache. Its width sets the block size."""

    def apply_rope_and_cache(self, qkv: Tensor, batch: Batch, cache: Any, transform: HeadTransform) -> Tensor:
        """Transform the heads, cache the keys and values, and return the queries [tokens, heads * head dim].

        `qkv` is [tokens, (heads + 2 * kv heads) * head dim]. If it has only the queries, nothing is cached.
        """

    def plan_attention(self, batch: Batch, cache: Any) -> Any:
        """Divide the batch's attention into work items, once for all caches with the shape of `cache`."""

    def limit_output_rows(self, plan: Any, cache: Any, num_output_rows: Tensor) -> Any:
        """Hint that later ops need only the first `num_output_rows` rows, and return a plan for those.

        `num_output_rows` is one int64 on the host, from 1 to the batch size. Later rows are undefined.
        """

    def compute_attention(self, queries: Tensor, cache: Any, plan: Any, params: AttentionParams) -> Tensor:
        """Return causal attention over the cached tokens, as [tokens, heads * head dim].

        A table entry is stale if its block ends before the window of its sequence's first token in the
        batch: the block's last position < position + 1 - window. A stale entry is a valid block id, but
        that block may belong to any sequence or hold NaN, and does not affect the result.
        """
