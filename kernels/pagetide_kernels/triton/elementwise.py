"""Elementwise ops, and the activation functions that other kernels share. Each computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.activation import GatedActivation
from pagetide_kernels.triton.device_info import INTERPRETED

_TILE_COLUMNS = tl.constexpr(1024)
# The interpreter's run time depends on the number of programs, not on their size.
_TILE_ROWS = tl.constexpr(32 if INTERPRETED else 1)


class TritonElementwiseOps:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def add_and_scale(self, x: Tensor, y: Tensor | None, scale: float, dtype: torch.dtype) -> Tensor:
        return _launch_kernel(_add_and_scale_kernel, x, dtype, y, float(scale))

    def apply_sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return _launch_kernel(_sigmoid_gate_kernel, x, self._dtype, gate, gate.shape[1] == 1)

    def apply_gated_activation(self, gate: Tensor, up: Tensor, activation: GatedActivation) -> Tensor:
        return _launch_kernel(_gated_activation_kernel, gate, self._dtype, up, *activation)

    def apply_softcap(self, logits: Tensor, cap: float) -> Tensor:
        return _launch_kernel(_softcap_kernel, logits, torch.float32, float(cap))


def _launch_kernel(kernel: triton.JITFunction, x: Tensor, dtype: torch.dtype, *arguments: object) -> Tensor:
    rows, width = x.shape
    output = torch.empty_like(x, dtype=dtype)
    grid = triton.cdiv(rows, _TILE_ROWS.value), triton.cdiv(width, _TILE_COLUMNS.value)
    kernel[grid](output, rows, width, x, *arguments)
    return output


@triton.jit
def compute_gated_activation(
    gate: tl.tensor,
    up: tl.tensor,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> tl.tensor:
    """The formula of `GatedActivation`, with no instruction for a parameter that has its default."""
    if float("inf") > LIMIT:
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike `tl.minimum`, this propagates NaN
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if UP_OFFSET != 0:
        up += UP_OFFSET
    logit = gate * LINEAR if CUBIC == 0 else gate * (LINEAR + CUBIC * gate * gate)
    return gate / (1 + tl.exp(-logit)) * up


@triton.jit
def compute_tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has no libdevice, and the `tanh.approx` instruction has only 11 exact bits."""
    return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def _get_tile(rows: int, width: int) -> tuple:
    """Return the row, the offset and the validity mask of each of this program's elements."""
    row = tl.program_id(0).to(tl.int64) * _TILE_ROWS + tl.arange(0, _TILE_ROWS)[:, None]
    column = tl.program_id(1) * _TILE_COLUMNS + tl.arange(0, _TILE_COLUMNS)[None, :]
    return row, row * width + column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["rows"])
def _add_and_scale_kernel(
    output: tl.tensor, rows: int, width: int, x: tl.tensor, y: tl.tensor, scale: float
) -> None:
    _, offsets, mask = _get_tile(rows, width)
    total = tl.load(x + offsets, mask).to(tl.float32)
    if y is not None:
        total += tl.load(y + offsets, mask).to(tl.float32)
    tl.store(output + offsets, total * scale, mask)


@triton.jit(do_not_specialize=["rows"])
def _sigmoid_gate_kernel(
    output: tl.tensor, rows: int, width: int, x: tl.tensor, gate: tl.tensor, IS_PER_ROW: tl.constexpr
) -> None:
    row, offsets, mask = _get_tile(rows, width)
    logit = tl.load(gate + row, row < rows) if IS_PER_ROW else tl.load(gate + offsets, mask)
    gated = tl.load(x + offsets, mask).to(tl.float32) * tl.sigmoid(logit.to(tl.float32))
    tl.store(output + offsets, gated, mask)


@triton.jit(do_not_specialize=["rows"])
def _gated_activation_kernel(
    output: tl.tensor,
    rows: int,
    width: int,
    gates: tl.tensor,
    ups: tl.tensor,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> None:
    _, offsets, mask = _get_tile(rows, width)
    gate, up = tl.load(gates + offsets, mask).to(tl.float32), tl.load(ups + offsets, mask).to(tl.float32)
    tl.store(output + offsets, compute_gated_activation(gate, up, LINEAR, CUBIC, LIMIT, UP_OFFSET), mask)


@triton.jit(do_not_specialize=["rows"])
def _softcap_kernel(output: tl.tensor, rows: int, width: int, logits: tl.tensor, cap: float) -> None:
    _, offsets, mask = _get_tile(rows, width)
    tl.store(output + offsets, cap * compute_tanh(tl.load(logits + offsets, mask).to(tl.float32) / cap), mask)
