"""FP8 weights with a scale for each output channel, quantized at load with no calibration data."""

from torch import Tensor

from pagetide.layers.linear import ParameterKind
from pagetide.layers.quantization.matrices import Matrix, quantize_rows
from pagetide.layers.quantization.method import QuantizedLinearMethod


class Fp8LinearMethod(QuantizedLinearMethod):
    def get_bytes_per_parameter(self, kind: ParameterKind) -> float:
        return super().get_bytes_per_parameter(kind) if kind == "embedding" else 1

    def quantize_matrix(self, weight: Tensor, *, is_expert: bool) -> Matrix:
        return quantize_rows(weight, "e4m3")
