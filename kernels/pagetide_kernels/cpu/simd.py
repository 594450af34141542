"""SIMD vectors of 16 float32 lanes for numba, which LLVM maps onto the CPU's registers.

Arrays hold float32, or bfloat16 viewed as uint16: `load` and `store` convert. Indexing is unchecked, and may
continue past the end of a C-contiguous array's last axis.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
CPU_FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS, INTS, SHORTS = (ir.VectorType(lane, LANES) for lane in (ir.FloatType(), I32, I16))

# For functions that kernels call: no reference counting, no exceptions, and no Python wrapper.
JIT_OPTIONS = {"_nrt": False, "error_model": "numpy"}
jit_helper = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **JIT_OPTIONS)
jit_inline = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **JIT_OPTIONS)


class BFloatType(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


class Emitter:
    """Emits LLVM IR for the body of a `@define_intrinsic` function."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def call(self, name: str, result: ir.Type, *args: ir.Value, flags: Sequence[str] = ()) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, args, fastmath=flags)

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        lanes = ir.VectorType(scalar.type, LANES)(None)
        return self.builder.shuffle_vector(
            self.builder.insert_element(lanes, scalar, I32(0)), lanes, INTS(None)
        )

    def to_vector(self, x: "Operand") -> ir.Value:
        if x.type == vector:
            return x.value
        return self.broadcast(self.context.cast(self.builder, x.value, x.type, types.float32))

    def to_int64(self, x: "Operand") -> ir.Value:
        return self.context.cast(self.builder, x.value, x.type, types.int64)

    def get_pointer(self, array: "Operand", index: "Operand") -> ir.Value:
        """Return a pointer to `array[index]`. Missing trailing indices are 0."""
        parts = index.unpack(self) if isinstance(index.type, types.BaseTuple) else [index]
        indices = [self.to_int64(part) for part in parts] + [I64(0)] * (array.type.ndim - len(parts))
        struct = self.context.make_array(array.type)(self.context, self.builder, array.value)
        return cgutils.get_item_pointer(self.context, self.builder, array.type, struct, indices)

    def read(self, pointer: ir.Value, value_type: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.bitcast(pointer, value_type.as_pointer()), align=1)

    def write(self, pointer: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def prefetch(self, pointer: ir.Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def from_bfloat(self, shorts: ir.Value) -> ir.Value:
        return self.builder.bitcast(self.builder.shl(self.builder.zext(shorts, INTS), INTS(16)), FLOATS)

    def to_bfloat(self, floats: ir.Value) -> ir.Value:
        """Round to nearest, ties to even."""
        builder = self.builder
        if "+avx512bf16" in CPU_FEATURES:
            name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
            return builder.bitcast(self.call(name, ir.VectorType(BFloatType(), LANES), floats), SHORTS)
        bits = builder.bitcast(floats, INTS)
        is_odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
        return builder.trunc(
            builder.lshr(builder.add(bits, builder.add(is_odd, INTS(0x7FFF))), INTS(16)), SHORTS
        )


class Operand:
    def __init__(self, numba_type: Any, value: ir.Value) -> None:
        self.type, self.value = numba_type, value

    def unpack(self, emitter: Emitter) -> list["Operand"]:
        return list(map(Operand, self.type, cgutils.unpack_tuple(emitter.builder, self.value)))


def define_intrinsic(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `body(emitter, *operands)` callable from kernels. `result` is a type, or computes one."""

    def decorate(body: Callable[..., Any]) -> Any:
        def infer_type(typing_context: Any, *args: Any) -> Any:
            def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
                emitter = Emitter(context, builder)
                return body(emitter, *Operand(signature.args[0], values[0]).unpack(emitter))

            return_type = result if isinstance(result, types.Type) else result(*args)
            return return_type(types.StarArgTuple.from_types(args)), generate_code

        infer_type.__name__, infer_type.__doc__ = body.__name__, body.__doc__
        return intrinsic(prefer_literal=not isinstance(result, types.Type))(infer_type)

    return decorate


@define_intrinsic(vector)
def splat(emitter: Emitter, x: Operand) -> ir.Value:
    return emitter.to_vector(x)


@define_intrinsic(vector)
def load(emitter: Emitter, array: Operand, index: Operand) -> ir.Value:
    pointer = emitter.get_pointer(array, index)
    if array.type.dtype == types.float32:
        return emitter.read(pointer, FLOATS)
    return emitter.from_bfloat(emitter.read(pointer, SHORTS))


@define_intrinsic(types.none)
def store(emitter: Emitter, array: Operand, index: Operand, x: Operand) -> None:
    is_float32 = array.type.dtype == types.float32
    emitter.write(emitter.get_pointer(array, index), x.value if is_float32 else emitter.to_bfloat(x.value))


@define_intrinsic(types.none)
def store_in_words(emitter: Emitter, array: Operand, index: Operand, part: Operand, x: Operand) -> None:
    """Store lane i in word i.

    For bfloat16, `part` 0 sets the low half and clears the high half, and `part` 1 sets the high half.
    """
    pointer, builder = emitter.get_pointer(array, index), emitter.builder
    if array.type.dtype == types.float32:
        emitter.write(pointer, x.value)
        return
    low = builder.zext(emitter.to_bfloat(x.value), INTS)
    packed = builder.or_(builder.shl(low, INTS(16)), builder.and_(emitter.read(pointer, INTS), INTS(0xFFFF)))
    emitter.write(pointer, builder.select(builder.trunc(emitter.to_int64(part), ir.IntType(1)), packed, low))


@define_intrinsic(types.none)
def store_bytes(emitter: Emitter, array: Operand, index: Operand, x: Operand) -> None:
    """Store the low byte of each lane, which must hold an integer value."""
    integers = emitter.builder.fptosi(x.value, INTS)
    emitter.write(
        emitter.get_pointer(array, index), emitter.builder.trunc(integers, ir.VectorType(I8, LANES))
    )


@define_intrinsic(types.float32)
def load_scalar(emitter: Emitter, array: Operand, index: Operand) -> ir.Value:
    """Load one element as a float32."""
    builder = emitter.builder
    value = builder.load(emitter.get_pointer(array, index))
    if array.type.dtype == types.float32:
        return value
    if array.type.dtype == types.int8:
        return builder.sitofp(value, ir.FloatType())
    return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), ir.FloatType())


@define_intrinsic(types.int64)
def get_elements_per_word(emitter: Emitter, array: Operand) -> ir.Value:
    """Return the number of elements in 32 bits. Unlike `itemsize`, this is a compile-time constant."""
    return I64(32 // array.type.dtype.bitwidth)


@define_intrinsic(types.int64)
def get_address(emitter: Emitter, array: Operand, index: Operand) -> ir.Value:
    return emitter.builder.ptrtoint(emitter.get_pointer(array, index), I64)


@define_intrinsic(types.none)
def prefetch(emitter: Emitter, address: Operand) -> None:
    """Prefetch a cache line into L2. An invalid address does not fault."""
    emitter.prefetch(emitter.builder.inttoptr(emitter.to_int64(address), cgutils.voidptr_t))


@define_intrinsic(vector)
def get_lane_indices(emitter: Emitter) -> ir.Value:
    return FLOATS([float(lane) for lane in range(LANES)])


@define_intrinsic(vector)
def select_less(emitter: Emitter, a: Operand, b: Operand, if_true: Operand, if_false: Operand) -> ir.Value:
    is_less = emitter.builder.fcmp_ordered("<", emitter.to_vector(a), emitter.to_vector(b))
    return emitter.builder.select(is_less, emitter.to_vector(if_true), emitter.to_vector(if_false))


@define_intrinsic(vector)
def propagate_nan(emitter: Emitter, source: Operand, x: Operand) -> ir.Value:
    """Return `x`, with NaN in the lanes where `source` has NaN."""
    is_nan = emitter.builder.fcmp_unordered("uno", source.value, source.value)
    return emitter.builder.select(is_nan, source.value, x.value)


@define_intrinsic(types.boolean)
def any_less(emitter: Emitter, a: Operand, b: Operand) -> ir.Value:
    is_less = emitter.builder.fcmp_ordered("<", emitter.to_vector(a), emitter.to_vector(b))
    return emitter.call("llvm.vector.reduce.or.v16i1", ir.IntType(1), is_less)


@define_intrinsic(vector)
def absolute(emitter: Emitter, x: Operand) -> ir.Value:
    return emitter.call("llvm.fabs.v16f32", FLOATS, x.value)


@define_intrinsic(vector)
def round_to_nearest(emitter: Emitter, x: Operand) -> ir.Value:
    return emitter.call("llvm.rint.v16f32", FLOATS, x.value)


@define_intrinsic(lambda x, distance: vector)
def apply_butterfly(emitter: Emitter, x: Operand, distance: Operand) -> ir.Value:
    """Replace each pair of lanes `distance` (a constant) apart with their sum and their difference."""
    bit = distance.type.literal_value
    partners = emitter.builder.shuffle_vector(x.value, x.value, INTS([lane ^ bit for lane in range(LANES)]))
    signs = FLOATS([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
    return emitter.call("llvm.fmuladd.v16f32", FLOATS, x.value, signs, partners)


@define_intrinsic(types.float32)
def reduce_sum(emitter: Emitter, x: Operand) -> ir.Value:
    scalar = ir.FloatType()
    return emitter.call(
        "llvm.vector.reduce.fadd.v16f32", scalar, scalar(0), x.value, flags=["reassoc", "nsz"]
    )


@define_intrinsic(types.float32)
def reduce_max(emitter: Emitter, x: Operand) -> ir.Value:
    """The lanes must hold no NaN, as `maximum` ensures."""
    return emitter.call("llvm.vector.reduce.fmax.v16f32", ir.FloatType(), x.value, flags=["nnan"])


@define_intrinsic(vector)
def _shift_into_exponent(emitter: Emitter, x: Operand) -> ir.Value:
    return emitter.builder.bitcast(
        emitter.builder.shl(emitter.builder.bitcast(x.value, INTS), INTS(23)), FLOATS
    )


def _define_arithmetic(operators: list[Any], opcode: str) -> None:
    @define_intrinsic(vector)
    def apply_operator(emitter: Emitter, a: Operand, b: Operand) -> ir.Value:
        return getattr(emitter.builder, opcode)(
            emitter.to_vector(a), emitter.to_vector(b), flags=["contract"]
        )

    for python_operator in operators:
        overload(python_operator, jit_options={"forceinline": True, "_nrt": False})(
            lambda a, b: (lambda a, b: apply_operator(a, b)) if vector in (a, b) else None
        )


_define_arithmetic([operator.add, operator.iadd], "fadd")
_define_arithmetic([operator.sub], "fsub")
_define_arithmetic([operator.mul], "fmul")
_define_arithmetic([operator.truediv], "fdiv")

Vector = Any
LOG2_E = 1.4426950408889634
_ROUNDING_BIAS = 1.5 * 2**23 + 127


@define_intrinsic(vector)
def maximum(emitter: Emitter, best: Operand, x: Operand) -> ir.Value:
    """A NaN in `x` is ignored."""
    a, b = emitter.to_vector(best), emitter.to_vector(x)
    return emitter.builder.select(emitter.builder.fcmp_ordered(">", b, a), b, a)


@jit_inline
def exp2(x: Vector, precise: bool) -> Vector:
    """Return 2**x for x < 128, and 0 for x <= -127. Accurate to float32 if `precise`, else to 1e-4."""
    x = maximum(-127.0, x)
    shifted = x + _ROUNDING_BIAS  # the sum's low bits are now round(x) + 127: a float32's exponent
    fraction = x - (shifted - _ROUNDING_BIAS)
    if precise:
        high = 0.05550333 + fraction * (0.009618437 + fraction * (0.001339887 + fraction * 0.0001535336))
        power = 1.0 + fraction * (0.6931472 + fraction * (0.2402265 + fraction * high))
    else:
        power = 1.0 + fraction * (0.69328293 + fraction * (0.24221097 + fraction * 0.05500893))
    return power * _shift_into_exponent(shifted)


def _get_array_type(dtype: Any, _: Any, shape: Any) -> Any:
    return types.Array(dtype.dtype, len(shape), "C")


@define_intrinsic(_get_array_type)
def allocate_stack_array(emitter: Emitter, dtype: Operand, capacity: Operand, shape: Operand) -> ir.Value:
    """Return an uninitialized array on this thread's stack, of at most `capacity` (a constant) elements."""
    element = emitter.context.get_data_type(dtype.type.dtype)
    data = cgutils.alloca_once(emitter.builder, element, size=capacity.type.literal_value)
    data.align = 64
    return _make_array(emitter, dtype, data, shape)


@define_intrinsic(_get_array_type)
def view_address(emitter: Emitter, dtype: Operand, start: Operand, shape: Operand) -> ir.Value:
    element = emitter.context.get_data_type(dtype.type.dtype)
    return _make_array(
        emitter, dtype, emitter.builder.inttoptr(emitter.to_int64(start), element.as_pointer()), shape
    )


def _make_array(emitter: Emitter, dtype: Operand, data: ir.Value, shape: Operand) -> ir.Value:
    sizes = [emitter.to_int64(size) for size in shape.unpack(emitter)]
    strides = [I64(dtype.type.dtype.bitwidth // 8)]
    for size in reversed(sizes[1:]):
        strides.insert(0, emitter.builder.mul(strides[0], size))
    array = emitter.context.make_array(_get_array_type(dtype.type, None, sizes))(
        emitter.context, emitter.builder
    )
    emitter.context.populate_array(
        array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()
