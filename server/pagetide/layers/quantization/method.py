"""The base of the methods whose matrices are `QuantizedMatrix`: it shards, fuses and packs them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pagetide.distributed.group import TensorParallelGroup
from pagetide.distributed.shard import Shard
from pagetide.errors import StartupError
from pagetide.layers.linear import Experts, ExpertsFunction, Linear, LinearFunction, LinearMethod
from pagetide.layers.loading import Projection, shard_expert
from pagetide.layers.norm import RMSNorm
from pagetide.layers.quantization.matrices import (
    Matrix,
    can_fuse,
    concatenate_rows,
    convert_to_tensor,
    get_layout,
    select_matrix_shard,
    sort_intermediate_axis,
)
from pagetide.layers.quantization.stored_matrix import COLUMN_ALIGNMENT, round_up
from pagetide_kernels import ExpertWeights, GatedActivation, QuantizedMatrix

_MAX_SHARD_IMBALANCE = 1.05


class QuantizedLinearMethod(LinearMethod):
    """A subclass reads quantized matrices in `open_matrix`, or creates them in `quantize_matrix`."""

    def quantize_matrix(self, weight: Tensor, *, is_expert: bool) -> Matrix:
        """Called for each shard of a decoder layer's matrix that is stored unquantized."""
        return weight

    def split_intermediate_axis(self, size: int, group: TensorParallelGroup) -> Shard:
        """On the coarsest boundaries that balance the ranks, so that few groups of columns are split."""
        if size < COLUMN_ALIGNMENT * group.size:
            raise StartupError(
                f"--tensor-parallel-size {group.size} leaves a rank fewer than {COLUMN_ALIGNMENT} "
                f"of an MLP's {size} quantized channels: lower it."
            )
        max_size = _MAX_SHARD_IMBALANCE * size / group.size
        units = [unit for unit in (128, 64) if round_up(-(-size // group.size), unit) <= max_size]
        unit = units[0] if units else 32 if size >= 32 * group.size else COLUMN_ALIGNMENT
        own_units = Shard.from_split(-(-size // unit), group.rank, group.size).indices
        indices = range(own_units[0] * unit, min(size, (own_units[-1] + 1) * unit))
        return Shard(size, indices, round_up(len(indices), COLUMN_ALIGNMENT))

    def read_dense_weight(self, projection: Projection) -> Tensor:
        return convert_to_tensor(self._read_shard(projection), projection.inputs.padded_size)

    def load_lm_head(self, projection: Projection) -> LinearFunction:
        return self._pack_matrices([self._read_shard(projection)], [projection])

    def load_linear(self, projections: list[Projection], input_norm: RMSNorm | None = None) -> LinearFunction:
        matrices = [self._quantize_shard(self._read_shard(each)) for each in projections]
        starts = [0, *(i for i in range(1, len(matrices)) if not can_fuse(matrices[i - 1], matrices[i]))]
        parts = [
            self._pack_matrices(matrices[start:end], projections[start:end])
            for start, end in itertools.pairwise([*starts, len(matrices)])
        ]
        return parts[0] if len(parts) == 1 else ConcatenatedLinear(parts)

    def load_gated_mlp(
        self,
        gate: Projection,
        up: Projection,
        down: Projection,
        activation: GatedActivation,
        input_norm: RMSNorm | None,
    ) -> tuple[LinearFunction, LinearFunction]:
        stored_down, channels = self._open_projection(down), down.inputs
        if isinstance(gate.outputs.indices, range) and isinstance(up.outputs.indices, range):
            channels = sort_intermediate_axis(stored_down, channels)
        if channels is not down.inputs:
            gate, up = (_select_outputs(each, down.inputs, channels) for each in (gate, up))
        down_matrix = self._quantize_shard(select_matrix_shard(stored_down, down.outputs, channels))
        down_proj = self._pack_matrices([down_matrix], [down])

        matrices: list[Any] = [self._quantize_shard(self._read_shard(each)) for each in (gate, up)]
        if not can_fuse(*matrices):
            gate_proj, up_proj = (self._pack_matrices([each], [gate]) for each in matrices)
            apply_activation = self._kernels.elementwise.apply_gated_activation
            return lambda x: apply_activation(gate_proj(x), up_proj(x), activation), down_proj
        ops: Any = self.ops
        if isinstance(matrices[0], QuantizedMatrix):
            ops = self._kernels.quantized_linear
            self.packed_layouts.add(("gated", get_layout(matrices[0])))
        weight = ops.pack_gated_weight(*matrices)
        return partial(ops.apply_gated_linear, weight=weight, activation=activation), down_proj

    def load_experts(
        self, experts: Iterator[ExpertWeights], num_experts: int, group: TensorParallelGroup
    ) -> ExpertsFunction:
        return self._pack_experts((self._shard_expert(each, group) for each in experts), num_experts)

    def _shard_expert(self, expert: ExpertWeights, group: TensorParallelGroup) -> ExpertWeights:
        channels = sort_intermediate_axis(expert.down, self.split_intermediate_axis(len(expert.gate), group))
        shard = shard_expert(expert, channels, select_matrix_shard)
        return ExpertWeights._make(
            [*(self._quantize_shard(each, is_expert=True) for each in shard[:3]), *shard[3:]]
        )

    def _pack_experts(self, experts: Iterator[ExpertWeights], num_experts: int) -> Experts:
        """All must have the layouts of the first."""
        first, ops = next(experts), self._kernels.moe
        if isinstance(first.gate, QuantizedMatrix):
            ops = self._kernels.quantized_moe
            self.packed_layouts.add(("experts", get_layout(first.gate), get_layout(first.down)))
        return Experts(ops, ops.pack_experts(itertools.chain([first], experts), num_experts))

    def _open_projection(self, projection: Projection) -> Any:
        weights, name, outputs, inputs, _ = projection
        return self.open_matrix(weights, name, outputs.full_size, inputs.full_size)

    def _read_shard(self, projection: Projection) -> Matrix:
        return select_matrix_shard(self._open_projection(projection), projection.outputs, projection.inputs)

    def _quantize_shard(self, matrix: Matrix, *, is_expert: bool = False) -> Matrix:
        return self.quantize_matrix(matrix, is_expert=is_expert) if isinstance(matrix, Tensor) else matrix

    def _pack_matrices(self, matrices: list[Any], projections: list[Projection]) -> Linear:
        if isinstance(matrices[0], Tensor):
            return self._pack_linear(torch.cat(matrices) if len(matrices) > 1 else matrices[0], projections)
        ops: Any = self._kernels.quantized_linear
        self.packed_layouts.add(("linear", get_layout(matrices[0])))
        return Linear(ops, ops.pack_weight(concatenate_rows(matrices), self._read_biases(projections)))


@dataclass(frozen=True)
class ConcatenatedLinear:
    """Projections of one input that no single kernel can compute, as when only some are quantized."""

    parts: list[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=1)


def _select_outputs(projection: Projection, old_channels: Shard, new_channels: Shard) -> Projection:
    offset = projection.outputs.indices[0] - old_channels.indices[0]  # if one matrix holds gate and up
    indices = [offset + index for index in new_channels.indices]
    return projection._replace(outputs=projection.outputs._replace(indices=indices))
