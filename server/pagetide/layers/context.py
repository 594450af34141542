"""What the model runner and the layers that keep a cache share."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from pagetide.protocol.kv_cache import KVCacheSpec
from pagetide_kernels import Batch, StateBatch


class CachedLayer(Protocol):
    """A layer that keeps keys and values, or a recurrent state, between steps."""

    kv_cache_spec: KVCacheSpec

    def bind_cache(self, group_index: int, memory: Tensor, max_positions: int) -> None:
        """`memory` is [blocks, block bytes], and the block tables of group `group_index` index it."""


@dataclass
class ForwardContext:
    """What the layers of one forward pass share."""

    batches_by_group: list[Batch]  # the same tokens, with each KV cache group's block tables
    state_batch: StateBatch
    num_output_rows: Tensor  # see `AttentionOps.limit_output_rows`
    last_cached_layer: CachedLayer
    plans: dict[int, Any] = field(default_factory=dict)  # by group, each created by the group's first layer


class Block(Protocol):
    """A layer's mixer or MLP. It maps normalized hidden states to an update of the residual stream."""

    def __call__(self, x: Tensor, context: ForwardContext, /) -> Tensor: ...
