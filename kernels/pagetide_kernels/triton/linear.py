"""Linear layers on cuBLAS, and the activation of a fused gate and up projection."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from pagetide_kernels.ops.activation import GatedActivation
from pagetide_kernels.triton.elementwise import compute_gated_activation

_TILE_COLUMNS = tl.constexpr(1024)
_STAGING_BYTES = 2**26


class Weight(NamedTuple):
    matrix: Tensor
    bias: Tensor | None


class TritonLinearOps:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def pack_weight(self, weight: Tensor, bias: Tensor | None = None) -> Weight:
        return Weight(self._upload_tensor(weight), None if bias is None else self._upload_tensor(bias))

    def pack_gated_weight(self, gate: Tensor, up: Tensor) -> Weight:
        return Weight(torch.cat([self._upload_tensor(gate), self._upload_tensor(up)]), None)

    def embed_tokens(self, token_ids: Tensor, table: Weight) -> Tensor:
        return table.matrix.index_select(0, token_ids).float()

    def apply_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return functional.linear(x, weight.matrix, weight.bias)

    def apply_gated_linear(self, x: Tensor, weight: Weight, activation: GatedActivation) -> Tensor:
        gate_up = self.apply_linear(x, weight)
        rows, width = len(gate_up), gate_up.shape[1] // 2
        output = gate_up.new_empty(rows, width)
        grid = rows, triton.cdiv(width, _TILE_COLUMNS.value)
        _activate_gate_up_kernel[grid](gate_up, output, width, *activation)
        return output

    def _upload_tensor(self, weight: Tensor) -> Tensor:
        # The driver reads a memory-mapped file on one core. `pin_memory` reads each chunk on all cores.
        uploaded = torch.empty(weight.shape, dtype=weight.dtype, device=self._device)
        chunk_size = _STAGING_BYTES // weight.itemsize
        chunks = (tensor.reshape(-1).split(chunk_size) for tensor in (weight, uploaded))
        for source, target in zip(*chunks, strict=True):
            target.copy_(source.pin_memory() if target.is_cuda else source)
        return uploaded.to(self._dtype)


@triton.jit
def _activate_gate_up_kernel(
    gate_up: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _TILE_COLUMNS + tl.arange(0, _TILE_COLUMNS)
    gate_pointers, mask = gate_up + row * 2 * WIDTH + column, column < WIDTH
    gate = tl.load(gate_pointers, mask).to(tl.float32)
    up = tl.load(gate_pointers + WIDTH, mask).to(tl.float32)
    gated = compute_gated_activation(gate, up, LINEAR, CUBIC, LIMIT, UP_OFFSET)
    tl.store(output + row * WIDTH + column, gated.to(output.dtype.element_ty), mask)
