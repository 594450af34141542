"""Linear layers whose weights stay quantized in memory. Every format converts to one description."""

from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from pagetide_kernels.ops.activation import GatedActivation

# Unsigned integers, and the OCP floats FP8 (with no infinities) and FP4.
ElementType = Literal["uint8", "uint4", "e4m3", "e2m1"]
E4M3_MAX = 448.0


class QuantizedMatrix(NamedTuple):
    """Host tensors of any strides. With g = column // group_size, a weight is

        (decode(codes[row, column]) - zero_points[row, g]) * scales[row, g] * row_scales[row]

    The number of columns is a multiple of 16. The last group may be partial.
    """

    element_type: ElementType
    codes: Tensor  # [outputs, columns] uint8: one element's bits in each byte, whatever its width
    scales: Tensor  # [outputs, groups] float32. For e2m1 they are exact in bfloat16
    group_size: int  # 16, a multiple of 32, or the number of columns if there is one group
    # [outputs, groups] uint8. If None: 128 for uint8, 8 for uint4, and 0 for floats, which never have any.
    zero_points: Tensor | None = None
    row_scales: Tensor | None = None  # [outputs] float32
    # [columns] int32: the input that each column multiplies, if they are reordered. Indices may repeat.
    input_indices: Tensor | None = None


class QuantizedLinearOps(Protocol):
    """As `LinearOps`. A packed weight takes at most 1.15 times the bytes of its codes and 16-bit scales, or
    of its codes and 8-bit scales for e2m1.

    If `dtype` is float32, results equal those of the dequantized weights. Otherwise a backend may also
    quantize the activations to 8 bits. NaN propagates.
    """

    def pack_weight(self, weight: QuantizedMatrix, bias: Tensor | None = None) -> Any: ...

    def pack_gated_weight(self, gate: QuantizedMatrix, up: QuantizedMatrix) -> Any:
        """The two have the same element type, group size, input indices and optional fields."""

    def apply_linear(self, x: Tensor, weight: Any) -> Tensor: ...

    def apply_gated_linear(self, x: Tensor, weight: Any, activation: GatedActivation) -> Tensor: ...
