"""Gated DeltaNet: the convolution, the delta rule for short and for long sequences, then the gated norm."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.attention import Batch
from pagetide_kernels.ops.delta_net import DeltaNetWeights, StateBatch
from pagetide_kernels.triton.delta_net_conv import convolve_kernel
from pagetide_kernels.triton.delta_net_plan import MAX_RECURRENT_TOKENS, Plan, create_plan
from pagetide_kernels.triton.delta_rule import (
    FACTORS_WIDTH,
    factorize_chunks_kernel,
    run_chunks_kernel,
    run_recurrent_kernel,
)
from pagetide_kernels.triton.device_info import INTERPRETED, DeviceInfo

# The interpreter's run time depends on the number of programs, not on their size.
_TILE_ELEMENTS = 2**15 if INTERPRETED else 2048
_MAX_TILE_CHANNELS = 256
# The chunk kernels loop over lists whose lengths only the device knows, and which are often empty.
_PROGRAMS_PER_SM = 8


class TritonDeltaNetOps:
    def __init__(self, dtype: torch.dtype, device_info: DeviceInfo) -> None:
        self._dtype, self._device_info = dtype, device_info
        # TF32 has three more mantissa bits than bfloat16, but no more than float16.
        self._precision = "tf32" if dtype == torch.bfloat16 else "tf32x3"

    def plan_delta_net(self, batch: Batch, state_batch: StateBatch) -> Plan:
        return create_plan(batch, state_batch)

    def apply_delta_net(
        self, projected: Tensor, weights: DeltaNetWeights, memory: Tensor, plan: Plan
    ) -> Tensor:
        shape, (num_tokens, width) = weights.shape, projected.shape
        key_heads, heads, key_dim, value_dim, conv_size = shape
        channels, tables, blocks = shape.num_conv_channels, plan.block_tables, memory.view(torch.float32)
        paging = blocks.shape[1], triton.cdiv(shape.state_bytes, memory.shape[1])
        tile_channels = math.gcd(channels, _MAX_TILE_CHANNELS)
        tile_tokens = _TILE_ELEMENTS // 2 // tile_channels
        tile_values = min(value_dim, _TILE_ELEMENTS // key_dim)
        num_matrix_tiles, num_channel_tiles = heads * value_dim // tile_values, channels // tile_channels

        qkv = projected.new_empty(num_tokens, channels, dtype=torch.float32)
        convolve_kernel[triton.cdiv(num_tokens, tile_tokens), num_channel_tiles](
            projected, weights.conv_weight, blocks, tables, plan.table_rows, plan.update_counts,
            plan.load_indices, qkv, num_tokens, tables.stride(0), width, channels, conv_size,
            heads * value_dim * key_dim, *paging, tile_tokens, tile_channels, num_warps=2, maxnreg=128,
        )  # fmt: skip
        outputs = qkv.new_empty(num_tokens, heads * value_dim)
        # With one warp, the sums over the key dimension need no shared memory.
        run_recurrent_kernel[num_matrix_tiles + num_channel_tiles, len(plan.sequences)](
            projected, qkv, weights.decay_rates, weights.dt_bias, blocks, tables, plan.update_counts,
            plan.store_indices, plan.store_tokens, plan.sequences, plan.sequence_count, outputs,
            tables.stride(0), width, channels, *shape, triton.next_power_of_2(conv_size), *paging,
            tile_values, tile_channels, num_warps=1, num_stages=1, maxnreg=168,
        )  # fmt: skip
        if num_tokens > MAX_RECURRENT_TOKENS.value:
            num_programs = _PROGRAMS_PER_SM * self._device_info.num_sms
            factors = qkv.new_empty(num_tokens, heads, FACTORS_WIDTH.value)
            factorize_chunks_kernel[heads, triton.cdiv(num_programs, heads)](
                projected, qkv, weights.decay_rates, weights.dt_bias, plan.update_counts,
                plan.chunks, plan.chunk_count, factors,
                width, channels, key_heads, heads, key_dim, self._precision, num_stages=2, maxnreg=255,
            )  # fmt: skip
            # A wider key, or the operands' low parts in tf32x3, leave registers for fewer rows.
            is_narrow = key_dim <= 128 and self._precision == "tf32"
            chunk_tile_values = min(value_dim, 32 if is_narrow else 16)
            num_tiles = heads * value_dim // chunk_tile_values
            run_chunks_kernel[num_tiles, triton.cdiv(num_programs, num_tiles)](
                qkv, factors, blocks, tables, plan.store_indices, plan.store_tokens, plan.sequences,
                plan.long_sequences, plan.long_sequence_count, outputs, tables.stride(0),
                channels, key_heads, heads, key_dim, value_dim, *paging, chunk_tile_values, self._precision,
                num_warps=4 if is_narrow else 8, num_stages=2 if key_dim <= 128 else 1, maxnreg=255,
            )  # fmt: skip

        result, tile_vectors = torch.empty_like(outputs, dtype=self._dtype), _TILE_ELEMENTS // value_dim
        _gated_norm_kernel[(triton.cdiv(num_tokens * heads, tile_vectors),)](
            outputs, projected, weights.norm_weight, plan.table_rows, result, num_tokens * heads, weights.eps,
            width, channels, heads, value_dim, tile_vectors, maxnreg=128,
        )  # fmt: skip
        return result


@triton.jit(do_not_specialize=["num_vectors"])
def _gated_norm_kernel(
    outputs: tl.tensor,  # [num_vectors, VALUE_DIM] float32: each token's heads
    projected: tl.tensor,
    norm_weight: tl.tensor,
    table_rows: tl.tensor,
    result: tl.tensor,  # same shape as `outputs`
    num_vectors: int,
    eps: float,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE_VECTORS: tl.constexpr,
) -> None:
    vector = tl.program_id(0) * TILE_VECTORS + tl.arange(0, TILE_VECTORS)[:, None]
    token, dim, mask = (vector // HEADS).to(tl.int64), tl.arange(0, VALUE_DIM)[None, :], vector < num_vectors
    offsets = vector.to(tl.int64) * VALUE_DIM + dim
    is_token = tl.load(table_rows + token, mask, other=-1) >= 0
    x = tl.load(outputs + offsets, is_token, other=0.0)
    z = tl.load(projected + token * WIDTH + CHANNELS + vector % HEADS * VALUE_DIM + dim, mask).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / VALUE_DIM + eps) * tl.load(norm_weight + dim)
    tl.store(result + offsets, tl.where(is_token, x * z / (1 + tl.exp(-z)), 0.0), mask)
