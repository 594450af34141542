"""Grouped-query self-attention over the paged KV cache, sharded by head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pagetide.distributed.shard import Shard
from pagetide.layers.context import ForwardContext
from pagetide.layers.kv_scales import KVScales, load_kv_scales
from pagetide.layers.linear import AllReduce
from pagetide.layers.loading import LoadContext, Projection
from pagetide.layers.norm import RMSNorm
from pagetide.layers.rotary import RotaryEmbedding
from pagetide.protocol.kv_cache import FullAttentionSpec, KVCacheSpec, PageFormat, SlidingWindowSpec
from pagetide_kernels import AttentionParams, AttentionShape, HeadTransform


def split_heads(context: LoadContext, shape: AttentionShape) -> tuple[Shard, Shard]:
    """This rank's query heads and KV heads. Ranks that outnumber the KV heads replicate them."""
    rank, world_size = context.tp_group.rank, context.tp_group.size
    num_kv_shards = min(world_size, shape.num_kv_heads)
    return (
        Shard.from_split(shape.num_heads, rank, world_size),
        Shard.from_split(shape.num_kv_heads, rank * num_kv_shards // world_size, num_kv_shards),
    )


class PagedAttention:
    """Attention on this rank's heads, from projected queries, keys and values."""

    _group_index: int
    _cache: Any
    _scales: KVScales

    def __init__(
        self,
        context: LoadContext,
        name: str,
        shape: AttentionShape,
        params: AttentionParams,
        transform: HeadTransform,
        rotary_embedding: RotaryEmbedding | None = None,
        kv_source: "PagedAttention | None" = None,
    ) -> None:
        """With `kv_source`, it takes only queries and reads that layer's cache."""
        kernels = context.kernels
        if context.kv_cache_dtype == "fp8":
            self._ops, cache_dtype = kernels.fp8_attention, torch.float8_e4m3fn
            self._scales = kv_source._scales if kv_source else load_kv_scales(context.weights, name)
        else:
            self._ops, cache_dtype, self._scales = kernels.attention, kernels.dtype, KVScales()
        key_scale, value_scale = self._scales
        self._params = params._replace(scale=params.scale * key_scale, value_scale=value_scale)
        self._transform = transform._replace(key_scale=key_scale, value_scale=value_scale)
        self._shape, self._rotary_embedding, self._kv_source = shape, rotary_embedding, kv_source
        page = PageFormat(*shape, str(cache_dtype), self._ops.get_bytes_per_token(shape))
        self.kv_cache_spec: KVCacheSpec = (
            SlidingWindowSpec(page, params.window) if params.window else FullAttentionSpec(page)
        )

    def bind_cache(self, group_index: int, memory: Tensor, max_positions: int) -> None:
        self._group_index, self._cache = group_index, self._ops.view_cache(memory, self._shape)
        if self._rotary_embedding:
            self._rotary_embedding.extend_cache(max_positions)

    def __call__(self, qkv: Tensor, context: ForwardContext) -> Tensor:
        ops, owner, transform = self._ops, self._kv_source or self, self._transform
        group_index, cache = owner._group_index, owner._cache
        batch = context.batches_by_group[group_index]
        if group_index not in context.plans:
            context.plans[group_index] = ops.plan_attention(batch, cache)
        if rotary := self._rotary_embedding:
            transform = transform._replace(
                cos_sin_cache=rotary.cos_sin_cache, query_scales=rotary.query_scales
            )

        queries = ops.apply_rope_and_cache(qkv, batch, cache, transform)
        if self is context.last_cached_layer:
            # Once their keys and values are cached, most prompt tokens need no more computation.
            plan = ops.limit_output_rows(context.plans[group_index], cache, context.num_output_rows)
            context.plans = {group_index: plan}
        return ops.compute_attention(queries, cache, context.plans[group_index], self._params)


@dataclass(frozen=True)
class AttentionOptions:
    qkv_bias: bool = False
    output_bias: bool = False
    scale: float | None = None  # of the scores. Default: head_dim ** -0.5
    has_sinks: bool = False
    has_output_gate: bool = False  # each head's gate follows its query in `q_proj`
    qk_norm: bool = False  # RMSNorm on each query and key head, before RoPE
    value_norm: bool = False  # and one with no weight on each value head
    norm_eps: float = 1e-6
    norm_offset: float = 0
    keys_are_values: bool = False  # there is no `v_proj`


class Attention:
    def __init__(
        self,
        context: LoadContext,
        name: str,
        hidden_size: int,
        shape: AttentionShape,
        rotary_embedding: RotaryEmbedding,
        options: AttentionOptions,
        sliding_window: int | None = None,
        kv_source: PagedAttention | None = None,
        input_norm: RMSNorm | None = None,
    ) -> None:
        """Give `input_norm` only if nothing else reads its output: see `LinearMethod`."""
        head_dim = shape.head_dim
        heads, kv_heads = split_heads(context, shape)
        hidden, load_linear = Shard.from_size(hidden_size), context.linear_method.load_linear

        def project_input(projection: str, outputs: Shard) -> Projection:
            return Projection(context.weights, f"{name}.{projection}", outputs, hidden, options.qkv_bias)

        query_shard, *gate_shards = heads.split_groups([head_dim] * (1 + options.has_output_gate))
        qkv = [project_input("q_proj", query_shard)]
        if kv_source is None:
            kv_names = "k_proj", "k_proj" if options.keys_are_values else "v_proj"
            qkv += [project_input(each, kv_heads.repeat_indices(head_dim)) for each in kv_names]
        self.qkv_proj = load_linear(qkv, None if gate_shards else input_norm)
        self.gate_proj = load_linear([project_input("q_proj", *gate_shards)]) if gate_shards else None
        self.o_proj = load_linear(
            [
                Projection(
                    context.weights,
                    f"{name}.o_proj",
                    hidden,
                    heads.repeat_indices(head_dim),
                    options.output_bias,
                )
            ]
        )
        self._elementwise, self._all_reduce = context.kernels.elementwise, AllReduce(context)

        sinks = context.load_vector(f"{name}.sinks", heads) if options.has_sinks else None
        qk_norm_weights = None
        if options.qk_norm:
            norm_names = "q_norm", "q_norm" if kv_source else "k_norm"
            qk_norm_weights = options.norm_offset + torch.stack(
                [
                    context.load_vector(f"{name}.{each}.weight", Shard.from_size(head_dim))
                    for each in norm_names
                ]
            )
        self.paged_attention = PagedAttention(
            context,
            name,
            AttentionShape(len(heads.indices), len(kv_heads.indices), head_dim),
            AttentionParams(options.scale or head_dim**-0.5, sliding_window, sinks=sinks),
            HeadTransform(qk_norm_weights, options.value_norm, options.norm_eps),
            rotary_embedding,
            kv_source,
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        heads = self.paged_attention(self.qkv_proj(x), context)
        if self.gate_proj:
            heads = self._elementwise.apply_sigmoid_gate(heads, self.gate_proj(x))
        return self._all_reduce(self.o_proj(heads))
