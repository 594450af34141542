"""Quantized linear layers and experts, which are dequantized when they are packed."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pagetide_kernels.ops.moe import ExpertWeights
from pagetide_kernels.ops.quantized import QuantizedMatrix
from pagetide_kernels.reference.linear import ReferenceLinearOps, Weight
from pagetide_kernels.reference.moe import ReferenceMoEOps

_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
DEFAULT_ZERO_POINTS = {"uint8": 128, "uint4": 8, "e4m3": 0, "e2m1": 0}


def dequantize_matrix(matrix: QuantizedMatrix) -> Tensor:
    """Return float32 [outputs, inputs], with the inputs in their own order."""
    if matrix.element_type == "e4m3":
        values = matrix.codes.view(torch.float8_e4m3fn).float()
    elif matrix.element_type == "e2m1":
        magnitudes = torch.tensor(_E2M1_MAGNITUDES)
        values = torch.cat([magnitudes, -magnitudes])[matrix.codes.long()]
    else:
        values = matrix.codes.float()
    groups = torch.arange(values.shape[1]) // matrix.group_size
    values -= (
        DEFAULT_ZERO_POINTS[matrix.element_type]
        if matrix.zero_points is None
        else matrix.zero_points[:, groups]
    )
    values *= matrix.scales[:, groups]
    if matrix.row_scales is not None:
        values *= matrix.row_scales[:, None]
    if (indices := matrix.input_indices) is None:
        return values
    return values.new_zeros(len(values), int(indices.max()) + 1).index_add_(1, indices, values)


class ReferenceQuantizedLinearOps(ReferenceLinearOps):
    def pack_weight(self, weight: Any, bias: Tensor | None = None) -> Weight:
        return super().pack_weight(dequantize_matrix(weight), bias)

    def pack_gated_weight(self, gate: Any, up: Any) -> Weight:
        return super().pack_weight(torch.cat([dequantize_matrix(gate), dequantize_matrix(up)]))

    def apply_linear(self, x: Tensor, weight: Weight) -> Tensor:
        # No column need read the last inputs, which may be padding.
        return functional.linear(x[:, : weight.matrix.shape[1]].float(), weight.matrix.float(), weight.bias)


class ReferenceQuantizedMoEOps(ReferenceMoEOps):
    def pack_experts(self, experts: Iterable[ExpertWeights], num_experts: int) -> list[ExpertWeights]:
        dequantized = (
            ExpertWeights._make([*map(dequantize_matrix, each[:3]), *each[3:]]) for each in experts
        )
        return super().pack_experts(dequantized, num_experts)
