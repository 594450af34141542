"""Conversions to and from e4m3, and the quantization of activations for the FP8 tensor cores.

Before sm_89 Triton has no e4m3 type, so tensors are uint8 and are converted by bit manipulation. The
interpreter uses that path too, because its own conversions round incorrectly and lose NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.quantized import E4M3_MAX
from pagetide_kernels.triton.device_info import INTERPRETED

_E4M3_MAX, _E4M3_NAN = tl.constexpr(E4M3_MAX), tl.constexpr(0x7F)
_MIN_ABS_MAX = tl.constexpr(1e-20)  # gives a row of zeros a finite inverse scale
_CHUNK_SIZE = tl.constexpr(2048)
# The interpreter's run time depends on the number of programs, not on their size.
_ROWS_PER_PROGRAM = tl.constexpr(64 if INTERPRETED else 1)


def quantize_rows(x: Tensor, expert_ids: Tensor | None, *, compile_only: bool) -> tuple[Tensor, Tensor]:
    """Return e4m3 values and each row's float32 scale. A row whose expert id is negative is not read."""
    rows, width = x.shape
    values, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(rows, dtype=torch.float32)
    grid = (triton.cdiv(rows, _ROWS_PER_PROGRAM.value),)
    _quantize_e4m3_kernel.run(x, expert_ids, values, scales, rows, width, grid=grid, warmup=compile_only)
    return values, scales


@triton.jit
def encode_e4m3(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to nearest even, saturating at 448 and keeping NaN. `DTYPE` is e4m3 or uint8."""
    if INTERPRETED or tl.uint8 == DTYPE:
        magnitude = tl.minimum(tl.abs(x), _E4M3_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        # Round off 20 mantissa bits, and change the exponent's bias from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # At 2**14, float32 has the spacing of e4m3's subnormals.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(x == x, tl.where(magnitude < 2.0**-6, subnormal, normal), _E4M3_NAN)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = (code | sign).to(tl.uint8).to(DTYPE, bitcast=True)
    else:
        codes = x.to(DTYPE)
    return codes


@triton.jit
def decode_e4m3(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert e4m3 or its bits in uint8 to `DTYPE`, exactly."""
    if INTERPRETED or codes.dtype == tl.uint8:
        # Sign extension copies the sign to the top two bits. float16's exponent bias is greater by 8.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = bits.to(tl.float16, bitcast=True) * 256.0
        # NaN's code gives 480, the only value whose product with 140 overflows. This is faster than a select.
        values += values * 140.0 * 0.0
    else:
        values = codes.to(tl.float16)
    return convert_half(values, DTYPE)


@triton.jit
def convert_half(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Two conversions through float32 are faster than the instruction from float16 to bfloat16."""
    return x if x.dtype == DTYPE else x.to(tl.float32).to(DTYPE)


@triton.jit(do_not_specialize=["rows"])
def _quantize_e4m3_kernel(
    x: tl.tensor, expert_ids: tl.tensor, values: tl.tensor, scales: tl.tensor, rows: int, width: int
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS_PER_PROGRAM + tl.arange(0, _ROWS_PER_PROGRAM)[:, None]
    lane, row_mask = tl.arange(0, _CHUNK_SIZE)[None, :], row < rows
    if expert_ids is not None:
        row_mask = tl.load(expert_ids + row, row_mask, other=-1) >= 0
    abs_max = tl.full([_ROWS_PER_PROGRAM, _CHUNK_SIZE], _MIN_ABS_MAX, tl.float32)
    for start in range(0, width, _CHUNK_SIZE):
        chunk = tl.load(x + row * width + start + lane, row_mask & (start + lane < width), other=0.0)
        abs_max = tl.maximum(abs_max, tl.abs(chunk.to(tl.float32)), tl.PropagateNan.ALL)
    # `tl.max` ignores NaN, so the sum propagates it.
    scale = (tl.max(abs_max, 1, keep_dims=True) + tl.sum(0 * abs_max, 1, keep_dims=True)) / _E4M3_MAX
    tl.store(scales + row, scale, row_mask)
    for start in range(0, width, _CHUNK_SIZE):
        offsets, mask = row * width + start + lane, row_mask & (start + lane < width)
        scaled = tl.load(x + offsets, mask, other=0.0).to(tl.float32) * (1 / scale)
        tl.store(values + offsets, encode_e4m3(scaled, values.dtype.element_ty), mask)
