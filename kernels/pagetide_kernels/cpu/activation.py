"""Activation functions on vectors. They propagate NaN, and `precise` is as in `exp2`."""

from pagetide_kernels.cpu.simd import LOG2_E, Vector, exp2, jit_inline, maximum, propagate_nan, select_less
from pagetide_kernels.ops.activation import GatedActivation

ActivationArgs = tuple[float, ...]


def get_activation_args(activation: GatedActivation) -> ActivationArgs:
    """Convert int fields to float, so that one compiled kernel serves every activation."""
    return tuple(map(float, activation))


@jit_inline
def apply_sigmoid_gate(x: Vector, gate: Vector, precise: bool) -> Vector:
    return x / (1.0 + _exp_negative(gate, precise))


@jit_inline
def apply_gated_activation(gate: Vector, up: Vector, activation: ActivationArgs, precise: bool) -> Vector:
    linear, cubic, limit, up_offset = activation
    gate = select_less(limit, gate, limit, gate)
    up = select_less(limit, up, limit, select_less(up, -limit, -limit, up))
    return apply_sigmoid_gate(gate * (up + up_offset), gate * (linear + cubic * gate * gate), precise)


@jit_inline
def apply_softcap(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    power = _exp_negative(x * (2 / cap), True)
    return cap * ((1.0 - power) / (1.0 + power))


@jit_inline
def _exp_negative(x: Vector, precise: bool) -> Vector:
    """exp(-x), saturating at a finite value."""
    return propagate_nan(x, exp2(maximum(-80.0, x) * -LOG2_E, precise))
