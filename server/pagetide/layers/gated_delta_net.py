"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5, sharded by key head."""

import torch
from torch import Tensor

from pagetide.distributed.shard import Shard
from pagetide.layers.context import ForwardContext
from pagetide.layers.linear import AllReduce
from pagetide.layers.loading import LoadContext, Projection, select_shards
from pagetide.layers.norm import RMSNorm
from pagetide.protocol.kv_cache import KVCacheSpec, RecurrentStateSpec
from pagetide_kernels import DeltaNetShape, DeltaNetWeights


class GatedDeltaNet:
    _group_index: int
    _memory: Tensor

    def __init__(
        self,
        context: LoadContext,
        name: str,
        hidden_size: int,
        shape: DeltaNetShape,
        eps: float,
        input_norm: RMSNorm | None = None,
        *,
        is_interleaved: bool,
    ) -> None:
        """Qwen3-Next interleaves the input projections by key head, where Qwen3.5 concatenates them."""
        key_heads = Shard.from_split(shape.num_key_heads, context.tp_group.rank, context.tp_group.size)
        group_size = shape.num_value_heads // shape.num_key_heads
        value_heads, hidden = key_heads.repeat_indices(group_size), Shard.from_size(hidden_size)
        keys, values = key_heads.repeat_indices(shape.key_dim), value_heads.repeat_indices(shape.value_dim)
        qkv = Shard.concatenate_axes([keys, keys, values])
        if is_interleaved:
            shards = {
                "qkvz": key_heads.split_groups(2 * [shape.key_dim] + 2 * [group_size * shape.value_dim]),
                "ba": key_heads.split_groups(2 * [group_size]),
            }
        else:
            shards = {"qkv": qkv, "z": [values], "b": [value_heads], "a": [value_heads]}
        projections = [
            Projection(context.weights, f"{name}.in_proj_{suffix}", outputs, hidden)
            for suffix in shards
            for outputs in shards[suffix]
        ]
        self.in_proj = context.linear_method.load_linear(projections, input_norm)
        self.out_proj = context.linear_method.load_linear(
            [Projection(context.weights, f"{name}.out_proj", hidden, values)]
        )
        self._ops, self._all_reduce = context.kernels.delta_net, AllReduce(context)

        conv_weight = context.weights.read_tensor(
            f"{name}.conv1d.weight", qkv[0].full_size, 1, shape.conv_size
        )
        conv_weight = torch.cat([select_shards(conv_weight[:, 0], channels) for channels in qkv])
        self._weights = DeltaNetWeights(
            shape._replace(num_key_heads=len(key_heads.indices), num_value_heads=len(value_heads.indices)),
            conv_weight.T.contiguous().to(context.kernels.device, torch.float32),
            context.load_vector(f"{name}.A_log", value_heads).exp(),
            context.load_vector(f"{name}.dt_bias", value_heads),
            context.load_vector(f"{name}.norm.weight", Shard.from_size(shape.value_dim)),
            eps,
        )
        self.kv_cache_spec: KVCacheSpec = RecurrentStateSpec(self._weights.shape.state_bytes)

    def bind_cache(self, group_index: int, memory: Tensor, max_positions: int) -> None:
        self._group_index, self._memory = group_index, memory

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        if (group_index := self._group_index) not in context.plans:
            batch = context.batches_by_group[group_index]
            context.plans[group_index] = self._ops.plan_delta_net(batch, context.state_batch)
        heads = self._ops.apply_delta_net(
            self.in_proj(x), self._weights, self._memory, context.plans[group_index]
        )
        return self._all_reduce(self.out_proj(heads))
