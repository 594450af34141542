"""Register-tiled matmul: the inner loop of both linear layers and attention.

Operands are read as 32-bit words: one float32, two bfloat16s or four int8s, adjacent along the reduction
axis. So one layout, [depth in words, columns], and one loop serve all three dtypes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from pagetide_kernels.cpu.simd import (
    CPU_FEATURES,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    BFloatType,
    Emitter,
    Operand,
    define_intrinsic,
)

# A tile must fit in the registers. Without AVX-512, one vector takes two or four of them.
HAS_WIDE_REGISTERS = "+avx512f" in CPU_FEATURES
VECTOR_BYTES = 4 * LANES

Tile = Any


class TileType(types.Type):
    """Accumulators, `height` rows by `width` vectors: float32, or the bits of int32 for int8 operands."""

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width
        super().__init__(f"Tile{height}x{width}")

    @property
    def layout(self) -> ir.Type:
        return ir.ArrayType(ir.ArrayType(FLOATS, self.width), self.height)

    @property
    def cells(self) -> list[tuple[int, int]]:
        return [(row, column) for row in range(self.height) for column in range(self.width)]


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, tile.layout)


def _get_tile_types(height: Any, width: Any) -> Any:
    return types.Tuple([TileType(h, width.literal_value) for h in range(height.literal_value, 0, -1)])


def _get_same_tile_type(tile: TileType, *_: Any) -> TileType:
    return tile


@define_intrinsic(_get_tile_types)
def create_zero_tiles(emitter: Emitter, height: Operand, width: Operand) -> ir.Value:
    """Return one tile of each height up to `height`. A `literal_unroll` over them compiles code for each."""
    return emitter.context.get_value_type(_get_tile_types(height.type, width.type))(None)


@define_intrinsic(types.int64)
def get_tile_height(emitter: Emitter, tile: Operand) -> ir.Value:
    return I64(tile.type.height)


@define_intrinsic(lambda table, first, count: types.UniTuple(types.int64, count.literal_value))
def load_addresses(emitter: Emitter, table: Operand, first: Operand, count: Operand) -> ir.Value:
    """Load `table[first : first + count]` as a tuple, for `add_products`."""
    return emitter.read(emitter.get_pointer(table, first), ir.ArrayType(I64, count.type.literal_value))


def _get_rows_type(indices: Any, _: Any, height: Any) -> Any:
    return types.int64 if indices == types.none else types.UniTuple(types.int64, height.literal_value)


@define_intrinsic(_get_rows_type)
def get_tile_rows(emitter: Emitter, indices: Operand, first: Operand, height: Operand) -> ir.Value:
    """Return `indices[first : first + height]`, or `first` if `indices` is None, for `add_products`."""
    if indices.type == types.none:
        return emitter.to_int64(first)
    return emitter.read(emitter.get_pointer(indices, first), ir.ArrayType(I64, height.type.literal_value))


@define_intrinsic(_get_same_tile_type)
def load_tile(emitter: Emitter, tile: Operand, start: Operand, row_bytes: Operand) -> ir.Value:
    accumulators = tile.value
    for cell in tile.type.cells:
        accumulators = emitter.builder.insert_value(
            accumulators, emitter.read(_get_cell_pointer(emitter, start, row_bytes, *cell), FLOATS), cell
        )
    return accumulators


@define_intrinsic(types.none)
def store_tile(emitter: Emitter, tile: Operand, start: Operand, row_bytes: Operand) -> None:
    for cell in tile.type.cells:
        emitter.write(
            _get_cell_pointer(emitter, start, row_bytes, *cell),
            emitter.builder.extract_value(tile.value, cell),
        )


@define_intrinsic(_get_same_tile_type)
def add_products(
    emitter: Emitter,
    tile: Operand,
    left: Operand,
    rows: Operand,
    word: Operand,
    right: Operand,
    offset: Operand,
) -> ir.Value:
    """tile[r, c] += left[rows[r], word] . (the vector of words `offset` bytes past address right[c])

    `rows` may be the first of adjacent rows, and `right` the address of the first of adjacent vectors.
    """
    builder = emitter.builder
    starts = [_get_item(emitter, right, c, VECTOR_BYTES) for c in range(tile.type.width)]
    columns = [
        emitter.read(_get_byte_pointer(emitter, start, emitter.to_int64(offset)), INTS) for start in starts
    ]
    multiply_add = MULTIPLY_ADD_BY_DTYPE[left.type.dtype]
    accumulators = tile.value
    for r in range(tile.type.height):
        row_start = emitter.get_pointer(left, Operand(types.int64, _get_item(emitter, rows, r, 1)))
        words = builder.bitcast(row_start, I32.as_pointer())
        factor = emitter.broadcast(emitter.read(builder.gep(words, [emitter.to_int64(word)]), I32))
        for c, column in enumerate(columns):
            total = multiply_add(emitter, builder.extract_value(accumulators, (r, c)), factor, column)
            accumulators = builder.insert_value(accumulators, total, (r, c))
    return accumulators


@define_intrinsic(_get_same_tile_type)
def scale_tile(emitter: Emitter, tile: Operand, scaling: Operand, row: Operand, column: Operand) -> ir.Value:
    """tile[r, c] = tile[r, c] * row_scales[row + r] * column_scales[column + c] + bias[column + c]

    `scaling` holds those three arrays. The input tile is int32, and the result is float32.
    """
    builder, accumulators = emitter.builder, tile.value
    row_scales, *column_arrays = scaling.unpack(emitter)
    for r, c in tile.type.cells:
        row_scale = emitter.broadcast(
            builder.load(builder.gep(emitter.get_pointer(row_scales, row), [I64(r)]))
        )
        scale, bias = (
            emitter.read(builder.gep(emitter.get_pointer(array, column), [I64(c * LANES)]), FLOATS)
            for array in column_arrays
        )
        total = builder.sitofp(builder.bitcast(builder.extract_value(accumulators, (r, c)), INTS), FLOATS)
        total = emitter.call("llvm.fmuladd.v16f32", FLOATS, builder.fmul(total, row_scale), scale, bias)
        accumulators = builder.insert_value(accumulators, total, (r, c))
    return accumulators


def _multiply_add_float32(emitter: Emitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    a, b = emitter.builder.bitcast(a, FLOATS), emitter.builder.bitcast(b, FLOATS)
    return emitter.call("llvm.fmuladd.v16f32", FLOATS, a, b, total)


def _multiply_add_bfloat16(emitter: Emitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    builder = emitter.builder
    if "+avx512bf16" in CPU_FEATURES:
        pairs = ir.VectorType(BFloatType(), 2 * LANES)
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return emitter.call(name, FLOATS, total, builder.bitcast(a, pairs), builder.bitcast(b, pairs))
    # A bfloat16 is the high half of a float32.
    total = _multiply_add_float32(emitter, total, builder.shl(a, INTS(16)), builder.shl(b, INTS(16)))
    return _multiply_add_float32(
        emitter, total, builder.and_(a, INTS(-0x10000)), builder.and_(b, INTS(-0x10000))
    )


def _multiply_add_int8(emitter: Emitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """The bytes of `a` are unsigned, and those of `b` signed."""
    builder = emitter.builder
    accumulators = builder.bitcast(total, INTS)

    def select_lanes(x: ir.Value, *bounds: int, second: ir.Value | None = None) -> ir.Value:
        indices = list(range(*bounds))
        return builder.shuffle_vector(x, second or x, ir.VectorType(I32, len(indices))(indices))

    if "+avx512vnni" in CPU_FEATURES:
        accumulators = emitter.call("llvm.x86.avx512.vpdpbusd.512", INTS, accumulators, a, b)
    elif "+avxvnni" in CPU_FEATURES:
        halves = (
            [select_lanes(x, first, first + LANES // 2) for x in (accumulators, a, b)]
            for first in (0, LANES // 2)
        )
        low, high = (emitter.call("llvm.x86.avx512.vpdpbusd.256", half[0].type, *half) for half in halves)
        accumulators = select_lanes(low, LANES, second=high)
    else:
        # The low bytes of 16-bit lanes and then the high, in the form that LLVM makes one `pmaddwd` of.
        shorts, wide = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, 2 * LANES)
        for shift in shorts(8), shorts(0):
            left = builder.lshr(builder.shl(builder.bitcast(a, shorts), shift), shorts(8))
            right = builder.ashr(builder.shl(builder.bitcast(b, shorts), shift), shorts(8))
            products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
            pairs = builder.add(
                select_lanes(products, 0, 2 * LANES, 2), select_lanes(products, 1, 2 * LANES, 2)
            )
            accumulators = builder.add(accumulators, pairs)
    return builder.bitcast(accumulators, FLOATS)


MULTIPLY_ADD_BY_DTYPE = {
    types.float32: _multiply_add_float32,
    types.uint16: _multiply_add_bfloat16,
    types.int8: _multiply_add_int8,
}


def _get_item(emitter: Emitter, sequence: Operand, index: int, step: int) -> ir.Value:
    """Index a tuple of integers, or the arithmetic sequence that starts at a single integer."""
    if isinstance(sequence.type, types.BaseTuple):
        return emitter.to_int64(sequence.unpack(emitter)[index])
    return emitter.builder.add(emitter.to_int64(sequence), I64(index * step))


def _get_cell_pointer(
    emitter: Emitter, start: Operand, row_bytes: Operand, row: int, column: int
) -> ir.Value:
    builder = emitter.builder
    offset = builder.add(builder.mul(emitter.to_int64(row_bytes), I64(row)), I64(column * VECTOR_BYTES))
    return _get_byte_pointer(emitter, emitter.to_int64(start), offset)


def _get_byte_pointer(emitter: Emitter, start: ir.Value, offset: ir.Value) -> ir.Value:
    return emitter.builder.gep(emitter.builder.inttoptr(start, ir.IntType(8).as_pointer()), [offset])
