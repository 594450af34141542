"""The method for a checkpoint that was published quantized, and its stand-in with random weights."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pagetide.distributed.group import TensorParallelGroup
from pagetide.layers.linear import Experts, ExpertsFunction, ParameterKind
from pagetide.layers.loading import Weights
from pagetide.layers.quantization import formats
from pagetide.layers.quantization.config import NVFP4, QuantizationConfig
from pagetide.layers.quantization.matrices import (
    Matrix,
    MatrixLayout,
    can_fuse,
    convert_to_tensor,
    create_random_matrix,
    get_layout,
)
from pagetide.layers.quantization.method import QuantizedLinearMethod
from pagetide.layers.quantization.stored_matrix import COLUMN_ALIGNMENT, StoredMatrix
from pagetide_kernels import ExpertWeights, GatedActivation, Kernels, QuantizedMatrix
from pagetide_kernels.ops.moe import Routing

logger = logging.getLogger(__name__)


class CheckpointLinearMethod(QuantizedLinearMethod):
    def __init__(self, kernels: Kernels, config: QuantizationConfig) -> None:
        super().__init__(kernels)
        self._config = config

    def get_bytes_per_parameter(self, kind: ParameterKind) -> float:
        if kind == "embedding" or (kind == "linear" and self._config.quantizes_only_experts):
            return super().get_bytes_per_parameter(kind)
        return min(scheme.bytes_per_parameter for scheme in self._config.schemes)

    def open_matrix(self, weights: Weights, name: str, num_outputs: int, num_inputs: int) -> Any:
        matrix = formats.open_quantized_matrix(self._config, weights, name, num_outputs, num_inputs)
        return matrix or super().open_matrix(weights, name, num_outputs, num_inputs)

    def has_stack(self, weights: Weights, name: str) -> bool:
        names = (formats.find_stack_tensor(weights, name, suffix) for suffix in formats.CODE_SUFFIXES)
        return any(weights.get_shape(each) is not None for each in names)

    def open_stack(
        self, weights: Weights, name: str, shape: tuple[int, int, int], *, is_transposed: bool
    ) -> Iterable[Any]:
        matrices = formats.open_quantized_stack(self._config, weights, name, shape, is_transposed)
        name = formats.find_stack_tensor(weights, name, "weight")
        return matrices or super().open_stack(weights, name, shape, is_transposed=is_transposed)

    def load_experts(
        self, experts: Iterator[ExpertWeights], num_experts: int, group: TensorParallelGroup
    ) -> ExpertsFunction:
        queue = deque(experts)
        is_uniform = _can_pack_together(queue)
        experts = (queue.popleft() for _ in range(len(queue)))  # which releases each one's mapped pages
        if is_uniform:
            return super().load_experts(experts, num_experts, group)
        _warn_once("Experts with activation ordering or mixed formats run one at a time, which is slower.")
        return SequentialExperts([self._pack_alone(self._shard_expert(each, group)) for each in experts])

    def _pack_alone(self, expert: ExpertWeights) -> tuple[Experts, Tensor | None]:
        """Returns the expert, and the order in which it reads its input."""
        gate, up, down = expert[:3]
        hidden_size = len(down.codes if isinstance(down, QuantizedMatrix) else down)
        input_order = None
        if (
            all(isinstance(each, QuantizedMatrix) for each in (gate, up, down))
            and can_fuse(gate, up)
            and gate.codes.shape[1] == hidden_size
            and get_layout(gate)._replace(group_size=0, has_input_indices=False)
            == get_layout(down)._replace(group_size=0)
        ):
            input_order = None if gate.input_indices is None else gate.input_indices.to(self._kernels.device)
            gate, up = (each._replace(input_indices=None) for each in (gate, up))
        else:
            if any(isinstance(each, QuantizedMatrix) for each in (gate, up, down)):
                _warn_once("Experts whose matrices have different formats are dequantized to --dtype.")
            gate, up = (convert_to_tensor(each, hidden_size) for each in (gate, up))
            down = convert_to_tensor(down, len(gate))
        return self._pack_experts(iter([expert._replace(gate=gate, up=up, down=down)]), 1), input_order


class RandomLinearMethod(CheckpointLinearMethod):
    """Replaces each matrix that such a checkpoint usually quantizes with a random one in its first scheme."""

    def __init__(self, kernels: Kernels, config: QuantizationConfig) -> None:
        super().__init__(kernels, config)
        self._generator = torch.Generator().manual_seed(0)

    def quantize_matrix(self, weight: Tensor, *, is_expert: bool) -> Matrix:
        if weight.shape[1] % COLUMN_ALIGNMENT or (self._config.quantizes_only_experts and not is_expert):
            return weight
        scheme = self._config.schemes[0]
        layout = MatrixLayout(
            scheme.element_type,
            scheme.group_size,
            scheme.has_zero_points,
            has_row_scales=scheme == NVFP4,
            has_input_indices=scheme.is_reordered and not is_expert,
        )
        return create_random_matrix(layout, len(weight), weight.shape[1], self._generator)


@dataclass(frozen=True)
class SequentialExperts:
    """Runs the MoE kernel once for each expert, with the other experts' tokens marked as padding."""

    experts: list[tuple[Experts, Tensor | None]]  # each with the order in which it reads its input

    def __call__(self, x: Tensor, routing: Routing, activation: GatedActivation) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for index, (expert, input_order) in enumerate(self.experts):
            is_choice = routing.expert_ids == index
            is_routed = is_choice.any(1, keepdim=True)
            weights = routing.weights.where(is_choice, 0).sum(1, keepdim=True)
            inputs = x if input_order is None else x.index_select(1, input_order)
            output = expert(inputs, Routing(is_routed.int() - 1, weights), activation)
            total = total + output.where(is_routed, 0)
        return total.to(output.dtype)


def _can_pack_together(experts: Iterable[ExpertWeights]) -> bool:
    """Whether they meet the conditions of `ExpertWeights`, or none is quantized."""
    kinds, input_group_sizes, down_group_sizes = set[object](), set[int](), set[int]()
    for expert in experts:
        for index, matrix in enumerate(expert[:3]):
            if not isinstance(matrix, StoredMatrix):
                kinds.add(())
                continue
            if matrix.group_indices is not None or len(expert.down) % COLUMN_ALIGNMENT:
                return False
            kinds.add((matrix.element_type, matrix.zero_points is None, matrix.row_scales is None))
            (input_group_sizes if index < 2 else down_group_sizes).add(matrix.group_size)
    return max(len(kinds), len(input_group_sizes), len(down_group_sizes)) == 1


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
