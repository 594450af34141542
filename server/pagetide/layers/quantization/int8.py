"""INT8 W8A8, quantized at load with no calibration data.

Quantization error grows with a row's magnitude, and one activation channel can be thousands of times the
rest. As in SmoothQuant, such channels are scaled down and the inverse is folded into the next weight. The
scales are estimated from the weights alone, and are powers of two, so the unquantized result is unchanged.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from pagetide.distributed.group import TensorParallelGroup
from pagetide.layers.linear import ExpertsFunction, Linear, LinearFunction, LinearMethod, ParameterKind
from pagetide.layers.loading import Projection
from pagetide.layers.norm import RMSNorm
from pagetide.layers.quantization.matrices import Matrix, quantize_rows
from pagetide.layers.quantization.method import QuantizedLinearMethod
from pagetide_kernels import ExpertWeights, GatedActivation, Kernels

_MAX_LOG2_SCALE = 6
_NUM_SAMPLED_ROWS = 128


class Int8LinearMethod(LinearMethod):
    # Inputs that differ in their last bit quantize to other levels, which leaves correct kernels 6% apart.
    self_check_tolerance = 0.12

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self.ops, self._experts_method = kernels.int8_linear, _Int8ExpertsMethod(kernels)
        self.packed_layouts = self._experts_method.packed_layouts

    def get_bytes_per_parameter(self, kind: ParameterKind) -> float:
        return 1

    def load_experts(
        self, experts: Iterator[ExpertWeights], num_experts: int, group: TensorParallelGroup
    ) -> ExpertsFunction:
        return self._experts_method.load_experts(experts, num_experts, group)

    def load_linear(self, projections: list[Projection], input_norm: RMSNorm | None = None) -> Linear:
        weight = self._read_weights(projections)
        if input_norm:
            input_norm.weight, weight = smooth_norm_output(input_norm.weight, weight)
        return self._pack_linear(weight, projections)

    def load_gated_mlp(
        self,
        gate: Projection,
        up: Projection,
        down: Projection,
        activation: GatedActivation,
        input_norm: RMSNorm | None,
    ) -> tuple[LinearFunction, LinearFunction]:
        gate_weight, up_weight = gate.read_weight(), up.read_weight()
        if input_norm:
            input_norm.weight, gate_weight, up_weight = smooth_norm_output(
                input_norm.weight, gate_weight, up_weight
            )
        up_weight, down_weight = smooth_mlp_activations(gate_weight, up_weight, down.read_weight())
        return self._pack_gated_mlp(gate_weight, up_weight, down_weight, activation)


class _Int8ExpertsMethod(QuantizedLinearMethod):
    """Experts are neither smoothed nor rotated."""

    def quantize_matrix(self, weight: Tensor, *, is_expert: bool) -> Matrix:
        return quantize_rows(weight, "uint8")


def smooth_norm_output(norm_weight: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Returns the norm's weight, and then the weights [outputs, inputs] that read its output."""
    rows = torch.cat([weight[:: max(1, len(weight) // _NUM_SAMPLED_ROWS)] for weight in weights])
    scales = _compute_scales(norm_weight.abs().cpu() / rows.float().square().sum(0).sqrt())
    return norm_weight / scales.to(norm_weight), *(weight * scales.to(weight) for weight in weights)


def smooth_mlp_activations(gate: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `up` and `down`. A few such channels cause the massive activations of a text's first token."""
    scales = _compute_scales(gate.norm(dim=1).float() * up.norm(dim=1).float())
    return up / scales.to(up)[:, None], down * scales.to(down)


def _compute_scales(channel_magnitudes: Tensor) -> Tensor:
    """The square root of each channel's ratio to the median, which splits it between the operands."""
    log2_scales = (channel_magnitudes / channel_magnitudes.nanmedian()).log2().nan_to_num() / 2
    return log2_scales.round().clamp(0, _MAX_LOG2_SCALE).exp2()
