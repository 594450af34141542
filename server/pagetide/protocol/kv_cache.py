"""What each layer keeps in the KV cache, and how the layers' caches share one pool of blocks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The fraction of KV memory that padding of the last group of each spec may waste.
_MAX_PADDING_RATIO = 0.125
# Sizes the blocks of a model that has no attention layer.
_DEFAULT_BYTES_PER_TOKEN = 2048
# Of a block's bytes, where it can hold part of a recurrent state.
_STATE_BLOCK_ALIGNMENT = 1024
# The states that a block table row has columns for: the live one, and snapshots that a step loads or stores.
NUM_STATE_INDICES = 5


class PageFormat(NamedTuple):
    """Layers with equal formats can share an attention plan."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: str
    bytes_per_token: int


@dataclass(frozen=True)
class AttentionSpec:
    page_format: PageFormat

    def get_block_size(self, block_bytes: int) -> int:
        return block_bytes // self.page_format.bytes_per_token

    def count_skipped_tokens(self, position: int) -> int:
        """How many leading tokens no query at `position` or later attends to."""
        return 0

    def count_columns(self, num_tokens: int, block_bytes: int) -> int:
        """The block table entries that a sequence of `num_tokens` uses."""
        return -(-num_tokens // self.get_block_size(block_bytes))

    def count_max_columns(self, num_tokens: int, block_bytes: int) -> int:
        """The width of a block table."""
        return self.count_columns(num_tokens, block_bytes)

    def count_peak_blocks(self, num_tokens: int, chunk_tokens: int, block_bytes: int) -> int:
        """The most blocks that a sequence needs at once, if a step computes at most `chunk_tokens` of it."""
        return self.count_columns(num_tokens, block_bytes)


@dataclass(frozen=True)
class FullAttentionSpec(AttentionSpec):
    pass


@dataclass(frozen=True)
class SlidingWindowSpec(AttentionSpec):
    sliding_window: int

    def count_skipped_tokens(self, position: int) -> int:
        return max(0, position + 1 - self.sliding_window)

    def count_peak_blocks(self, num_tokens: int, chunk_tokens: int, block_bytes: int) -> int:
        # The attended span need not start at a block boundary.
        span_columns = self.count_columns(self.sliding_window - 1 + chunk_tokens, block_bytes) + 1
        return min(span_columns, self.count_columns(num_tokens, block_bytes))


@dataclass(frozen=True)
class RecurrentStateSpec:
    """A state is paged over ordinary blocks. The methods are those of `AttentionSpec`."""

    state_bytes: int  # of one sequence, whatever its length

    def count_columns(self, num_tokens: int, block_bytes: int) -> int:
        return -(-self.state_bytes // block_bytes)

    def count_max_columns(self, num_tokens: int, block_bytes: int) -> int:
        return NUM_STATE_INDICES * self.count_columns(num_tokens, block_bytes)

    def count_peak_blocks(self, num_tokens: int, chunk_tokens: int, block_bytes: int) -> int:
        """The live state, and a snapshot that it is loaded from."""
        return 2 * self.count_columns(num_tokens, block_bytes)


type KVCacheSpec = FullAttentionSpec | SlidingWindowSpec | RecurrentStateSpec


class LayerCacheIndex(NamedTuple):
    group_index: int  # selects the block table
    tensor_index: int  # selects the tensor that the table's block ids index


@dataclass(frozen=True)
class KVCacheLayout:
    """Layers with the same spec form groups, and a sequence has one block table for each group.

    A block is one row of every tensor, and belongs to one group at a time, so a block that one group frees
    can serve any other. A group with fewer bytes per token has more tokens in a block.
    """

    group_specs: tuple[KVCacheSpec, ...]
    layer_cache_indices: tuple[LayerCacheIndex, ...]
    block_size: int  # the tokens that a block hash covers. It divides each attention group's block size
    block_bytes: int  # in one tensor

    @property
    def num_tensors(self) -> int:
        return 1 + max(index.tensor_index for index in self.layer_cache_indices)

    @property
    def total_block_bytes(self) -> int:
        return self.num_tensors * self.block_bytes

    @property
    def num_state_blocks(self) -> int:
        """The blocks of one state, in all recurrent groups."""
        return sum(self.count_columns(0))

    def count_columns(self, num_tokens: int) -> list[int]:
        """For each group, the leading table entries that hold `num_tokens`, or state 0."""
        return [spec.count_columns(num_tokens, self.block_bytes) for spec in self.group_specs]

    def count_peak_blocks(self, num_tokens: int, chunk_tokens: int) -> int:
        """A pool of this many blocks can run a sequence of `num_tokens`, in chunks of `chunk_tokens`."""
        return sum(
            spec.count_peak_blocks(num_tokens, chunk_tokens, self.block_bytes) for spec in self.group_specs
        )


def plan_kv_cache_layout(layer_specs: Sequence[KVCacheSpec], block_size: int) -> KVCacheLayout:
    layers_by_spec: defaultdict[KVCacheSpec, list[int]] = defaultdict(list)
    for layer_index, spec in enumerate(layer_specs):
        layers_by_spec[spec].append(layer_index)
    group_size = _choose_group_size({spec: len(layers) for spec, layers in layers_by_spec.items()})

    group_specs: list[KVCacheSpec] = []
    layer_cache_indices = {}
    for spec, layer_indices in layers_by_spec.items():
        for count, layer_index in enumerate(layer_indices):
            if count % group_size == 0:
                group_specs.append(spec)
            layer_cache_indices[layer_index] = LayerCacheIndex(len(group_specs) - 1, count % group_size)
    token_sizes = [s.page_format.bytes_per_token for s in layers_by_spec if isinstance(s, AttentionSpec)]
    block_bytes = block_size * math.lcm(*token_sizes or [_DEFAULT_BYTES_PER_TOKEN])
    if any(isinstance(spec, RecurrentStateSpec) for spec in layers_by_spec):
        block_bytes = math.lcm(block_bytes, _STATE_BLOCK_ALIGNMENT)
    return KVCacheLayout(
        tuple(group_specs),
        tuple(layer_cache_indices[index] for index in range(len(layer_specs))),
        block_size,
        block_bytes,
    )


def _choose_group_size(layer_counts: Mapping[KVCacheSpec, int]) -> int:
    """The fewest groups with little padding, since each group costs a block table and an attention plan."""
    all_counts = list(layer_counts.values())
    # Checked separately, since these layers hold nearly all of a long context's memory.
    full_counts = [count for spec, count in layer_counts.items() if isinstance(spec, FullAttentionSpec)]
    sizes = [
        size
        for size in range(1, max(all_counts) + 1)
        if all(
            sum(-count % size for count in counts) <= _MAX_PADDING_RATIO * sum(counts)
            for counts in (all_counts, full_counts)
        )
    ]
    return min(sizes, key=lambda size: sum(-(-count // size) for count in all_counts))
