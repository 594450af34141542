"""Linear layers and experts whose weights stay quantized."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagetide_kernels.ops.activation import GatedActivation
from pagetide_kernels.ops.moe import ExpertWeights, Routing
from pagetide_kernels.ops.quantized import QuantizedMatrix
from pagetide_kernels.triton.device_info import DeviceInfo
from pagetide_kernels.triton.moe import TritonMoEOps, sum_expert_results
from pagetide_kernels.triton.moe_routing import group_assignments
from pagetide_kernels.triton.quantized_matmul import QuantizedMatmul
from pagetide_kernels.triton.quantized_weights import QuantizedWeight, WeightPacker, WeightTensors


class QuantizedExperts(NamedTuple):
    gate_up: QuantizedWeight
    down: QuantizedWeight


class TritonQuantizedLinearOps:
    def __init__(self, device: torch.device, dtype: torch.dtype, device_info: DeviceInfo) -> None:
        self._packer = WeightPacker(device, dtype, device_info)
        self._matmul = QuantizedMatmul(device, dtype, device_info)

    def pack_weight(self, weight: QuantizedMatrix, bias: Tensor | None = None) -> QuantizedWeight:
        return self._packer.pack_matrices([weight], [bias])

    def pack_gated_weight(self, gate: QuantizedMatrix, up: QuantizedMatrix) -> QuantizedWeight:
        return self._packer.pack_matrices([gate, up], [None, None])

    def apply_linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        return self.apply_gated_linear(x, weight, None)

    def apply_gated_linear(
        self, x: Tensor, weight: QuantizedWeight, activation: GatedActivation | None
    ) -> Tensor:
        if weight.input_indices is not None:
            x = x.index_select(1, weight.input_indices)
        elif x.shape[1] > weight.depth:
            x = x[:, : weight.depth].contiguous()
        return self._matmul.multiply_rows(x, weight, activation, self._matmul.find_config(len(x)))


class TritonQuantizedMoEOps(TritonMoEOps):
    def __init__(self, device: torch.device, dtype: torch.dtype, device_info: DeviceInfo) -> None:
        super().__init__(device, dtype, device_info)
        self._packer = WeightPacker(device, dtype, device_info)
        self._matmul = QuantizedMatmul(device, dtype, device_info)

    def pack_experts(self, experts: Iterable[ExpertWeights], num_experts: int) -> Any:
        for index, expert in enumerate(experts):
            weights = (
                self._packer.pack_matrices([expert.gate, expert.up], [expert.gate_bias, expert.up_bias]),
                self._packer.pack_matrices([expert.down], [expert.down_bias]),
            )
            if index == 0:
                packed = QuantizedExperts(*(_allocate_stack(weight, num_experts) for weight in weights))
            for weight, stack in zip(weights, packed, strict=True):
                for source, target in zip(weight.tensors, stack.tensors, strict=True):
                    if source is not None and target is not None:
                        target[index] = source
        return packed

    def apply_experts(self, x: Tensor, routing: Routing, experts: Any, activation: GatedActivation) -> Tensor:
        expert_ids, num_experts = routing.expert_ids, len(experts.down.tensors.codes)
        # Routing is uneven, so the tile is selected for twice the mean number of rows per expert.
        config = self._matmul.find_config(2 * expert_ids.numel() // num_experts)
        grouping = group_assignments(expert_ids, num_experts, config.tile.rows)
        hidden = self._matmul.multiply_rows(x, experts.gate_up, activation, config, grouping)
        results = self._matmul.multiply_rows(hidden, experts.down, None, config, grouping, expert_ids)
        return sum_expert_results(results, routing)


def _allocate_stack(weight: QuantizedWeight, num_experts: int) -> QuantizedWeight:
    tensors = (None if each is None else each.new_empty(num_experts, *each.shape) for each in weight.tensors)
    return weight._replace(tensors=WeightTensors._make(tensors))
