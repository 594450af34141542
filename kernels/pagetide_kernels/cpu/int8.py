"""INT8 W8A8 linear layers on the CPU. `reference/int8.py` defines the arithmetic.

The CPU multiplies unsigned by signed bytes. So activations have a zero point of 128, and each output's sum
starts at -128 times the sum of its weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.compiler import Kernel
from pagetide_kernels.cpu.linear import CpuLinearOps
from pagetide_kernels.cpu.panels import ROWS_PER_TASK, pack_panels
from pagetide_kernels.cpu.simd import (
    LANES,
    Vector,
    absolute,
    allocate_stack_array,
    apply_butterfly,
    jit_inline,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    round_to_nearest,
    splat,
    store,
    store_bytes,
)
from pagetide_kernels.hadamard import HADAMARD_SIZE, INT8_MAX, MIN_ABS_MAX, get_padded_width

MAX_INPUT_SIZE = 2**16  # the widest published model has 53,248
_HADAMARD_SCALE = HADAMARD_SIZE**-0.5
_ACTIVATION_ZERO_POINT = 128


class Int8Weight(NamedTuple):
    panels: Tensor
    initial_sums: Tensor  # int32; this and the next two have one value for each column of the panels
    scales: Tensor
    bias: Tensor
    output_size: int
    input_size: int


class QuantizedRows(NamedTuple):
    values: Tensor  # [rows, padded width]
    scales: Tensor  # [rows]
    row_sums: Tensor  # [rows]


class CpuInt8LinearOps(CpuLinearOps):
    def embed_tokens(self, token_ids: Tensor, table: Any) -> Tensor:
        values = super().embed_tokens(token_ids, table)
        out = self._launcher.allocate((len(token_ids), table.input_size), torch.float32)
        self._launcher.launch(_dequantize_rows_kernel, (token_ids, values, table.scales, out), len(out), 4)
        return out

    def _pack_matrices(self, *matrices: Tensor) -> Any:
        def pack_columns(vectors: list[Tensor], dtype: torch.dtype) -> Tensor:
            return pack_panels(self._arena, dtype, *(vector[:, None] for vector in vectors)).flatten()

        if (input_size := matrices[0].shape[1]) > MAX_INPUT_SIZE:
            raise ValueError(
                f"An INT8 linear layer supports at most {MAX_INPUT_SIZE} input features, got {input_size}"
            )
        # Not from the buffer pool, which never releases its memory.
        quantized = [
            self._quantize_rows(matrix.to(self._dtype).contiguous(), 0, _allocate_temporary)
            for matrix in matrices
        ]
        panels = pack_panels(self._arena, torch.int8, *(matrix.values for matrix in quantized))
        initial_sums = pack_columns(
            [-_ACTIVATION_ZERO_POINT * matrix.row_sums for matrix in quantized], torch.int32
        )
        scales = pack_columns([matrix.scales for matrix in quantized], torch.float32)
        bias = self._arena.allocate(scales.shape, torch.float32)
        return Int8Weight(panels, initial_sums, scales, bias, len(matrices[0]), input_size)

    def _launch_matmul(
        self, kernel: Kernel, x: Tensor, weight: Any, dtype: torch.dtype, *epilogue: Any
    ) -> Tensor:
        values, scales, _ = self._quantize_rows(x, _ACTIVATION_ZERO_POINT, self._launcher.allocate)
        out = self._launcher.allocate((len(x), weight.output_size), dtype)
        scaling = (scales, weight.scales, weight.bias)
        args = (values, weight.panels, weight.initial_sums, scaling, out, *epilogue)
        self._launcher.launch(kernel, args, len(out), ROWS_PER_TASK, len(weight.panels))
        return out

    def _quantize_rows(self, x: Tensor, zero_point: int, allocate: Callable[..., Tensor]) -> QuantizedRows:
        rows, width = x.shape
        values = allocate((rows, get_padded_width(width)), torch.int8)
        quantized = QuantizedRows(values, allocate((rows,), torch.float32), allocate((rows,), torch.float32))
        self._launcher.launch(_quantize_rows_kernel, (x, zero_point, *quantized), rows, 4)
        return quantized


def _allocate_temporary(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def _quantize_rows_kernel(args: Any, first_row: int, end_row: int, _: int) -> None:
    """Quantize activations or weights. `values` include `zero_point`, and `row_sums` exclude it."""
    x, zero_point, values, scales, row_sums = args[0]
    transformed = allocate_stack_array(np.float32, MAX_INPUT_SIZE, (values.shape[1],))
    for row in range(first_row, end_row):
        abs_max = splat(MIN_ABS_MAX)
        for column in range(0, len(transformed), HADAMARD_SIZE):
            a, b, c, d = vectors = _load_transformed(x, row, column)
            abs_max = maximum(abs_max, maximum(_get_abs_max(a, b), _get_abs_max(c, d)))
            for index, vector in enumerate(vectors):
                store(transformed, column + index * LANES, vector)
        scale = reduce_max(abs_max) / np.float32(INT8_MAX)
        inverse_scale, row_sum = np.float32(1) / scale, splat(0)
        for column in range(0, len(transformed), LANES):
            value = round_to_nearest(load(transformed, column) * inverse_scale)
            store_bytes(values, (row, column), value + zero_point)
            row_sum += value
        row_sums[row] = reduce_sum(row_sum)
        scales[row] = scale + 0 * row_sums[row]  # propagates NaN, which int8 cannot represent


def _dequantize_rows_kernel(args: Any, first_row: int, end_row: int, _: int) -> None:
    """Dequantize embedding rows, and invert their Hadamard transform."""
    token_ids, values, scales, out = args[0]
    for row in range(first_row, end_row):
        for column in range(0, out.shape[1], HADAMARD_SIZE):
            for index, vector in enumerate(_load_transformed(values, row, column)):
                if column + index * LANES < out.shape[1]:
                    store(out, (row, column + index * LANES), vector * scales[token_ids[row]])


@jit_inline
def _load_transformed(x: ndarray, row: int, column: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Fast Hadamard transform of HADAMARD_SIZE columns: within each of four vectors, then across them."""
    a, b = _load_transformed_vector(x, row, column), _load_transformed_vector(x, row, column + LANES)
    c = _load_transformed_vector(x, row, column + 2 * LANES)
    d = _load_transformed_vector(x, row, column + 3 * LANES)
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@jit_inline
def _load_transformed_vector(x: ndarray, row: int, column: int) -> Vector:
    lanes = load(x, (row, column)) * _HADAMARD_SCALE if column < x.shape[1] else splat(0)
    return apply_butterfly(apply_butterfly(apply_butterfly(apply_butterfly(lanes, 1), 2), 4), 8)


@jit_inline
def _get_abs_max(a: Vector, b: Vector) -> Vector:
    return maximum(absolute(a), absolute(b))
