"""LLVM IR that decodes one vector of a quantized panel's words, and multiplies 4-bit codes."""

from llvmlite import ir

from pagetide_kernels.cpu.quantized_panels import PanelFormat
from pagetide_kernels.cpu.simd import CPU_FEATURES, FLOATS, I8, I16, I32, INTS, LANES, SHORTS, Emitter
from pagetide_kernels.ops.quantized import ElementType

BYTES, SHORT_PAIRS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)

# Without VNNI, products of 4-bit codes are summed in 16 bits: a third of the instructions of 32-bit sums.
HAS_SHORT_PRODUCTS = "+avx2" in CPU_FEATURES and not CPU_FEATURES & {"+avxvnni", "+avx512vnni"}
_E2M1_INTEGERS = [12 + sign * magnitude for sign in (1, -1) for magnitude in (0, 1, 2, 3, 4, 6, 8, 12)]


def load_integers(emitter: Emitter, element_type: ElementType, pointer: ir.Value) -> list[ir.Value]:
    """Return one or two vectors, whose lanes each hold the unsigned bytes for four adjacent inputs."""
    builder, words = emitter.builder, emitter.read(pointer, INTS)
    if element_type == "uint8":
        return [words]
    codes = [builder.and_(half, INTS(0x0F0F0F0F)) for half in (words, builder.lshr(words, INTS(4)))]
    return [_decode_e2m1(emitter, each) for each in codes] if element_type == "e2m1" else codes


def load_floats(
    emitter: Emitter, panel_format: PanelFormat, pointer: ir.Value, zero_points: ir.Value
) -> list[ir.Value]:
    """Return a vector of unscaled weights for each input of the word."""
    builder, element_type = emitter.builder, panel_format.element_type
    if panel_format.decodes_to_half:
        return _convert_e4m3(emitter, emitter.read(pointer, SHORTS))
    if element_type == "e4m3":
        return _shift_e4m3(emitter, emitter.read(pointer, SHORT_PAIRS))
    return [
        builder.fsub(
            builder.sitofp(builder.and_(builder.lshr(words, INTS(shift)), INTS(255)), FLOATS), zero_points
        )
        for words in load_integers(emitter, element_type, pointer)
        for shift in range(0, 32, 8)
    ]


def multiply_byte_pairs(emitter: Emitter, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Return the 16-bit sums of adjacent products. Requires HAS_SHORT_PRODUCTS."""
    return _call_x86(emitter, "pmadd.ub.sw", "pmaddubs.w", SHORT_PAIRS, BYTES, unsigned, signed)


def add_short_pairs(emitter: Emitter, pairs: ir.Value) -> ir.Value:
    """Return the 32-bit sums of adjacent lanes. Requires HAS_SHORT_PRODUCTS."""
    return _call_x86(emitter, "pmadd.wd", "pmaddw.d", INTS, SHORT_PAIRS, pairs, SHORT_PAIRS(1))


def _convert_e4m3(emitter: Emitter, pairs: ir.Value) -> list[ir.Value]:
    builder = emitter.builder
    halves = (
        builder.and_(builder.ashr(codes, SHORTS(1)), SHORTS(0xBF80))
        for codes in (builder.shl(pairs, SHORTS(8)), pairs)
    )
    return [builder.fpext(builder.bitcast(each, _HALVES), FLOATS) for each in halves]


def _shift_e4m3(emitter: Emitter, pairs: ir.Value) -> list[ir.Value]:
    """Move each code's sign to bit 31 of a float32, and its other bits to 26 through 20."""
    builder = emitter.builder
    even, odd = (
        builder.bitcast(builder.ashr(codes, SHORT_PAIRS(4)), INTS)
        for codes in (builder.shl(pairs, SHORT_PAIRS(8)), pairs)
    )
    return [
        builder.bitcast(builder.and_(bits, INTS(0x87F00000)), FLOATS)
        for bits in (builder.shl(even, INTS(16)), builder.shl(odd, INTS(16)), even, odd)
    ]


def _decode_e2m1(emitter: Emitter, words: ir.Value) -> ir.Value:
    builder = emitter.builder
    if "+avx2" in CPU_FEATURES:
        table = BYTES(_E2M1_INTEGERS * 4)
        return builder.bitcast(_call_x86(emitter, "pshuf.b", "pshuf.b", BYTES, BYTES, table, words), INTS)
    codes = builder.bitcast(words, BYTES)
    magnitudes = index = builder.and_(codes, BYTES(7))
    for code, magnitude in (5, 6), (6, 8), (7, 12):
        magnitudes = builder.select(
            builder.icmp_unsigned("==", index, BYTES(code)), BYTES(magnitude), magnitudes
        )
    values = builder.select(
        builder.icmp_unsigned("==", index, codes), magnitudes, builder.sub(BYTES(0), magnitudes)
    )
    return builder.bitcast(builder.add(values, BYTES(12)), INTS)


def _call_x86(
    emitter: Emitter,
    avx2_name: str,
    avx512_name: str,
    result: ir.VectorType,
    operand_type: ir.VectorType,
    *operands: ir.Value,
) -> ir.Value:
    """Apply one AVX-512 instruction, or its AVX2 form to each half."""
    builder = emitter.builder
    vectors = [builder.bitcast(operand, operand_type) for operand in operands]
    if "+avx512bw" in CPU_FEATURES:
        return emitter.call(f"llvm.x86.avx512.{avx512_name}.512", result, *vectors)

    def select_lanes(a: ir.Value, b: ir.Value, first: int, count: int) -> ir.Value:
        return builder.shuffle_vector(a, b, ir.VectorType(I32, count)(list(range(first, first + count))))

    count, half_result = operand_type.count // 2, ir.VectorType(result.element, result.count // 2)
    low, high = (
        emitter.call(
            f"llvm.x86.avx2.{avx2_name}", half_result, *(select_lanes(x, x, first, count) for x in vectors)
        )
        for first in (0, count)
    )
    return select_lanes(low, high, 0, result.count)
