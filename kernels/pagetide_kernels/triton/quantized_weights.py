"""The layout of quantized weights on the device: how they are packed, and how a kernel dequantizes a tile.

8-bit codes keep their order. 4-bit codes are packed 32 columns to four int32 words, in the order of a tensor
core's operand: column 8 * shift + 2 * word + half is nibble 4 * half + shift of its word. So one shift and
one mask of a word give two adjacent 16-bit operands in the thread that needs them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from pagetide_kernels.ops.quantized import ElementType, QuantizedMatrix
from pagetide_kernels.triton.device_info import DeviceInfo
from pagetide_kernels.triton.fp8 import convert_half, decode_e4m3
from pagetide_kernels.triton.moe import upload_tensor

_SINGLE_GROUP_SIZE = 2**30  # for any depth, so that layers of different depths share compiled kernels
_FLOAT32_EXPONENT_MASK = 0x7F800000


class WeightTensors(NamedTuple):
    """For stacked experts, each has a leading dimension of experts."""

    codes: Tensor  # [outputs, depth] bytes, or [outputs, ceil(depth / 32) * 4] int32
    scales: Tensor | None  # [groups, outputs], below 2 in magnitude. None if there is one group
    zero_points: Tensor | None  # [groups, outputs] uint8
    row_scales: Tensor  # [outputs] float32
    biases: Tensor | None  # [outputs] float32


class QuantizedWeight(NamedTuple):
    element_type: ElementType
    group_size: int
    depth: int
    tensors: WeightTensors
    input_indices: Tensor | None


class WeightPacker(NamedTuple):
    """Packs on the device, which is far faster than the host."""

    device: torch.device
    dtype: torch.dtype
    device_info: DeviceInfo

    def pack_matrices(
        self, matrices: Sequence[QuantizedMatrix], biases: Sequence[Tensor | None]
    ) -> QuantizedWeight:
        """Pack one matrix, or a gate and an up matrix, whose rows then alternate."""
        element_types, codes, scales, group_sizes, zero_points, row_scales, indices = zip(
            *matrices, strict=True
        )
        element_type, depth = element_types[0], codes[0].shape[1]
        group_scales, output_scales = self._split_scales(self._upload_rows(scales), element_type)
        if row_scales[0] is not None:
            output_scales *= self._upload_rows(row_scales)
        tensors = WeightTensors(
            self._pack_codes(self._upload_rows(codes), element_type),
            group_scales,
            None if zero_points[0] is None else self._upload_rows(zero_points).T.contiguous(),
            output_scales,
            None if biases[0] is None else self._upload_rows(biases).float(),
        )
        group_size = _SINGLE_GROUP_SIZE if group_scales is None else group_sizes[0]
        input_indices = None if indices[0] is None else self._upload_rows(indices[:1])
        return QuantizedWeight(element_type, group_size, depth, tensors, input_indices)

    def _upload_rows(self, sources: Sequence[Any]) -> Tensor:
        """Return the tensors in `sources` on the device, with their rows interleaved."""
        rows, *row_shape = sources[0].shape
        target = torch.empty(rows, len(sources), *row_shape, dtype=sources[0].dtype, device=self.device)
        for index, source in enumerate(sources):
            upload_tensor(source, target[:, index])
        return target.flatten(0, 1)

    def _pack_codes(self, codes: Tensor, element_type: ElementType) -> Tensor:
        if element_type == "e4m3":
            return codes.view(self.device_info.e4m3_dtype)
        if element_type == "uint8":
            return codes
        if codes.shape[1] % 32:
            codes = functional.pad(codes, (0, 16))
        # Each is [outputs, runs of 32 columns, shift // 2, word, half].
        low, high = codes.unflatten(1, (-1, 2, 2, 4, 2)).unbind(3)
        return low.add(high, alpha=16).permute(0, 1, 3, 4, 2).flatten(1).view(torch.int32)

    def _split_scales(self, scales: Tensor, element_type: ElementType) -> tuple[Tensor | None, Tensor]:
        """Factor a power of two out of each row, so that its weights are within float16's range."""
        if scales.shape[1] == 1:
            return None, scales[:, 0]
        exponent_bits = scales.abs().amax(1).view(torch.int32) & _FLOAT32_EXPONENT_MASK
        powers = exponent_bits.view(torch.float32).clamp_min(torch.finfo(torch.float32).tiny)
        dtype = torch.bfloat16 if (element_type, self.dtype) == ("e2m1", torch.float32) else self.dtype
        return (scales.T / powers).to(dtype).contiguous(), powers


@triton.jit
def dequantize_tile(
    codes: tl.tensor,  # [columns, depth] bytes, or [columns, depth / 8] words
    scales: tl.tensor,  # [columns, segments]: each applies to depth / segments adjacent codes
    zero_points: tl.tensor,  # same shape as `scales`
    ELEMENT_TYPE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return [columns, depth] weights, without their row scales. Only the product with `scales` rounds."""
    # Codes are decoded by placing their bits in a 16-bit float, since conversion instructions are slow.
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE and codes.dtype == tl.int32 else tl.float16
    # The bits of the power of two at which floats have a spacing of 1.
    INTEGER_BASE: tl.constexpr = (HALF.exponent_bias + HALF.fp_mantissa_width) << HALF.fp_mantissa_width
    if ELEMENT_TYPE == "e4m3":
        values = decode_e4m3(codes, HALF)
    elif ELEMENT_TYPE == "uint8":
        values = (codes.to(tl.int16) | INTEGER_BASE).to(HALF, bitcast=True)
    else:
        words = tl.reshape(codes, [codes.shape[0], codes.shape[1] // 4, 1, 4])
        pairs = words >> (4 * tl.arange(0, 4))[None, None, :, None]
        if ELEMENT_TYPE == "uint4":
            pairs = (pairs & 0x000F000F) | (INTEGER_BASE * 0x00010001)
        else:
            pairs = ((pairs & 0x00070007) << (HALF.fp_mantissa_width - 1)) | ((pairs & 0x00080008) << 12)
        halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        values = tl.reshape(halves, [codes.shape[0], 8 * codes.shape[1]]).to(HALF, bitcast=True)

    if ELEMENT_TYPE == "e2m1":
        # e2m1's exponent bias is 1, so multiply by 2 ** (bias - 1).
        FACTOR_BITS: tl.constexpr = (2 * HALF.exponent_bias - 1) << HALF.fp_mantissa_width
        values *= tl.full([], FACTOR_BITS, tl.int16).to(HALF, bitcast=True)
    elif zero_points is not None:
        offsets = (zero_points.to(tl.int16) | INTEGER_BASE).to(HALF, bitcast=True)
        values -= _repeat_columns(offsets, values.shape[1])
    elif ELEMENT_TYPE != "e4m3":
        OFFSET_BITS: tl.constexpr = INTEGER_BASE + (8 if ELEMENT_TYPE == "uint4" else 128)
        values -= tl.full([], OFFSET_BITS, tl.int16).to(HALF, bitcast=True)
    values = convert_half(values, DTYPE)
    if scales is not None:
        values *= _repeat_columns(scales.to(DTYPE), values.shape[1])
    return values


@triton.jit
def _repeat_columns(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    repeated = tl.broadcast_to(x[:, :, None], [x.shape[0], x.shape[1], WIDTH // x.shape[1]])
    return tl.reshape(repeated, [x.shape[0], WIDTH])
