"""The sizes of one decoder layer for memory estimates, sharding and the self-check. Imports no torch."""

from dataclasses import dataclass, replace
from typing import Any, Self

from pagetide.distributed.shard import get_padded_shard_size


@dataclass(frozen=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope_parameters: dict[str, Any]  # `rope_type`, `rope_theta` and that type's own parameters
    sliding_window: int | None = None
    scale: float | None = None  # of the scores. Default: head_dim ** -0.5
    has_output_gate: bool = False
    shares_kv: bool = False  # it reads the cache of the last earlier layer with the same window

    @property
    def projection_width(self) -> int:
        """The total width of its input and output projections, apart from the hidden size."""
        num_kv_heads = 0 if self.shares_kv else self.num_kv_heads
        return ((2 + self.has_output_gate) * self.num_heads + 2 * num_kv_heads) * self.head_dim

    def describe_heads(self) -> str:
        return f"{self.num_heads} heads and {self.num_kv_heads} KV heads"

    def can_shard(self, world_size: int) -> bool:
        """Ranks that outnumber the KV heads replicate them."""
        kv_heads = self.num_kv_heads
        return self.num_heads % world_size == 0 and 0 in (kv_heads % world_size, world_size % kv_heads)

    def get_shard_config(self, world_size: int) -> Self:
        return replace(
            self, num_heads=self.num_heads // world_size, num_kv_heads=max(1, self.num_kv_heads // world_size)
        )


@dataclass(frozen=True)
class DeltaNetConfig:
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int

    @property
    def projection_width(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * (3 * self.value_dim + 2)

    def describe_heads(self) -> str:
        return f"{self.num_key_heads} linear attention key heads"

    def can_shard(self, world_size: int) -> bool:
        return self.num_key_heads % world_size == 0

    def get_shard_config(self, world_size: int) -> Self:
        return replace(
            self,
            num_key_heads=self.num_key_heads // world_size,
            num_value_heads=self.num_value_heads // world_size,
        )


@dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert


@dataclass(frozen=True)
class LayerConfig:
    mixer: AttentionConfig | DeltaNetConfig
    intermediate_size: int  # of the dense MLP or the shared expert; 0 if there is neither
    moe: MoEConfig | None = None
    per_layer_input_size: int = 0  # the width of the layer's own token embedding

    @property
    def active_width(self) -> int:
        """The matrices that one token is multiplied by hold this many times the hidden size."""
        width = self.mixer.projection_width + 3 * (self.intermediate_size + self.per_layer_input_size)
        return width + (
            self.moe.num_experts + 3 * self.moe.top_k * self.moe.intermediate_size if self.moe else 0
        )

    @property
    def inactive_width(self) -> int:
        """Likewise, for the experts that a token is not routed to."""
        return 3 * (self.moe.num_experts - self.moe.top_k) * self.moe.intermediate_size if self.moe else 0

    def get_shard_config(self, world_size: int) -> Self:
        moe = self.moe and replace(
            self.moe, intermediate_size=get_padded_shard_size(self.moe.intermediate_size, world_size)
        )
        return replace(
            self,
            mixer=self.mixer.get_shard_config(world_size),
            intermediate_size=get_padded_shard_size(self.intermediate_size, world_size),
            moe=moe,
        )
