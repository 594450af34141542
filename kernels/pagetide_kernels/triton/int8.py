"""INT8 W8A8 linear layers on the integer tensor cores. `reference/int8.py` defines the arithmetic."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.hadamard import (
    HADAMARD_SIZE,
    INT8_MAX,
    MIN_ABS_MAX,
    apply_hadamard,
    create_hadamard_matrix,
    get_padded_width,
)
from pagetide_kernels.triton.device_info import MatmulTile
from pagetide_kernels.triton.linear import TritonLinearOps

_HADAMARD_SIZE, _INT8_MAX, _MIN_ABS_MAX = map(tl.constexpr, (HADAMARD_SIZE, INT8_MAX, MIN_ABS_MAX))
_TRANSFORMS_PER_ITERATION = tl.constexpr(32)
_ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)  # a float32 this large has no fractional bits
_GROUP_SIZE_M = tl.constexpr(8)  # row tiles that run consecutively on the same weights, for L2 reuse


class QuantizedRows(NamedTuple):
    values: Tensor  # [rows, padded width] int8
    scales: Tensor  # [rows] float32


class Int8Weight(NamedTuple):
    matrix: QuantizedRows
    bias: Tensor | None
    input_size: int


# Keyed by maximum row count. Small batches are memory-bound, so their tiles have few columns, to occupy every
# SM, and a large depth, to keep many bytes in flight. All fit the smallest supported shared memory.
_TILES = {
    32: MatmulTile(rows=16, columns=32, depth=512, num_warps=4, num_stages=4),
    256: MatmulTile(rows=64, columns=64, depth=128, num_warps=4, num_stages=5),
    2**31: MatmulTile(rows=128, columns=128, depth=128, num_warps=8, num_stages=3),
}


class TritonInt8LinearOps(TritonLinearOps):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._hadamard = create_hadamard_matrix().to(device, dtype)

    def pack_weight(self, weight: Tensor, bias: Tensor | None = None) -> Any:
        return self._quantize_weight(*super().pack_weight(weight, bias))

    def pack_gated_weight(self, gate: Tensor, up: Tensor) -> Any:
        return self._quantize_weight(*super().pack_gated_weight(gate, up))

    def embed_tokens(self, token_ids: Tensor, table: Any) -> Tensor:
        values, scales = (tensor.index_select(0, token_ids) for tensor in table.matrix)
        rows = apply_hadamard(values.float(), self._hadamard.float())
        return rows[:, : table.input_size] * scales[:, None]

    def apply_linear(self, x: Tensor, weight: Any) -> Tensor:
        out = x.new_empty(len(x), len(weight.matrix.values))
        tile = next(tile for max_rows, tile in _TILES.items() if len(x) <= max_rows)
        _launch_matmul(self._quantize_rows(x), weight, out, tile, compile_only=False)
        return out

    def _quantize_weight(self, matrix: Tensor, bias: Tensor | None) -> Int8Weight:
        weight = Int8Weight(self._quantize_rows(matrix), bias, matrix.shape[1])
        for tile in _TILES.values():  # compile at load time, not on the first batch of each size
            _launch_matmul(weight.matrix, weight, matrix, tile, compile_only=True)
        return weight

    def _quantize_rows(self, x: Tensor) -> QuantizedRows:
        rows, width = x.shape
        values = x.new_empty(rows, get_padded_width(width), dtype=torch.int8)
        quantized = QuantizedRows(values, x.new_empty(rows, dtype=torch.float32))
        # A fused multiply-add skips the product's rounding, and so breaks ties unlike the reference.
        _quantize_rows_kernel[(rows,)](
            x, self._hadamard, *quantized, width, values.shape[1], maxnreg=255, enable_fp_fusion=False
        )
        return quantized


def _launch_matmul(
    x: QuantizedRows, weight: Int8Weight, out: Tensor, tile: MatmulTile, *, compile_only: bool
) -> None:
    (rows, depth), columns = x.values.shape, len(weight.matrix.values)
    _int8_matmul_kernel.run(
        *(*x, *weight.matrix, weight.bias, out, rows, columns, depth, tile.rows, tile.columns, tile.depth),
        grid=(triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns),),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        maxnreg=255,
        warmup=compile_only,
    )


@triton.jit
def _quantize_rows_kernel(
    x: tl.tensor, hadamard: tl.tensor, values: tl.tensor, scales: tl.tensor, width: int, padded_width: int
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _HADAMARD_SIZE)
    matrix = tl.load(hadamard + lane[:, None] * _HADAMARD_SIZE + lane)
    offsets = tl.arange(0, _TRANSFORMS_PER_ITERATION)[:, None] * _HADAMARD_SIZE + lane
    abs_max = tl.full(offsets.shape, _MIN_ABS_MAX, tl.float32)
    for start in range(0, width, _TRANSFORMS_PER_ITERATION * _HADAMARD_SIZE):
        transformed = _load_transformed(x + row * width, start + offsets, width, matrix)
        abs_max = tl.maximum(abs_max, tl.abs(transformed), tl.PropagateNan.ALL)
    # Propagate NaN through the scale: int8 cannot represent it, and `tl.max` ignores it.
    scale = tl.div_rn(tl.max(abs_max) + tl.sum(0 * abs_max), 1.0 * _INT8_MAX)
    tl.store(scales + row, scale)
    for start in range(0, width, _TRANSFORMS_PER_ITERATION * _HADAMARD_SIZE):
        transformed = _load_transformed(x + row * width, start + offsets, width, matrix)
        # The sum's low byte is the nearest integer.
        value = (transformed * tl.div_rn(1.0, scale) + _ROUNDING_BIAS).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(values + row * padded_width + start + offsets, value, start + offsets < padded_width)


@triton.jit
def _load_transformed(row: tl.tensor, offsets: tl.tensor, width: int, matrix: tl.tensor) -> tl.tensor:
    return tl.dot(tl.load(row + offsets, offsets < width, other=0.0), matrix, input_precision="ieee")


@triton.jit(do_not_specialize=["rows"])
def _int8_matmul_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    columns: int,
    depth: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    num_column_tiles, program_id = tl.cdiv(columns, BLOCK_N), tl.program_id(0)
    row_tile, column_tile = tl.swizzle2d(
        program_id // num_column_tiles,
        program_id % num_column_tiles,
        tl.cdiv(rows, BLOCK_M),
        num_column_tiles,
        _GROUP_SIZE_M,
    )
    row, column = row_tile * BLOCK_M + tl.arange(0, BLOCK_M), column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    row_mask, column_mask, k_offsets = row < rows, column < columns, tl.arange(0, BLOCK_K)
    x_pointers = x + row[:, None].to(tl.int64) * depth + k_offsets
    weight_pointers = weights + column[None, :].to(tl.int64) * depth + k_offsets[:, None]
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, depth, BLOCK_K):
        mask = start + k_offsets < depth
        x_tile = tl.load(x_pointers + start, row_mask[:, None] & mask, other=0)
        weight_tile = tl.load(weight_pointers + start, mask[:, None] & column_mask, other=0)
        accumulator = tl.dot(x_tile, weight_tile, accumulator, out_dtype=tl.int32)
    result = accumulator.to(tl.float32) * tl.load(x_scales + row, row_mask)[:, None]
    result *= tl.load(weight_scales + column, column_mask)
    if bias is not None:
        result += tl.load(bias + column, column_mask).to(tl.float32)
    out_pointers = out + row[:, None].to(tl.int64) * columns + column
    tl.store(out_pointers, result.to(out.dtype.element_ty), row_mask[:, None] & column_mask)
