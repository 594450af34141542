"""INT8 W8A8 linear layers: each row of both operands is Hadamard-transformed, then quantized.

The transform is orthogonal, so the product is unchanged. Without it, a few outlier channels would set a row's
scale, and the other channels would quantize to almost zero.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pagetide_kernels.hadamard import (
    INT8_MAX,
    MIN_ABS_MAX,
    apply_hadamard,
    create_hadamard_matrix,
    get_padded_width,
)
from pagetide_kernels.reference.linear import ReferenceLinearOps


class Int8Weight(NamedTuple):
    matrix: Tensor  # [outputs, padded inputs] float32: transformed, quantized and dequantized
    bias: Tensor | None
    input_size: int


class ReferenceInt8LinearOps(ReferenceLinearOps):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._hadamard = create_hadamard_matrix().to(device)

    def pack_weight(self, weight: Tensor, bias: Tensor | None = None) -> Any:
        matrix, bias = super().pack_weight(weight, bias)
        return Int8Weight(self._fake_quantize(matrix), bias, matrix.shape[1])

    def embed_tokens(self, token_ids: Tensor, table: Any) -> Tensor:
        return apply_hadamard(table.matrix[token_ids], self._hadamard)[:, : table.input_size].contiguous()

    def apply_linear(self, x: Tensor, weight: Any) -> Tensor:
        return super().apply_linear(self._fake_quantize(x), weight)

    def _fake_quantize(self, rows: Tensor) -> Tensor:
        padding = get_padded_width(rows.shape[1]) - rows.shape[1]
        transformed = apply_hadamard(functional.pad(rows.float(), (0, padding)), self._hadamard)
        scales = transformed.abs().amax(1, keepdim=True).clamp_min(MIN_ABS_MAX) / INT8_MAX
        return (transformed * (1 / scales)).round() * scales
