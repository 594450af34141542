"""The KV cache layout, and the kernel that applies RoPE and writes keys and values to the cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.attention import AttentionShape, Batch, HeadTransform
from pagetide_kernels.triton.device_info import INTERPRETED
from pagetide_kernels.triton.fp8 import encode_e4m3


class Cache(NamedTuple):
    shape: AttentionShape
    # [blocks, kv heads, 2 (keys, values), block size, head dim]: one head's part of a block is contiguous.
    blocks: Tensor

    @property
    def block_size(self) -> int:
        return self.blocks.shape[3]

    @property
    def is_fp8(self) -> bool:
        return self.blocks.itemsize == 1


def launch_rope_and_cache(
    qkv: Tensor, batch: Batch, cache: Cache, transform: HeadTransform, dtype: torch.dtype
) -> Tensor:
    num_heads, num_kv_heads, head_dim = cache.shape
    queries = cache.blocks.new_empty(len(qkv), num_heads * head_dim, dtype=dtype)
    cache_scales = (
        (float(transform.key_scale), float(transform.value_scale)) if cache.is_fp8 else (None, None)
    )
    num_vectors, padded_half_dim = qkv.numel() // head_dim, triton.next_power_of_2(head_dim // 2)
    rotary_dim = 0 if transform.cos_sin_cache is None else transform.cos_sin_cache.shape[1]
    # The interpreter's run time depends on the number of programs, not on their size.
    vectors_per_program = 1024 if INTERPRETED else min(16, 1024 // padded_half_dim)
    _rope_and_cache_kernel[(triton.cdiv(num_vectors, vectors_per_program),)](
        qkv, batch.positions, batch.table_rows, batch.block_tables,
        transform.cos_sin_cache, transform.qk_norm_weights, transform.query_scales,
        queries, cache.blocks, num_vectors, batch.block_tables.stride(0), transform.eps, *cache_scales,
        num_heads, num_kv_heads, qkv.shape[1] // head_dim, head_dim, padded_half_dim, rotary_dim,
        transform.normalizes_values, cache.block_size, vectors_per_program,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["num_vectors"])
def _rope_and_cache_kernel(
    qkv: tl.tensor,  # [num_vectors, HEAD_DIM]: each token's query, key and value heads
    positions: tl.tensor,
    table_rows: tl.tensor,
    block_tables: tl.tensor,
    cos_sin_cache: tl.tensor,
    qk_norm_weights: tl.tensor,
    query_scales: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    num_vectors: int,
    table_stride: int,
    eps: float,
    cached_key_scale: tl.tensor,  # this and the next are scalars, or None unless the cache is FP8
    cached_value_scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VECTORS_PER_TOKEN: tl.constexpr,  # HEADS, if `qkv` has only queries
    HEAD_DIM: tl.constexpr,
    PADDED_HALF_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    NORMALIZES_VALUES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    VECTORS_PER_PROGRAM: tl.constexpr,
) -> None:
    HALF_DIM: tl.constexpr = HEAD_DIM // 2
    vector = tl.program_id(0) * VECTORS_PER_PROGRAM + tl.arange(0, VECTORS_PER_PROGRAM)[:, None]
    dim = tl.arange(0, PADDED_HALF_DIM)[None, :]
    token, head = vector // VECTORS_PER_TOKEN, vector % VECTORS_PER_TOKEN
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    mask = (vector < num_vectors) & (dim < HALF_DIM)
    position = tl.load(positions + token, vector < num_vectors, other=0)
    table_row = tl.load(table_rows + token, vector < num_vectors, other=-1)

    # A head is held as pairs: first those that RoPE rotates, then the two halves of the other dimensions.
    low_dim, pair_distance, is_rotated = dim, HALF_DIM, mask & ~is_value
    if ROTARY_DIM > 0 and ROTARY_DIM < HEAD_DIM:
        low_dim = dim + tl.where(dim < ROTARY_DIM // 2, 0, ROTARY_DIM // 2)
        pair_distance = tl.where(dim < ROTARY_DIM // 2, ROTARY_DIM // 2, HALF_DIM - ROTARY_DIM // 2)
        is_rotated &= dim < ROTARY_DIM // 2
    source = qkv + vector.to(tl.int64) * HEAD_DIM + low_dim
    low = tl.load(source, mask, other=0.0).to(tl.float32)
    high = tl.load(source + pair_distance, mask, other=0.0).to(tl.float32)
    if qk_norm_weights is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + eps)
        value_scale = scale if NORMALIZES_VALUES else 1.0
        norm_weight = qk_norm_weights + tl.where(is_query, 0, HEAD_DIM) + low_dim
        low = tl.where(is_value, low * value_scale, low * scale * tl.load(norm_weight, mask))
        high = tl.where(
            is_value, high * value_scale, high * scale * tl.load(norm_weight + pair_distance, mask)
        )
    if cos_sin_cache is not None:
        # The other pairs get the identity rotation.
        cos_sin = cos_sin_cache + position * ROTARY_DIM + dim
        cos = tl.load(cos_sin, is_rotated, other=1.0)
        sin = tl.load(cos_sin + ROTARY_DIM // 2, is_rotated, other=0.0)
        low_term, high_term = low, high
        if cached_key_scale is not None:  # an infinite value must saturate, and not make its pair NaN
            low_term, high_term = tl.where(is_rotated, low, 0.0), tl.where(is_rotated, high, 0.0)
        low, high = low * cos - high_term * sin, high * cos + low_term * sin
    if query_scales is not None:
        query_scale = tl.load(query_scales + position, is_query, other=1.0)
        low, high = low * query_scale, high * query_scale

    is_cached = ~is_query & (table_row >= 0)
    block = tl.load(block_tables + table_row * table_stride + position // BLOCK_SIZE, is_cached, other=0)
    slab_index = (block.to(tl.int64) * KV_HEADS + (head - HEADS) % KV_HEADS) * 2 + is_value.to(tl.int32)
    cache_pointers = cache + (slab_index * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM + low_dim
    query_pointers = queries + (token * HEADS + head).to(tl.int64) * HEAD_DIM + low_dim
    if cached_key_scale is None:
        low, high = low.to(cache.dtype.element_ty), high.to(cache.dtype.element_ty)
        cached_low, cached_high = low, high
    else:
        divisor = tl.where(is_value, cached_value_scale, cached_key_scale)
        cached_low = encode_e4m3(tl.div_rn(low, divisor), cache.dtype.element_ty)
        cached_high = encode_e4m3(tl.div_rn(high, divisor), cache.dtype.element_ty)
    tl.store(cache_pointers, cached_low, mask & is_cached)
    tl.store(cache_pointers + pair_distance, cached_high, mask & is_cached)
    tl.store(query_pointers, low, mask & is_query)
    tl.store(query_pointers + pair_distance, high, mask & is_query)
