"""Linear layers and experts with quantized weights, which run the kernels of `linear` and `moe`.

In bfloat16, integer and e2m1 weights multiply activations that are quantized to int8 in blocks of 32 or 16.
Every batch size takes the same arithmetic, so a token's result does not depend on its batch.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.compiler import Kernel
from pagetide_kernels.cpu.launcher import Launcher
from pagetide_kernels.cpu.linear import CpuLinearOps
from pagetide_kernels.cpu.moe import CpuMoEOps, StackedWeight
from pagetide_kernels.cpu.panels import PANEL_WIDTH, ROWS_PER_TASK, count_panels
from pagetide_kernels.cpu.quantized_panels import (
    ZERO_POINTS,
    PanelFormat,
    PanelLayout,
    plan_panels,
    write_quantized_panels,
)
from pagetide_kernels.cpu.quantized_tiles import compile_panel_matmul
from pagetide_kernels.cpu.simd import (
    LANES,
    Vector,
    absolute,
    allocate_stack_array,
    jit_inline,
    load,
    load_scalar,
    maximum,
    reduce_max,
    reduce_sum,
    round_to_nearest,
    splat,
    store,
    store_bytes,
)
from pagetide_kernels.hadamard import INT8_MAX, MIN_ABS_MAX
from pagetide_kernels.ops.quantized import QuantizedMatrix

_NO_INDICES = torch.empty(0, dtype=torch.int32)


class QuantizedWeight(NamedTuple):
    panels: Tensor  # [panels, panel bytes] int8
    bias: Tensor  # float32, one for each column of the panels
    output_size: int
    input_size: int
    input_indices: Tensor  # empty if the columns are in order
    panel_format: PanelFormat
    layout: PanelLayout


class CpuQuantizedLinearOps(CpuLinearOps):
    def pack_weight(self, weight: Any, bias: Tensor | None = None) -> Any:
        return super().pack_weight(weight, bias)

    def pack_gated_weight(self, gate: Any, up: Any) -> Any:
        return self._pack_matrices(gate, up)

    def _pack_matrices(self, *matrices: Any) -> Any:
        (output_size, input_size), indices = matrices[0].codes.shape, matrices[0].input_indices
        has_bfloat16_scales = all(
            torch.equal(each.scales.bfloat16().float(), each.scales) for each in matrices
        )
        panel_format, layout = plan_panels(matrices[0], self._dtype, has_bfloat16_scales)
        num_panels = count_panels(output_size, len(matrices))
        panels = self._arena.allocate((num_panels, layout.panel_bytes), torch.int8)
        write_quantized_panels(panels, panel_format, layout, *matrices)
        bias = self._arena.allocate((num_panels * PANEL_WIDTH,), torch.float32)
        if indices is None:
            return QuantizedWeight(panels, bias, output_size, input_size, _NO_INDICES, panel_format, layout)
        input_size = int(indices.max()) + 1
        return QuantizedWeight(
            panels, bias, output_size, input_size, indices.contiguous(), panel_format, layout
        )

    def _launch_matmul(
        self, kernel: Kernel, x: Tensor, weight: Any, dtype: torch.dtype, *epilogue: Any
    ) -> Tensor:
        if x.shape[1] < weight.input_size:
            raise ValueError(f"The weight reads {weight.input_size} input features, got {x.shape[1]}")
        inputs = _convert_inputs(
            self._launcher, x, len(x), weight.panel_format, weight.layout, weight.input_indices
        )
        out = self._launcher.allocate((len(x), weight.output_size), dtype)
        args = (inputs, weight.panels, weight.bias, None, out, *epilogue)
        self._launcher.launch(kernel, args, len(out), ROWS_PER_TASK, len(weight.panels))
        return out


class CpuQuantizedMoEOps(CpuMoEOps):
    def _allocate_weight(self, matrices: list[QuantizedMatrix], num_experts: int, num_biases: int) -> Any:
        # The first expert's scales do not tell whether the others' are exact in bfloat16.
        panel_format, layout = plan_panels(matrices[0], self._dtype, has_bfloat16_scales=False)
        num_panels = count_panels(len(matrices[0].codes), len(matrices))
        panels = self._arena.allocate((num_experts, num_panels, layout.panel_bytes), torch.int8)
        bias = self._arena.allocate((num_biases, num_panels, PANEL_WIDTH), torch.float32)
        return StackedWeight(panels, bias, (panel_format, layout))

    def _write_matrices(self, weight: StackedWeight, index: int, matrices: list[QuantizedMatrix]) -> None:
        panel_format, layout = weight.quantization
        write_quantized_panels(weight.panels[index], panel_format, layout, *matrices)

    def _prepare_inputs(self, x: Tensor, num_tokens: int, weight: StackedWeight) -> Any:
        panel_format, layout = weight.quantization
        return _convert_inputs(self._launcher, x, num_tokens, panel_format, layout, _NO_INDICES)


def _convert_inputs(
    launcher: Launcher,
    x: Tensor,
    num_tokens: int,
    panel_format: PanelFormat,
    layout: PanelLayout,
    indices: Tensor,
) -> tuple[Any, ...]:
    """Return the `x` of `multiply_panel`. Each token has the same number of adjacent rows."""
    out = launcher.allocate((len(x), layout.num_blocks, panel_format.input_block_bytes // 4), torch.float32)
    args = x, indices, len(x) // max(num_tokens, 1)
    if panel_format.input_bits == 8:
        zero_point = 1 if panel_format.has_zero_points else ZERO_POINTS[panel_format.element_type]
        launcher.launch(_quantize_inputs_kernel, (*args, zero_point, out), num_tokens, 4)
    else:
        floats = out if panel_format.input_bits == 32 else out.view(torch.bfloat16)
        launcher.launch(_copy_inputs_kernel, (*args, panel_format.input_scale, floats), num_tokens, 4)
    return out, compile_panel_matmul(panel_format).address, layout


def _copy_inputs_kernel(args: Any, first_token: int, end_token: int, _: int) -> None:
    x, indices, rows_per_token, scale, out = args[0]
    for row in range(first_token * rows_per_token, end_token * rows_per_token):
        for column in range(0, out.shape[1] * out.shape[2], LANES):
            store(out, (row, 0, column), scale * _load_inputs(x, indices, row, column))


def _quantize_inputs_kernel(args: Any, first_token: int, end_token: int, _: int) -> None:
    """A block's offset is its product with weights of `-zero_point`."""
    x, indices, rows_per_token, zero_point, out = args[0]
    num_words = out.shape[2] - 2
    has_two_vectors = 4 * num_words > LANES
    for row in range(first_token * rows_per_token, end_token * rows_per_token):
        for block in range(out.shape[1]):
            column = block * 4 * num_words
            first = _load_inputs(x, indices, row, column)
            second = _load_inputs(x, indices, row, column + LANES) if has_two_vectors else splat(0)
            abs_max = maximum(maximum(MIN_ABS_MAX, absolute(first)), absolute(second))
            scale = reduce_max(abs_max) / np.float32(INT8_MAX)
            inverse_scale = np.float32(1) / scale
            first, second = round_to_nearest(first * inverse_scale), round_to_nearest(second * inverse_scale)
            store_bytes(out, (row, block, 0), first)
            if has_two_vectors:
                store_bytes(out, (row, block, LANES // 4), second)
            out[row, block, num_words] = scale
            # This also propagates NaN, which int8 cannot represent.
            out[row, block, num_words + 1] = reduce_sum(first + second) * np.float32(-zero_point) * scale


@jit_inline
def _load_inputs(x: ndarray, indices: ndarray, row: int, column: int) -> Vector:
    if len(indices) == 0:
        return load(x, (row, column))
    gathered = allocate_stack_array(np.float32, LANES, (LANES,))
    for lane in range(LANES):
        gathered[lane] = load_scalar(x, (row, indices[column + lane]))
    return load(gathered, 0)
