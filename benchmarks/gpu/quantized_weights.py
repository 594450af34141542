"""Random quantized weights, in the most common format of each element type."""

import torch

from pagetide_kernels import QuantizedMatrix
from pagetide_kernels.ops.quantized import ElementType
from pagetide_kernels.triton.quantized_weights import QuantizedWeight

# Block FP8, W8A8 with one group, GPTQ or AWQ, and MXFP4.
GROUP_SIZES: dict[ElementType, int | None] = {"e4m3": 128, "uint8": None, "uint4": 128, "e2m1": 32}


def create_matrix(element_type: ElementType, outputs: int, inputs: int) -> QuantizedMatrix:
    is_4_bit, group_size = element_type in ("uint4", "e2m1"), GROUP_SIZES[element_type] or inputs
    codes = torch.randint(16 if is_4_bit else 256, (outputs, inputs), dtype=torch.uint8)
    if element_type == "e4m3":
        codes &= 0xFE  # no code is NaN
    scales = torch.full((outputs, -(-inputs // group_size)), 2.0 ** (-8 if is_4_bit else -12))
    zero_points = torch.full(scales.shape, 8, dtype=torch.uint8) if element_type == "uint4" else None
    return QuantizedMatrix(element_type, codes, scales, group_size, zero_points)


def count_bytes(weight: QuantizedWeight) -> int:
    return sum(tensor.nbytes for tensor in weight.tensors if tensor is not None)
