"""Linear layers and embedding lookup."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pagetide_kernels.ops.activation import GatedActivation
from pagetide_kernels.reference.elementwise import compute_gated_activation


class Weight(NamedTuple):
    matrix: Tensor
    bias: Tensor | None


class ReferenceLinearOps:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def pack_weight(self, weight: Tensor, bias: Tensor | None = None) -> Weight:
        bias = None if bias is None else bias.to(self._device, torch.float32)
        return Weight(weight.to(self._device, self._dtype), bias)

    def pack_gated_weight(self, gate: Tensor, up: Tensor) -> Weight:
        return self.pack_weight(torch.cat([gate, up]))

    def embed_tokens(self, token_ids: Tensor, table: Weight) -> Tensor:
        return table.matrix[token_ids].float()

    def apply_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return functional.linear(x.float(), weight.matrix.float(), weight.bias)

    def apply_gated_linear(self, x: Tensor, weight: Weight, activation: GatedActivation) -> Tensor:
        gate, up = self.apply_linear(x, weight).chunk(2, dim=1)
        return compute_gated_activation(gate, up, activation).to(self._dtype)
