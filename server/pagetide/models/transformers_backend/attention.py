"""Paged attention inside transformers' model: fused with its projections and RoPE, or on its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pagetide.layers.attention import PagedAttention, split_heads
from pagetide.layers.context import ForwardContext
from pagetide.layers.linear import AllReduce
from pagetide.layers.loading import LoadContext
from pagetide.layers.norm import RMSNorm
from pagetide.layers.rotary import RotaryEmbedding
from pagetide.models.transformers_backend.analysis import AttentionSpec
from pagetide.models.transformers_backend.modules import ModuleLoader
from pagetide.models.transformers_backend.patterns import AttentionPattern, Columns
from pagetide.models.transformers_backend.skeleton import evaluate_rotary_embedding
from pagetide_kernels import AttentionParams, AttentionShape, HeadTransform


class RotaryTable(RotaryEmbedding):
    """A rotary module's outputs, computed for the whole context at once so that no batch changes them."""

    def __init__(self, module: nn.Module, arguments: tuple[Any, ...], device: torch.device) -> None:
        self._module, self._arguments, self._device = module, arguments, device
        self._num_positions = 0
        self._tables: list[Tensor] = []
        self.columns: slice | None = None  # set if a fused layer reads `cos_sin_cache`
        self.has_unfused_readers = False
        self.query_scales = None

    def extend_cache(self, num_positions: int) -> None:
        if num_positions <= self._num_positions:
            return
        self._num_positions = num_positions
        tables = evaluate_rotary_embedding(self._module, torch.arange(num_positions), self._arguments)
        if self.columns:
            self.cos_sin_cache = torch.cat([each[:, self.columns] for each in tables], dim=1).to(self._device)
        if self.has_unfused_readers:
            self._tables = [each.to(self._device) for each in tables]

    def look_up_rows(self, positions: Tensor) -> Any:
        if not self.has_unfused_readers:
            return None, None
        rows = tuple(
            each.index_select(0, positions.flatten()).unflatten(0, positions.shape) for each in self._tables
        )
        return rows if len(rows) > 1 else rows[0]


class FusedAttention:
    """Replaces a whole attention module, and is sharded by head."""

    def __init__(
        self,
        loader: ModuleLoader,
        spec: AttentionSpec,
        pattern: AttentionPattern,
        rotary_table: RotaryTable | None,
        input_norm: RMSNorm | None,
    ) -> None:
        context, head_dim = loader.context, spec.shape.head_dim
        heads, kv_heads = split_heads(context, spec.shape)
        orders = pattern.channel_order, pattern.channel_order, torch.arange(head_dim)
        qkv = [
            loader.project_columns(Columns(name, indices[list(shard.indices)][:, order]))
            for (name, indices), shard, order in zip(
                pattern.qkv, (heads, kv_heads, kv_heads), orders, strict=True
            )
        ]
        self._qkv_proj = context.linear_method.load_linear(qkv, input_norm)
        self._o_proj = context.linear_method.load_linear(
            [loader.create_projection(pattern.output_name, inputs=heads.repeat_indices(head_dim))]
        )
        self._all_reduce = AllReduce(context)
        transform = HeadTransform()
        if norms := pattern.qk_norms:
            weights = torch.stack([loader.load_norm_weight(norm)[pattern.channel_order] for norm in norms])
            transform = HeadTransform(weights, eps=norms[0].eps)
        self.paged_attention = PagedAttention(
            context, spec.module_name, *_create_shard_params(context, spec), transform, rotary_table
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._all_reduce(self._o_proj(self.paged_attention(self._qkv_proj(x), context)))


class UnfusedAttention(PagedAttention):
    """Serves one call of the attention interface. Every rank projects all heads, and attends with its own."""

    def __init__(
        self, loader: ModuleLoader, spec: AttentionSpec, extend_tables: Callable[[int], None]
    ) -> None:
        context = loader.context
        super().__init__(context, spec.module_name, *_create_shard_params(context, spec), HeadTransform())
        self._loader, self._extend_tables, self._all_reduce = loader, extend_tables, AllReduce(context)
        self._num_heads, _, self._head_dim = spec.shape
        self._heads, self._kv_heads = (
            slice(each.indices[0], each.indices[-1] + 1) for each in split_heads(context, spec.shape)
        )

    def bind_cache(self, group_index: int, memory: Tensor, max_positions: int) -> None:
        super().bind_cache(group_index, memory, max_positions)
        self._extend_tables(max_positions)

    def attend_heads(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From [tokens, heads, 1, head dim] to [tokens, 1, heads, head dim]."""
        parts = [query[:, self._heads, 0], key[:, self._kv_heads, 0], value[:, self._kv_heads, 0]]
        parts = [
            functional.pad(each, (0, padding)) if (padding := self._head_dim - each.shape[-1]) else each
            for each in parts
        ]
        rows = self(torch.cat(parts, dim=1).flatten(1), self._loader.step.context)
        output = self._loader.convert_output(rows, (len(rows), 1, parts[0].shape[1]))
        if output.shape[2] < self._num_heads:
            output = functional.pad(output, (0, 0, self._heads.start, self._num_heads - self._heads.stop))
            output = self._all_reduce(output)
        return output[..., : value.shape[-1]].contiguous()


def _create_shard_params(context: LoadContext, spec: AttentionSpec) -> tuple[AttentionShape, AttentionParams]:
    heads, kv_heads = split_heads(context, spec.shape)
    sinks = context.load_vector(spec.sinks_name, heads) if spec.sinks_name else None
    return (
        AttentionShape(len(heads.indices), len(kv_heads.indices), spec.shape.head_dim),
        AttentionParams(spec.scale, spec.window, spec.softcap, sinks),
    )
