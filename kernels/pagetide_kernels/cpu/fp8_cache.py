"""The elements of an FP8 KV cache, and the matmul tile that decodes them in registers.

The cache is an int8 array. A byte holds an e4m3 number with 1 added to its 7 magnitude bits, so that NaN
wraps to 0. Placed at bit 7 of a float16, the magnitude gives the number divided by 256, subnormals included.
Subtracting the 1 there turns a 0 into a float16 NaN, so decoding needs no comparison.

Like every operand of a tile, the cache is read in vectors of 32-bit words. A vector has four parts of LANES
adjacent bytes, one for each of four consecutive indices on the reduction axis.
"""

from typing import Any

from llvmlite import ir
from numba import types

from pagetide_kernels.cpu.simd import (
    CPU_FEATURES,
    FLOATS,
    I8,
    I64,
    INTS,
    LANES,
    SHORTS,
    Emitter,
    Operand,
    define_intrinsic,
)
from pagetide_kernels.cpu.tiles import VECTOR_BYTES
from pagetide_kernels.ops.quantized import E4M3_MAX

IS_SUPPORTED = "-f16c" not in CPU_FEATURES  # only x86 processors before AVX2 cannot convert float16
DECODE_DIVISOR = 256
PARTS_PER_WORD = 4

_BYTES = ir.VectorType(I8, LANES)
_ENCODED_ZERO = 1
_DROPPED_BITS = 23 - 3  # of a float32's mantissa
_MIN_NORMAL_BITS = (127 - 6) << 23  # 2**-6 as a float32


@define_intrinsic(types.boolean)
def is_fp8(emitter: Emitter, pages: Operand) -> ir.Value:
    """A compile-time constant."""
    return ir.IntType(1)(pages.type.dtype == types.int8)


def _get_operand_type(pages: Any) -> Any:
    return types.DType(types.float32 if pages.dtype == types.int8 else pages.dtype)


@define_intrinsic(_get_operand_type)
def get_operand_dtype(emitter: Emitter, pages: Operand) -> ir.Value:
    """Return the dtype of the queries and weights that multiply `pages`."""
    return emitter.context.get_dummy_value()


@define_intrinsic(types.none)
def store_fp8(emitter: Emitter, array: Operand, index: Operand, x: Operand) -> None:
    """Round to nearest, ties to even, and saturate."""
    builder = emitter.builder
    magnitude = emitter.call("llvm.fabs.v16f32", FLOATS, x.value)
    limit = FLOATS([E4M3_MAX] * LANES)
    magnitude = builder.select(builder.fcmp_ordered("<", magnitude, limit), magnitude, limit)
    exponent = builder.and_(builder.bitcast(magnitude, INTS), INTS(0xFF << 23))
    exponent = emitter.call("llvm.smax.v16i32", INTS, exponent, INTS(_MIN_NORMAL_BITS))
    # Adding this power of two rounds to e4m3's spacing, and leaves the significand in the sum's low bits.
    bias = builder.add(exponent, INTS(_DROPPED_BITS << 23))
    rounded = builder.bitcast(builder.fadd(magnitude, builder.bitcast(bias, FLOATS)), INTS)
    code = builder.lshr(builder.sub(exponent, INTS(_MIN_NORMAL_BITS)), INTS(_DROPPED_BITS))
    code = builder.add(builder.add(code, builder.sub(rounded, bias)), INTS(_ENCODED_ZERO))
    code = builder.select(builder.fcmp_unordered("uno", x.value, x.value), INTS(0), code)
    sign = builder.and_(builder.lshr(builder.bitcast(x.value, INTS), INTS(24)), INTS(0x80))
    emitter.write(emitter.get_pointer(array, index), builder.trunc(builder.or_(sign, code), _BYTES))


@define_intrinsic(types.none)
def clear_fp8_words(emitter: Emitter, array: Operand, index: Operand) -> None:
    """Store zeros in all parts of a vector of words."""
    emitter.write(emitter.get_pointer(array, index), ir.VectorType(I8, VECTOR_BYTES)(_ENCODED_ZERO))


@define_intrinsic(lambda tile, *_: tile)
def add_fp8_products(
    emitter: Emitter,
    tile: Operand,
    left: Operand,
    row: Operand,
    word: Operand,
    right: Operand,
    offset: Operand,
) -> ir.Value:
    """As `add_products`, with `right` in FP8 divided by DECODE_DIVISOR. A word of `left` is four float32s."""
    builder, accumulators = emitter.builder, tile.value
    if isinstance(right.type, types.BaseTuple):
        starts = [each.value for each in right.unpack(emitter)]
    else:
        starts = [builder.add(right.value, I64(c * VECTOR_BYTES)) for c in range(tile.type.width)]
    columns = [
        builder.gep(builder.inttoptr(start, I8.as_pointer()), [emitter.to_int64(offset)]) for start in starts
    ]
    first_factor = builder.mul(emitter.to_int64(word), I64(PARTS_PER_WORD))
    rows = []
    for r in range(tile.type.height):
        start = emitter.get_pointer(left, Operand(types.int64, builder.add(emitter.to_int64(row), I64(r))))
        rows.append(builder.gep(builder.bitcast(start, ir.FloatType().as_pointer()), [first_factor]))
    for part in range(PARTS_PER_WORD):
        vectors = [_load_fp8(emitter, builder.gep(column, [I64(part * LANES)])) for column in columns]
        factors = [emitter.broadcast(builder.load(builder.gep(each, [I64(part)]))) for each in rows]
        for r, c in tile.type.cells:
            total = builder.extract_value(accumulators, (r, c))
            total = emitter.call("llvm.fmuladd.v16f32", FLOATS, factors[r], vectors[c], total)
            accumulators = builder.insert_value(accumulators, total, (r, c))
    return accumulators


def _load_fp8(emitter: Emitter, pointer: ir.Value) -> ir.Value:
    builder = emitter.builder
    shifted = builder.shl(builder.sext(emitter.read(pointer, _BYTES), SHORTS), SHORTS(7))
    # The sign is now in bits 15 and 14, and the latter belongs to the exponent.
    bits = builder.sub(builder.and_(shifted, SHORTS(~(1 << 14))), SHORTS(_ENCODED_ZERO << 7))
    return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
