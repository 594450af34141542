"""The matmul of a quantized panel, whose tiles decode their weights in registers.

It is compiled once for each `PanelFormat`, as a C function. The kernels of linear layers and experts call it
by address, so they are the same code for every format.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from pagetide_kernels.cpu.compiler import compile_function
from pagetide_kernels.cpu.panels import PANEL_WIDTH, TILE_HEIGHT
from pagetide_kernels.cpu.quantized_decoding import (
    HAS_SHORT_PRODUCTS,
    SHORT_PAIRS,
    add_short_pairs,
    load_floats,
    load_integers,
    multiply_byte_pairs,
)
from pagetide_kernels.cpu.quantized_panels import OUTPUT_SCALES_BYTES, ZERO_POINTS, PanelFormat
from pagetide_kernels.cpu.simd import (
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    LANES,
    SHORTS,
    Emitter,
    Operand,
    define_intrinsic,
)
from pagetide_kernels.cpu.tiles import HAS_WIDE_REGISTERS, MULTIPLY_ADD_BY_DTYPE

# Tiles up to this height span the panel, and taller ones take a pass for each of its two vectors.
_MAX_WIDE_HEIGHT = TILE_HEIGHT if HAS_WIDE_REGISTERS else 2
_STREAMING_PREFETCH_BYTES = 2048
# How many inputs' products with the largest code, 15 or 24, fit in a pair of 16-bit sums.
_SHORT_SUM_INPUTS = {"uint4": 32, "e2m1": 16}

Cells = dict[tuple[int, int], ir.Value]  # by row and vector


class _FormatType(types.Dummy):
    """Makes a `PanelFormat` part of a function's signature. The argument's value is unused."""

    def __init__(self, panel_format: PanelFormat) -> None:
        self.panel_format = panel_format
        super().__init__("_".join(map(str, panel_format)))


register_model(_FormatType)(models.OpaqueModel)


@functools.cache
def compile_panel_matmul(panel_format: PanelFormat) -> Any:
    return compile_function(_multiply_quantized_panel, _FormatType(panel_format), *[types.int64] * 12)


def _multiply_quantized_panel(
    panel_format: Any,
    row_table: int,
    num_rows: int,
    panel: int,
    prefetch_address: int,
    bias: int,
    out_address: int,
    out_stride: int,
    num_blocks: int,
    blocks_per_group: int,
    zero_points_offset: int,
    codes_offset: int,
    panel_bytes: int,
) -> None:
    """As `multiply_panel`. `row_table` is the address of the rows' addresses. The rest is a `PanelLayout`."""
    if num_rows <= _MAX_WIDE_HEIGHT:  # a single pass reads the panel as it arrives
        prefetch_address = panel + codes_offset + _STREAMING_PREFETCH_BYTES
    layout = num_blocks, blocks_per_group, zero_points_offset, codes_offset
    num_tiles, row = (num_rows + TILE_HEIGHT - 1) // TILE_HEIGHT, 0
    for index in range(num_tiles):
        height = (num_rows - row) // (num_tiles - index)
        num_passes = 1 if height <= _MAX_WIDE_HEIGHT else 2
        prefetch_bytes = panel_bytes // (num_tiles * num_passes)
        for column in range(0, num_passes * LANES, LANES):
            operands = row_table + 8 * row, panel, column, bias, out_address + row * out_stride, out_stride
            prefetching = prefetch_address, prefetch_bytes // num_blocks
            _multiply_tile(panel_format, height, operands, prefetching, layout)
            prefetch_address += prefetch_bytes
        row += height


@define_intrinsic(types.none)
def _multiply_tile(emitter: Emitter, panel_format: Operand, height: Operand, *tuples: Operand) -> None:
    builder = emitter.builder
    args = [[emitter.to_int64(item) for item in each.unpack(emitter)] for each in tuples]
    for candidate in range(1, TILE_HEIGHT + 1):
        with builder.if_then(builder.icmp_signed("==", emitter.to_int64(height), I64(candidate))):
            _TileEmitter(emitter, panel_format.type.panel_format, candidate, *args).emit_tile()


