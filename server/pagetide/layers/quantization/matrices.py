"""Operations on matrices that are ready to pack: host tensors, or `QuantizedMatrix`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pagetide.distributed.shard import Shard
from pagetide.layers.loading import select_shards
from pagetide.layers.quantization.stored_matrix import COLUMN_ALIGNMENT, StoredMatrix
from pagetide_kernels import QuantizedMatrix
from pagetide_kernels.ops.quantized import E4M3_MAX, ElementType
from pagetide_kernels.reference.quantized import DEFAULT_ZERO_POINTS, dequantize_matrix

type Matrix = Tensor | QuantizedMatrix

_ELEMENTS_PER_CHUNK = 2**21  # bounds the float32 temporaries of quantization
# The standard deviation of uniformly random codes.
_CODE_DEVIATIONS = {"uint8": 74, "uint4": 4.6, "e2m1": 2.9, "e4m3": 100}


class MatrixLayout(NamedTuple):
    """What selects a kernel's variant."""

    element_type: ElementType
    group_size: int | None  # None if a row is one group
    has_zero_points: bool = False
    has_row_scales: bool = False
    has_input_indices: bool = False


def get_layout(matrix: QuantizedMatrix) -> MatrixLayout:
    optional_fields = matrix.zero_points, matrix.row_scales, matrix.input_indices
    group_size = matrix.group_size if matrix.scales.shape[1] > 1 else None
    return MatrixLayout(matrix.element_type, group_size, *(each is not None for each in optional_fields))


def select_matrix_shard(matrix: Tensor | StoredMatrix, outputs: Shard, inputs: Shard) -> Matrix:
    if isinstance(matrix, Tensor):
        return select_shards(matrix, outputs, inputs)
    return matrix.select_shard(outputs, inputs)


def sort_intermediate_axis(down: Tensor | StoredMatrix, shard: Shard) -> Shard:
    """The same share of an MLP's channels, taken in the order of `down`'s groups.

    `gate` and `up` then compute them in that order, so `down` needs no input indices and no padding.
    """
    if isinstance(down, Tensor) or down.group_indices is None:
        return shard
    return shard._replace(indices=down.group_indices.argsort(stable=True)[list(shard.indices)].tolist())


def can_fuse(first: Matrix, second: Matrix) -> bool:
    """Whether one kernel can multiply the same input by both."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    if get_layout(first) != get_layout(second):
        return False
    indices = first.input_indices, second.input_indices
    return indices[0] is None or indices[1] is None or torch.equal(indices[0], indices[1])


def concatenate_rows(matrices: list[QuantizedMatrix]) -> QuantizedMatrix:
    """`can_fuse` must hold."""
    names = [name for name in ("codes", "scales", "zero_points", "row_scales") if len(matrices) > 1]
    parts = {name: [getattr(matrix, name) for matrix in matrices] for name in names}
    return matrices[0]._replace(
        **{name: torch.cat(each) for name, each in parts.items() if each[0] is not None}  # type: ignore[arg-type]
    )


def convert_to_tensor(matrix: Matrix, input_size: int) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix
    values = dequantize_matrix(matrix)
    return (
        functional.pad(values, (0, input_size - values.shape[1])) if values.shape[1] < input_size else values
    )


def quantize_rows(weight: Tensor, element_type: ElementType) -> Matrix:
    """Round to the nearest e4m3 or uint8, with a scale for each row. An unaligned matrix stays as it is."""
    if weight.shape[1] % COLUMN_ALIGNMENT:
        return weight
    codes, scales = torch.empty(weight.shape, dtype=torch.uint8), torch.empty(len(weight), 1)
    max_value, chunk_rows = (
        E4M3_MAX if element_type == "e4m3" else 127,
        _ELEMENTS_PER_CHUNK // weight.shape[1],
    )
    for start in range(0, len(weight), chunk_rows):
        rows = slice(start, start + chunk_rows)
        values = weight[rows].to(torch.float32, copy=True)
        scales[rows] = (values.abs().amax(1, keepdim=True) / max_value).clamp_min(1e-30)
        values.div_(scales[rows]).clamp_(-max_value, max_value)
        if element_type == "e4m3":
            codes[rows] = values.to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            codes[rows] = values.round_().add_(DEFAULT_ZERO_POINTS[element_type])
    return QuantizedMatrix(element_type, codes, scales, weight.shape[1])


def create_random_matrix(
    layout: MatrixLayout, num_rows: int, num_columns: int, generator: torch.Generator
) -> QuantizedMatrix:
    """Scaled so that activations stay near 1. Matrices of one width have the same input indices."""
    element_type, group_size = layout.element_type, min(layout.group_size or num_columns, num_columns)
    num_groups = -(-num_columns // group_size)

    def create_rows(values: Tensor, width: int) -> Tensor:  # overlapping views, as in `RandomWeights`
        return values.as_strided((num_rows, width), (1, 1)).contiguous()

    def draw_integers(low: int, high: int, width: int) -> Tensor:
        return torch.randint(low, high, [num_rows + width], generator=generator, dtype=torch.uint8)

    if element_type == "e4m3":
        values = _CODE_DEVIATIONS["e4m3"] * torch.randn(num_rows + num_columns, generator=generator)
        codes = values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    else:  # centered on the default zero point
        codes = draw_integers(
            int(element_type != "e2m1"), 256 if element_type == "uint8" else 16, num_columns
        )
    magnitude = 1 / (_CODE_DEVIATIONS[element_type] * math.sqrt(num_columns))
    if element_type == "e2m1":  # powers of two, or e4m3 values if there are row scales
        scales = draw_integers(1, 3, num_groups).float()
        scales *= 1 if layout.has_row_scales else 2.0 ** round(math.log2(magnitude / 1.5))
    else:
        scales = draw_integers(8, 24, num_groups) / 16 * (1 if layout.has_row_scales else magnitude)
        scales = scales.bfloat16().float()
    middle = DEFAULT_ZERO_POINTS[element_type]
    return QuantizedMatrix(
        element_type,
        create_rows(codes, num_columns),
        create_rows(scales, num_groups),
        group_size,
        create_rows(draw_integers(middle - 2, middle + 3, num_groups), num_groups)
        if layout.has_zero_points
        else None,
        magnitude * draw_integers(8, 16, 0) / 16 if layout.has_row_scales else None,
        torch.arange(num_columns, dtype=torch.int32).flip(0) if layout.has_input_indices else None,
    )
