"""Weights packed in panels, [panels, depth in words, PANEL_WIDTH, elements per word], and their matmul."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numba import literal_unroll, types
from numba.extending import overload
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.activation import ActivationArgs, apply_gated_activation
from pagetide_kernels.cpu.memory import Arena
from pagetide_kernels.cpu.program import call_address
from pagetide_kernels.cpu.simd import (
    JIT_OPTIONS,
    LANES,
    allocate_stack_array,
    get_address,
    get_elements_per_word,
    jit_inline,
    load,
    prefetch,
    store,
)
from pagetide_kernels.cpu.tiles import (
    HAS_WIDE_REGISTERS,
    VECTOR_BYTES,
    Tile,
    add_products,
    create_zero_tiles,
    get_tile_height,
    get_tile_rows,
    load_tile,
    scale_tile,
    store_tile,
)

PANEL_WIDTH = 2 * LANES  # output columns; in a gated layer, 16 of `gate` and then the same 16 of `up`
WORD_ROW_BYTES = 2 * VECTOR_BYTES
TILE_HEIGHT, TILE_WIDTH = (8, 2) if HAS_WIDE_REGISTERS else (5, 1)
# Up to this many rows take a single pass over a panel, which is possible only if a tile spans its width.
MAX_SINGLE_PASS_ROWS = TILE_HEIGHT if TILE_WIDTH * LANES == PANEL_WIDTH else 0
ROWS_PER_TASK = 128
SUMS_SIZE = ROWS_PER_TASK * PANEL_WIDTH


def count_panels(output_size: int, num_matrices: int) -> int:
    return -(-output_size * num_matrices // PANEL_WIDTH)


def allocate_panels(arena: Arena, dtype: torch.dtype, num_panels: int, input_size: int) -> Tensor:
    elements_per_word = 4 // dtype.itemsize
    return arena.allocate(
        (num_panels, input_size // elements_per_word, PANEL_WIDTH, elements_per_word), dtype
    )


def pack_panels(arena: Arena, dtype: torch.dtype, *matrices: Tensor) -> Tensor:
    outputs, inputs = matrices[0].shape
    panels = allocate_panels(arena, dtype, count_panels(outputs, len(matrices)), inputs)
    write_panels(panels, *matrices)
    return panels


def write_panels(panels: Tensor, *matrices: Tensor) -> None:
    """Copy one matrix [outputs, inputs] to `panels`, or two that share each panel."""
    words = (convert_to_words(matrix.to(panels.dtype), torch.int32) for matrix in matrices)
    write_columns(panels.flatten(2).view(torch.int32), words, len(matrices))


def write_columns(panels: Tensor, matrices: Iterable[Tensor], num_matrices: int) -> None:
    """Transpose matrices [outputs, depth] into `panels`, [panels, depth, PANEL_WIDTH]."""
    columns_per_matrix = PANEL_WIDTH // num_matrices
    for columns, words in zip(panels.split(columns_per_matrix, dim=2), matrices, strict=True):
        num_full_panels, remainder = divmod(len(words), columns_per_matrix)
        depth, num_full_rows = words.shape[1], num_full_panels * columns_per_matrix
        columns[:num_full_panels, :depth] = words[:num_full_rows].view(-1, columns_per_matrix, depth).mT
        columns[num_full_panels:, :depth, :remainder] = words[num_full_rows:].T


def convert_to_words(matrix: Tensor, word_dtype: torch.dtype) -> Tensor:
    """Return `matrix` as [outputs, depth in words], with any strides."""
    if matrix.stride(0) >= matrix.stride(1):
        return matrix.contiguous().view(word_dtype)
    # Interleaving the rows of a transposed matrix is several times faster than `contiguous`.
    elements_per_word = word_dtype.itemsize // matrix.itemsize
    words = matrix.new_empty(matrix.shape[1] // elements_per_word, len(matrix), elements_per_word)
    for element in range(elements_per_word):
        words[:, :, element] = matrix.T[element::elements_per_word]
    return words.flatten(1).view(word_dtype).T


def multiply_panel(
    x: Any,
    row_indices: ndarray | None,
    first_row: int,
    end_row: int,
    weights: int,
    prefetch_start: int,
    initial_sums: int,
    scaling: Any,
    first_column: int,
    out_address: int,
    out_stride: int,
) -> None:
    """Multiply rows [first_row, end_row) of `x[row_indices]` by the panel at the address `weights`.

    Each column's sum starts at its value at the address `initial_sums`, which is the bias for float weights.
    `scaling` converts the sums of int8 products to floats, and is None for the other dtypes. Its
    columns for this panel start at `first_column`. For quantized weights `x` is a tuple, and kernels compile
    `_call_quantized_matmul` instead.
    """
    num_tiles = (end_row - first_row + TILE_HEIGHT - 1) // TILE_HEIGHT
    depth = x.strides[0] // 4
    # Each pass over the panel prefetches a share of one panel's bytes, so that memory is never idle.
    prefetch_stride = (TILE_WIDTH * VECTOR_BYTES + num_tiles - 1) // num_tiles
    row = first_row
    for index in range(num_tiles):
        height = (end_row - row) // (num_tiles - index)  # equal heights, because short tiles are slow
        rows = get_tile_rows(row_indices, row, TILE_HEIGHT)
        for byte_offset in range(0, WORD_ROW_BYTES, TILE_WIDTH * VECTOR_BYTES):
            prefetch_address = prefetch_start + (index * WORD_ROW_BYTES + byte_offset) * depth // num_tiles
            target = out_address + (row - first_row) * out_stride + byte_offset
            tiles = create_zero_tiles(TILE_HEIGHT, TILE_WIDTH)
            for tile in literal_unroll(tiles):
                if get_tile_height(tile) == height:
                    sums = _accumulate_tile(
                        load_tile(tile, initial_sums + byte_offset, 0),
                        x,
                        rows,
                        weights + byte_offset,
                        prefetch_address,
                        prefetch_stride,
                    )
                    if scaling is not None:
                        sums = scale_tile(sums, scaling, row, first_column + byte_offset // 4)
                    store_tile(sums, target, out_stride)
        row += height


def _call_quantized_matmul(
    x: Any,
    row_indices: ndarray | None,
    first_row: int,
    end_row: int,
    weights: int,
    prefetch_start: int,
    bias: int,
    _scaling: None,
    _first_column: int,
    out_address: int,
    out_stride: int,
) -> None:
    """`x` holds the converted inputs, the address from `compile_panel_matmul`, and the `PanelLayout`."""
    inputs, code, layout = x
    rows = allocate_stack_array(np.int64, ROWS_PER_TASK, (end_row - first_row,))
    for row in range(first_row, end_row):
        rows[row - first_row] = get_address(inputs, row if row_indices is None else row_indices[row])
    call_address(
        code,
        0,
        get_address(rows, 0),
        len(rows),
        weights,
        prefetch_start,
        bias,
        out_address,
        out_stride,
        *layout,
    )


@overload(multiply_panel, jit_options={"no_cfunc_wrapper": True, **JIT_OPTIONS}, strict=False)
def _select_panel_matmul(x: Any, *_: Any) -> Any:
    return multiply_panel if isinstance(x, types.Array) else _call_quantized_matmul


@jit_inline
def _accumulate_tile(
    sums: Tile, x: ndarray, rows: Any, weights: int, prefetch_address: int, prefetch_stride: int
) -> Tile:
    for word in range(x.strides[0] // 4):
        prefetch(prefetch_address + word * prefetch_stride)
        prefetch(prefetch_address + word * prefetch_stride + VECTOR_BYTES)
        sums = add_products(sums, x, rows, word, weights, word * WORD_ROW_BYTES)
    return sums


@jit_inline
def store_gated_sums(
    sums: ndarray, activation: ActivationArgs, out: ndarray, first_row: int, column: int
) -> None:
    """Apply `activation` to a gated panel's `sums`, and store its LANES columns in `out`."""
    precise = get_elements_per_word(out) == 1
    for row in range(len(sums)):
        gate, up = load(sums, (row, 0)), load(sums, (row, LANES))
        store(out, (first_row + row, column), apply_gated_activation(gate, up, activation, precise))