class _TileEmitter:
    """Emits the code for a tile of one height. Addresses and indices are int64 values."""

    def __init__(
        self,
        emitter: Emitter,
        panel_format: PanelFormat,
        height: int,
        operands: list[ir.Value],
        prefetching: list[ir.Value],
        layout: list[ir.Value],
    ) -> None:
        self._emitter, self._builder, self._format = emitter, emitter.builder, panel_format
        row_table, self._panel, self._column, self._bias, self._out, self._out_stride = operands
        self._prefetch_address, self._prefetch_stride = prefetching
        self._num_blocks, self._blocks_per_group, self._zero_points_offset, self._codes_offset = layout
        self._vectors = range(2 if height <= _MAX_WIDE_HEIGHT else 1)
        self._rows = [emitter.read(self._get_pointer(row_table, 8 * row), I64) for row in range(height)]
        self._cells = [(row, vector) for row in range(height) for vector in self._vectors]
        self._word_inputs = 8 * panel_format.word_bytes // panel_format.code_bits

    def emit_tile(self) -> None:
        builder, totals = self._builder, self._create_accumulators()
        with cgutils.for_range_slice(builder, I64(0), self._num_blocks, self._blocks_per_group) as (
            first_block,
            group,
        ):
            end = self._emitter.call(
                "llvm.smin.i64", I64, builder.add(first_block, self._blocks_per_group), self._num_blocks
            )
            if self._format.input_bits == 8:
                with self._iterate_blocks(first_block, end) as block:
                    self._add_scaled(totals, self._multiply_integer_block(block, group), group)
            else:
                sums = self._create_accumulators()
                with self._iterate_blocks(first_block, end) as block:
                    self._multiply_float_block(sums, block, group)
                self._add_scaled(totals, {cell: builder.load(each) for cell, each in sums.items()}, group)
        for (row, vector), total in totals.items():
            scale, bias = (
                self._emitter.read(self._get_vector_pointer(start, I64(0), vector, 4), FLOATS)
                for start in (self._panel, self._bias)
            )
            out_row = builder.add(self._out, builder.mul(self._out_stride, I64(row)))
            self._emitter.write(
                self._get_vector_pointer(out_row, I64(0), vector, 4),
                self._multiply_add(builder.load(total), scale, bias),
            )

    def _multiply_integer_block(self, block: ir.Value, group: ir.Value) -> Cells:
        """Return the products of a block's dequantized activations and its codes minus their zero points."""
        emitter, builder, block_size = self._emitter, self._builder, self._format.block_size
        element_type = self._format.element_type
        short_sum_inputs = _SHORT_SUM_INPUTS.get(element_type) if HAS_SHORT_PRODUCTS else None
        sums = dict.fromkeys(self._cells, INTS(0))
        short_sums = dict.fromkeys(self._cells, SHORT_PAIRS(0))
        for first in range(0, block_size, self._word_inputs):
            codes = [
                load_integers(emitter, element_type, self._get_word_pointer(block, I64(first), vector))
                for vector in self._vectors
            ]
            for part in range(self._word_inputs // 4):
                for row, vector in self._cells:
                    cell, weights = (row, vector), codes[vector][part]
                    inputs = self._broadcast_input(row, block, I64(first + 4 * part), I32)
                    if short_sum_inputs:
                        products = multiply_byte_pairs(emitter, weights, inputs)
                        short_sums[cell] = builder.add(short_sums[cell], products)
                    else:
                        total = MULTIPLY_ADD_BY_DTYPE[types.int8](emitter, sums[cell], weights, inputs)
                        sums[cell] = builder.bitcast(total, INTS)
            if short_sum_inputs and (first + self._word_inputs) % min(short_sum_inputs, block_size) == 0:
                for cell, pairs in short_sums.items():
                    sums[cell] = builder.add(sums[cell], add_short_pairs(emitter, pairs))
                    short_sums[cell] = SHORT_PAIRS(0)

        def dequantize_sums(row: int, vector: int) -> ir.Value:
            scale, offset = (
                self._broadcast_input(row, block, I64(block_size + index), ir.FloatType()) for index in (0, 4)
            )
            if self._format.has_zero_points:
                offset = builder.fmul(offset, self._load_zero_points(group, vector))
            return self._multiply_add(builder.sitofp(sums[row, vector], FLOATS), scale, offset)

        return {cell: dequantize_sums(*cell) for cell in self._cells}

    def _multiply_float_block(self, sums: Cells, block: ir.Value, group: ir.Value) -> None:
        emitter, builder, input_bytes = self._emitter, self._builder, self._format.input_bits // 8
        multiply_add = MULTIPLY_ADD_BY_DTYPE[types.float32 if input_bytes == 4 else types.uint16]
        zero_points = [self._load_zero_points(group, vector) for vector in self._vectors]
        with cgutils.for_range(builder, I64(self._format.block_size // self._word_inputs)) as loop:
            first = builder.mul(loop.index, I64(self._word_inputs))
            for vector in self._vectors:
                pointer = self._get_word_pointer(block, first, vector)
                weights = load_floats(emitter, self._format, pointer, zero_points[vector])
                if input_bytes == 2:  # e4m3 is exact in bfloat16
                    low, high = (builder.bitcast(each, INTS) for each in weights)
                    weights = [builder.or_(builder.lshr(low, INTS(16)), high)]
                for index, each in enumerate(weights):
                    offset = builder.add(builder.mul(first, I64(input_bytes)), I64(4 * index))
                    for row in range(len(self._rows)):
                        inputs, total = self._broadcast_input(row, block, offset, I32), sums[row, vector]
                        builder.store(multiply_add(emitter, builder.load(total), inputs, each), total)

    def _add_scaled(self, totals: Cells, sums: Cells, group: ir.Value) -> None:
        builder, scale_bytes = self._builder, self._format.scale_bits // 8
        start = builder.add(self._panel, I64(OUTPUT_SCALES_BYTES))
        for (row, vector), total in totals.items():
            pointer = self._get_vector_pointer(start, group, vector, scale_bytes)
            scales = (
                self._emitter.read(pointer, FLOATS)
                if scale_bytes == 4
                else self._emitter.from_bfloat(self._emitter.read(pointer, SHORTS))
            )
            builder.store(self._multiply_add(sums[row, vector], scales, builder.load(total)), total)

    @contextmanager
    def _iterate_blocks(self, first: ir.Value, end: ir.Value) -> Iterator[ir.Value]:
        """Each iteration prefetches as many bytes as it reads."""
        builder, panel_format = self._builder, self._format
        bits = panel_format.block_size * panel_format.code_bits + panel_format.scale_bits
        bits += 8 * panel_format.has_zero_points
        with cgutils.for_range(builder, end, start=first) as loop:
            address = builder.add(self._prefetch_address, builder.mul(loop.index, self._prefetch_stride))
            for offset in range(0, len(self._vectors) * LANES * bits // 8, 64):
                self._emitter.prefetch(self._get_pointer(address, offset))
            yield loop.index

    def _load_zero_points(self, group: ir.Value, vector: int) -> ir.Value:
        if not self._format.has_zero_points:
            return FLOATS(float(ZERO_POINTS[self._format.element_type]))
        start = self._builder.add(self._panel, self._zero_points_offset)
        values = self._emitter.read(
            self._get_vector_pointer(start, group, vector, 1), ir.VectorType(I8, LANES)
        )
        return self._builder.uitofp(values, FLOATS)

    def _broadcast_input(self, row: int, block: ir.Value, offset: ir.Value, scalar_type: ir.Type) -> ir.Value:
        offset = self._builder.add(self._builder.mul(block, I64(self._format.input_block_bytes)), offset)
        return self._emitter.broadcast(
            self._emitter.read(self._get_pointer(self._rows[row], offset), scalar_type)
        )

    def _get_word_pointer(self, block: ir.Value, first_input: ir.Value, vector: int) -> ir.Value:
        builder, word_inputs = self._builder, self._word_inputs
        word = builder.add(
            builder.mul(block, I64(self._format.block_size // word_inputs)),
            builder.udiv(first_input, I64(word_inputs)),
        )
        start = builder.add(self._panel, self._codes_offset)
        return self._get_vector_pointer(start, word, vector, self._format.word_bytes)

    def _get_vector_pointer(self, start: ir.Value, index: ir.Value, vector: int, item_bytes: int) -> ir.Value:
        """Return a pointer to this tile's `vector` in row `index` of an array of PANEL_WIDTH columns."""
        builder = self._builder
        start = builder.add(start, builder.mul(self._column, I64(item_bytes)))
        item = builder.add(builder.mul(index, I64(PANEL_WIDTH)), I64(vector * LANES))
        return self._get_pointer(start, builder.mul(item, I64(item_bytes)))

    def _get_pointer(self, address: ir.Value, offset: ir.Value | int) -> ir.Value:
        start = self._builder.inttoptr(address, I8.as_pointer())
        return self._builder.gep(start, [I64(offset) if isinstance(offset, int) else offset])

    def _create_accumulators(self) -> Cells:
        return {cell: cgutils.alloca_once_value(self._builder, FLOATS(None)) for cell in self._cells}

    def _multiply_add(self, a: ir.Value, b: ir.Value, addend: ir.Value) -> ir.Value:
        return self._emitter.call("llvm.fmuladd.v16f32", FLOATS, a, b, addend)
