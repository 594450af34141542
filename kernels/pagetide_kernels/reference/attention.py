"""The paged KV cache, RoPE and attention, one sequence at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagetide_kernels.ops.attention import AttentionParams, AttentionShape, Batch, HeadTransform
from pagetide_kernels.ops.quantized import E4M3_MAX
from pagetide_kernels.reference.norm import normalize_rms


class Cache(NamedTuple):
    shape: AttentionShape
    keys: Tensor  # [blocks, block size, kv heads, head dim]
    values: Tensor

    def get_slots(self, batch: Batch, table_rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the block id and the offset in that block for each position."""
        block_size = self.keys.shape[1]
        return batch.block_tables[table_rows, positions // block_size], positions % block_size


class ReferenceAttentionOps:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
    ) -> None:
        self._device, self._dtype, self._cache_dtype = device, dtype, cache_dtype or dtype

    def get_bytes_per_token(self, shape: AttentionShape) -> int:
        return 2 * shape.num_kv_heads * shape.head_dim * self._cache_dtype.itemsize

    def view_cache(self, memory: Tensor, shape: AttentionShape) -> Cache:
        blocks = memory.view(self._cache_dtype).unflatten(1, (2, -1, shape.num_kv_heads, shape.head_dim))
        return Cache(shape, *blocks.unbind(1))

    def apply_rope_and_cache(
        self, qkv: Tensor, batch: Batch, cache: Cache, transform: HeadTransform
    ) -> Tensor:
        num_heads, num_kv_heads, head_dim = cache.shape
        heads = qkv.float().unflatten(1, (-1, head_dim))
        queries, keys, values = heads.tensor_split([num_heads, num_heads + num_kv_heads], 1)
        if transform.qk_norm_weights is not None:
            queries = normalize_rms(queries, transform.qk_norm_weights[0], transform.eps)
            keys = normalize_rms(keys, transform.qk_norm_weights[1], transform.eps)
        if transform.normalizes_values:
            values = normalize_rms(values, 1, transform.eps)
        if transform.cos_sin_cache is not None:
            cos_sin = transform.cos_sin_cache[batch.positions, None]
            queries, keys = _apply_rope(queries, cos_sin), _apply_rope(keys, cos_sin)
        if transform.query_scales is not None:
            queries = queries * transform.query_scales[batch.positions, None, None]
        if keys.numel():
            slots = cache.get_slots(batch, batch.table_rows, batch.positions)
            cache.keys[slots] = self._convert_for_cache(keys / transform.key_scale)
            cache.values[slots] = self._convert_for_cache(values / transform.value_scale)
        return queries.flatten(1).to(self._dtype)

    def plan_attention(self, batch: Batch, cache: Cache) -> Batch:
        return batch

    def limit_output_rows(self, plan: Batch, cache: Cache, num_output_rows: Tensor) -> Batch:
        return plan

    def compute_attention(
        self, queries: Tensor, cache: Cache, plan: Batch, params: AttentionParams
    ) -> Tensor:
        _, num_kv_heads, head_dim = cache.shape
        output = torch.empty_like(queries)
        for table_row in plan.table_rows.unique():
            token_mask = plan.table_rows == table_row
            positions = plan.positions[token_mask]
            end = int(positions[-1]) + 1
            window = min(params.window or end, end)
            key_positions = torch.arange(max(0, int(positions[0]) + 1 - window), end, device=self._device)
            slots = cache.get_slots(plan, table_row, key_positions)

            # q and k index tokens, h KV heads, g the query heads of one KV head, and d the head dimension.
            grouped_queries = queries[token_mask].float().unflatten(1, (num_kv_heads, -1, head_dim))
            scores = torch.einsum("qhgd,khd->hgqk", grouped_queries, cache.keys[slots].float()) * params.scale
            if params.softcap:
                scores = params.softcap * (scores / params.softcap).tanh()
            distance = positions[:, None] - key_positions
            scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
            lse = scores.logsumexp(3, keepdim=True)
            if params.sinks is not None:
                lse = lse.logaddexp(params.sinks.view(num_kv_heads, -1, 1, 1))
            heads = torch.einsum("hgqk,khd->qhgd", scores.sub_(lse).exp_(), cache.values[slots].float())
            output[token_mask] = (params.value_scale * heads).flatten(1).to(self._dtype)
        return output

    def _convert_for_cache(self, heads: Tensor) -> Tensor:
        if self._cache_dtype == torch.float8_e4m3fn:
            heads = heads.clamp(-E4M3_MAX, E4M3_MAX)
        return heads.to(self._cache_dtype)


def _apply_rope(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    low, high, rest = heads.tensor_split([cos.shape[-1], cos_sin.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
