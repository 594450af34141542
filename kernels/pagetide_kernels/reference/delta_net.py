"""Gated DeltaNet, one token at a time."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pagetide_kernels.ops.attention import Batch
from pagetide_kernels.ops.delta_net import NO_STATE, DeltaNetWeights, StateBatch
from pagetide_kernels.reference.norm import normalize_rms

L2_NORM_EPS = 1e-6


class ReferenceDeltaNetOps:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def plan_delta_net(self, batch: Batch, state_batch: StateBatch) -> tuple[Batch, StateBatch]:
        return batch, state_batch

    def apply_delta_net(
        self, projected: Tensor, weights: DeltaNetWeights, memory: Tensor, plan: tuple[Batch, StateBatch]
    ) -> Tensor:
        (batch, state_batch), shape = plan, weights.shape
        blocks, num_blocks = memory.view(torch.float32), math.ceil(shape.state_bytes / memory.shape[1])
        output = projected.new_zeros(
            len(projected), shape.num_value_heads * shape.value_dim, dtype=self._dtype
        )
        previous_row = None
        columns = (tensor.tolist() for tensor in (batch.table_rows, *state_batch))
        for token, (row, load_index, is_repeated, store_index) in enumerate(zip(*columns, strict=True)):
            if row < 0:
                continue
            is_first, previous_row = row != previous_row, row
            if is_first:
                state = blocks.new_zeros(num_blocks, blocks.shape[1])
                if load_index != NO_STATE:
                    state = blocks[batch.block_tables[row, load_index * num_blocks :][:num_blocks]]
            updates_state = not (is_first and is_repeated)
            output[token] = _process_token(projected[token].float(), weights, state.view(-1), updates_state)
            if store_index != NO_STATE:
                blocks[batch.block_tables[row, store_index * num_blocks :][:num_blocks]] = state
        return output


def _process_token(projected: Tensor, weights: DeltaNetWeights, state: Tensor, updates_state: bool) -> Tensor:
    shape = weights.shape
    key_heads, heads, key_dim, value_dim, conv_size = shape
    matrices, conv_inputs = state[: shape.state_bytes // 4].tensor_split([heads * key_dim * value_dim])
    matrices, conv_inputs = matrices.view(heads, key_dim, value_dim), conv_inputs.view(conv_size, -1)
    qkv, z, b, a = projected.split([shape.num_conv_channels, heads * value_dim, heads, heads])

    if updates_state:
        conv_inputs[:] = torch.cat([conv_inputs[1:], qkv[None]])
    qkv = functional.silu((conv_inputs * weights.conv_weight).sum(0))
    qk, value = qkv[: 2 * key_heads * key_dim].view(2, key_heads, key_dim), qkv[2 * key_heads * key_dim :]
    qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + L2_NORM_EPS)
    query, key = qk.repeat_interleave(heads // key_heads, dim=1)[..., None]  # [heads, key dim, 1]

    if updates_state:
        matrices *= torch.exp(-weights.decay_rates * functional.softplus(a + weights.dt_bias))[:, None, None]
        correction = b.sigmoid()[:, None] * (value.view(heads, value_dim) - (key * matrices).sum(1))
        matrices += key * correction[:, None]
    output = (query * matrices).sum(1) / math.sqrt(key_dim)
    return normalize_rms(output, weights.norm_weight, weights.eps).flatten() * functional.silu(z)
