"""The memory layout of quantized weights. A panel holds these sections, each of PANEL_WIDTH columns:

- Output scales, float32.
- Group scales, [groups].
- Zero points, [groups] uint8, if the matrix has them.
- Codes, [depth in words]. A word is four uint8 codes, or eight 4-bit codes: the first four in the low
  halves of its bytes. If e4m3 codes decode through float16, it is two of them in 16 bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pagetide_kernels.cpu.panels import PANEL_WIDTH, convert_to_words, write_columns
from pagetide_kernels.cpu.simd import CPU_FEATURES, LANES
from pagetide_kernels.ops.quantized import ElementType, QuantizedMatrix

OUTPUT_SCALES_BYTES = 4 * PANEL_WIDTH
# e2m1 decodes to twice its value plus 12, which is an unsigned integer.
ZERO_POINTS = {"uint8": 128, "uint4": 8, "e4m3": 0, "e2m1": 12}
# Shifting e4m3 into a float32 is faster than converting from float16, but its subnormals stay subnormal, and
# only AMD's processors (those with SSE4a) multiply these at full speed.
_SHIFTS_E4M3 = "+sse4a" in CPU_FEATURES or "-f16c" in CPU_FEATURES
_E4M3_NAN = 0x7F


class PanelFormat(NamedTuple):
    """What a matmul is compiled for."""

    element_type: ElementType
    input_bits: int  # 8 for integer products, else those of the activations' float type
    block_size: int  # inputs that share a group, and the scale of int8 activations
    scale_bits: int  # bfloat16 or float32
    has_zero_points: bool
    decodes_to_half: bool  # e4m3 is placed in the bits of a float16, rather than those of a float32

    @property
    def code_bits(self) -> int:
        return 4 if self.element_type in {"uint4", "e2m1"} else 8

    @property
    def word_bytes(self) -> int:
        return 2 if self.decodes_to_half else 4

    @property
    def decoding_scale(self) -> float:
        """A weight divided by its decoded value. For e4m3 it is the difference of the exponent biases."""
        if self.element_type == "e4m3":
            return 2.0 ** (8 if self.decodes_to_half else 120)
        return 0.5 if self.element_type == "e2m1" else 1.0

    @property
    def input_scale(self) -> float:
        """A factor for float activations, so that their products with decoded values do not underflow."""
        return 2.0**60 if self.element_type == "e4m3" and not self.decodes_to_half else 1.0

    @property
    def input_block_bytes(self) -> int:
        """A block of int8 activations ends with two float32s: its scale and its offset."""
        return self.block_size * self.input_bits // 8 + (8 if self.input_bits == 8 else 0)


class PanelLayout(NamedTuple):
    num_blocks: int
    blocks_per_group: int
    zero_points_offset: int
    codes_offset: int
    panel_bytes: int


def plan_panels(
    matrix: QuantizedMatrix, dtype: torch.dtype, has_bfloat16_scales: bool
) -> tuple[PanelFormat, PanelLayout]:
    num_columns, num_groups = matrix.codes.shape[1], matrix.scales.shape[1]
    if num_columns % LANES or matrix.group_size % LANES:
        raise ValueError(
            f"A quantized matrix's columns and group_size must be multiples of {LANES}, got "
            f"{num_columns} and {matrix.group_size}"
        )
    block_size = LANES if num_columns % (2 * LANES) or matrix.group_size % (2 * LANES) else 2 * LANES
    input_bits = _select_input_bits(matrix.element_type, dtype)
    panel_format = PanelFormat(
        matrix.element_type,
        input_bits,
        block_size,
        scale_bits=16 if has_bfloat16_scales or matrix.element_type == "e2m1" else 32,
        has_zero_points=matrix.zero_points is not None,
        decodes_to_half=matrix.element_type == "e4m3" and (input_bits == 16 or not _SHIFTS_E4M3),
    )
    zero_points_offset = OUTPUT_SCALES_BYTES + num_groups * PANEL_WIDTH * panel_format.scale_bits // 8
    zero_points_bytes = num_groups * PANEL_WIDTH * panel_format.has_zero_points
    codes_offset = -(-(zero_points_offset + zero_points_bytes) // 64) * 64
    panel_bytes = codes_offset + num_columns * PANEL_WIDTH * panel_format.code_bits // 8
    return panel_format, PanelLayout(
        num_columns // block_size,
        matrix.group_size // block_size,
        zero_points_offset,
        codes_offset,
        panel_bytes,
    )


def write_quantized_panels(
    panels: Tensor, panel_format: PanelFormat, layout: PanelLayout, *matrices: QuantizedMatrix
) -> None:
    """Copy one matrix to `panels`, [panels, panel_bytes] int8, or two that share each panel."""

    def write_section(offset: int, values: list[Tensor]) -> None:
        section = panels[:, offset : offset + values[0][0].nbytes * PANEL_WIDTH].view(values[0].dtype)
        write_columns(section.unflatten(1, (-1, PANEL_WIDTH)), values, len(values))

    scale_dtype = torch.bfloat16 if panel_format.scale_bits == 16 else torch.float32
    write_section(0, [_compute_output_scales(matrix, panel_format)[:, None] for matrix in matrices])
    write_section(OUTPUT_SCALES_BYTES, [matrix.scales.to(scale_dtype) for matrix in matrices])
    if zero_points := [matrix.zero_points for matrix in matrices if matrix.zero_points is not None]:
        write_section(layout.zero_points_offset, zero_points)
    write_section(layout.codes_offset, [_pack_codes(matrix.codes, panel_format) for matrix in matrices])


def _select_input_bits(element_type: ElementType, dtype: torch.dtype) -> int:
    if dtype == torch.float32:
        return 32
    if element_type != "e4m3":
        return 8
    # Without bfloat16 products, widening the activations once leaves the tiles time to decode the weights.
    return 16 if "+avx512bf16" in CPU_FEATURES else 32


def _compute_output_scales(matrix: QuantizedMatrix, panel_format: PanelFormat) -> Tensor:
    scales = torch.full((len(matrix.codes),), panel_format.decoding_scale / panel_format.input_scale)
    if matrix.element_type == "e4m3":  # the kernels decode NaN as a finite value
        scales[(matrix.codes & _E4M3_NAN).amax(1) == _E4M3_NAN] = torch.nan
    return scales if matrix.row_scales is None else scales * matrix.row_scales


def _pack_codes(codes: Tensor, panel_format: PanelFormat) -> Tensor:
    words = convert_to_words(codes, torch.int16 if panel_format.decodes_to_half else torch.int32)
    if panel_format.code_bits == 8:
        return words
    return (words[:, 1::2] << 4).bitwise_or_(words[:, ::2])
