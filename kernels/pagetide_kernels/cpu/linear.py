"""Linear layers and embedding lookup, on weights packed in panels. A task is one panel of some rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.activation import get_activation_args
from pagetide_kernels.cpu.compiler import Kernel
from pagetide_kernels.cpu.launcher import Launcher
from pagetide_kernels.cpu.memory import Arena
from pagetide_kernels.cpu.panels import (
    MAX_SINGLE_PASS_ROWS,
    PANEL_WIDTH,
    ROWS_PER_TASK,
    SUMS_SIZE,
    multiply_panel,
    pack_panels,
    store_gated_sums,
)
from pagetide_kernels.cpu.simd import (
    LANES,
    allocate_stack_array,
    get_address,
    get_elements_per_word,
    jit_inline,
    load_scalar,
)
from pagetide_kernels.ops.activation import GatedActivation

_STREAMING_PREFETCH_BYTES = 4096


class Weight(NamedTuple):
    panels: Tensor
    bias: Tensor  # float32, one for each column of the panels
    output_size: int


class CpuLinearOps:
    def __init__(self, launcher: Launcher, dtype: torch.dtype) -> None:
        self._launcher, self._dtype = launcher, dtype
        self._arena = Arena()

    def pack_weight(self, weight: Tensor, bias: Tensor | None = None) -> Weight:
        packed = self._pack_matrices(weight)
        if bias is not None:
            packed.bias[: len(bias)] = bias
        return packed

    def pack_gated_weight(self, gate: Tensor, up: Tensor) -> Weight:
        return self._pack_matrices(gate, up)

    def embed_tokens(self, token_ids: Tensor, table: Weight) -> Tensor:
        out = self._launcher.allocate((len(token_ids), table.panels[0, :, 0].numel()), torch.float32)
        self._launcher.launch(_embedding_kernel, (token_ids, table.panels, out), len(out), 4)
        return out

    def apply_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._launch_matmul(_linear_kernel, x, weight, torch.float32)

    def apply_gated_linear(self, x: Tensor, weight: Weight, activation: GatedActivation) -> Tensor:
        return self._launch_matmul(
            _gated_linear_kernel, x, weight, self._dtype, get_activation_args(activation)
        )

    def _pack_matrices(self, *matrices: Tensor) -> Weight:
        panels = pack_panels(self._arena, self._dtype, *matrices)
        return Weight(
            panels, self._arena.allocate((len(panels) * PANEL_WIDTH,), torch.float32), len(matrices[0])
        )

    def _launch_matmul(
        self, kernel: Kernel, x: Tensor, weight: Weight, dtype: torch.dtype, *epilogue: Any
    ) -> Tensor:
        out = self._launcher.allocate((len(x), weight.output_size), dtype)
        args = (x, weight.panels, weight.bias, None, out, *epilogue)
        self._launcher.launch(kernel, args, len(out), ROWS_PER_TASK, len(weight.panels))
        return out


def _linear_kernel(args: Any, first_row: int, end_row: int, panel: int) -> None:
    x, panels, initial_sums, scaling, out = args[0]
    sums = allocate_stack_array(np.float32, SUMS_SIZE, (ROWS_PER_TASK, PANEL_WIDTH))
    column = panel * PANEL_WIDTH
    is_clipped = column + PANEL_WIDTH > out.shape[1]
    target = get_address(sums, 0) if is_clipped else get_address(out, (first_row, column))
    stride = sums.strides[0] if is_clipped else out.strides[0]
    _multiply_rows(x, first_row, end_row, panels, panel, initial_sums, scaling, target, stride)
    if is_clipped:
        _copy_clipped(sums, first_row, end_row, out, column)


def _gated_linear_kernel(args: Any, first_row: int, end_row: int, panel: int) -> None:
    x, panels, initial_sums, scaling, out, activation = args[0]
    sums = allocate_stack_array(np.float32, SUMS_SIZE, (end_row - first_row, PANEL_WIDTH))
    _multiply_rows(
        x, first_row, end_row, panels, panel, initial_sums, scaling, get_address(sums, 0), sums.strides[0]
    )
    column = panel * LANES
    if column + LANES <= out.shape[1]:
        store_gated_sums(sums, activation, out, first_row, column)
        return
    gated = allocate_stack_array(out.dtype, SUMS_SIZE, (ROWS_PER_TASK, LANES))
    store_gated_sums(sums, activation, gated, 0, 0)
    _copy_clipped(gated, first_row, end_row, out, column)


def _embedding_kernel(args: Any, first_row: int, end_row: int, _: int) -> None:
    """Reads the packed table, so that a model with tied embeddings stores it once."""
    token_ids, panels, out = args[0]
    elements_per_word = get_elements_per_word(panels)
    for row in range(first_row, end_row):
        panel, column = token_ids[row] // PANEL_WIDTH, token_ids[row] % PANEL_WIDTH
        for word in range(panels.shape[1]):
            for element in range(elements_per_word):
                out[row, word * elements_per_word + element] = load_scalar(
                    panels, (panel, word, column, element)
                )


@jit_inline
def _copy_clipped(source: ndarray, first_row: int, end_row: int, out: ndarray, column: int) -> None:
    """Copy the last panel's result, without the columns past the width of `out`."""
    for row in range(first_row, end_row):
        for offset in range(out.shape[1] - column):
            out[row, column + offset] = source[row - first_row, offset]


@jit_inline
def _multiply_rows(
    x: Any,
    first_row: int,
    end_row: int,
    panels: ndarray,
    panel: int,
    initial_sums: ndarray,
    scaling: Any,
    out_address: int,
    out_stride: int,
) -> None:
    """Multiply rows [first_row, end_row) of `x` by one panel, and store the result at `out_address`."""
    weights, column = get_address(panels, panel), panel * PANEL_WIDTH
    # A single pass reads the panel as it arrives. Several passes prefetch the next panel.
    distance = panels.strides[0] if end_row - first_row > MAX_SINGLE_PASS_ROWS else _STREAMING_PREFETCH_BYTES
    start = get_address(initial_sums, column)
    multiply_panel(
        x,
        None,
        first_row,
        end_row,
        weights,
        weights + distance,
        start,
        scaling,
        column,
        out_address,
        out_stride,
    )
