"""Linear layers. A `LinearMethod` decides how each one's weights are read, stored and multiplied."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from pagetide.distributed.group import TensorParallelGroup
from pagetide.distributed.shard import Shard
from pagetide.layers.loading import LoadContext, Projection, Weights, select_shards, shard_expert
from pagetide.layers.norm import RMSNorm
from pagetide_kernels import ExpertWeights, GatedActivation, Kernels, LinearOps
from pagetide_kernels.ops.moe import MoEOps, Routing

type LinearFunction = Callable[[Tensor], Tensor]
type ExpertsFunction = Callable[[Tensor, Routing, GatedActivation], Tensor]
type ParameterKind = Literal["embedding", "linear", "expert"]  # the LM head counts as an embedding


@dataclass(frozen=True)
class Linear:
    """A packed weight, and the ops that read its layout."""

    ops: LinearOps
    weight: Any

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.apply_linear(x, self.weight)


@dataclass(frozen=True)
class Experts:
    """Packed experts, and the ops that read their layout."""

    ops: MoEOps
    weights: Any

    def __call__(self, x: Tensor, routing: Routing, activation: GatedActivation) -> Tensor:
        return self.ops.apply_experts(x, routing, self.weights, activation)


class LinearMethod:
    """Unquantized weights in the model's dtype. A quantization method overrides the loaders.

    `input_norm` is the norm whose output the layer alone reads, so a method may fold scales into it.
    """

    # The largest relative error of a layer's output row. Rounding to 16 bits stays several times below it.
    self_check_tolerance: ClassVar[float] = 0.04

    def __init__(self, kernels: Kernels) -> None:
        self.ops, self._kernels = kernels.linear, kernels
        # For the self-check: each quantized op in use, and then the `MatrixLayout` of its matrices.
        self.packed_layouts: set[tuple[Any, ...]] = set()

    def get_bytes_per_parameter(self, kind: ParameterKind) -> float:
        return self._kernels.dtype.itemsize

    def split_intermediate_axis(self, size: int, group: TensorParallelGroup) -> Shard:
        """This rank's channels of an MLP."""
        return Shard.from_split(size, group.rank, group.size, min_padding=0)

    def open_matrix(self, weights: Weights, name: str, num_outputs: int, num_inputs: int) -> Any:
        """A linear layer's whole matrix, in a form that has a length and whose rows can be sliced."""
        return weights.read_tensor(f"{name}.weight", num_outputs, num_inputs)

    def has_stack(self, weights: Weights, name: str) -> bool:
        return weights.get_shape(name) is not None

    def open_stack(
        self, weights: Weights, name: str, shape: tuple[int, int, int], *, is_transposed: bool
    ) -> Iterable[Any]:
        """As `open_matrix` for each expert, if one tensor holds them all: [experts, outputs, inputs]."""
        if is_transposed:
            return weights.read_tensor(name, shape[0], shape[2], shape[1]).mT
        return weights.read_tensor(name, *shape)

    def read_dense_weight(self, projection: Projection) -> Tensor:
        """Float values, however they are stored."""
        return projection.read_weight()

    def load_embedding(self, projection: Projection) -> Linear:
        """A table for `LinearOps.embed_tokens`, which is also a tied LM head."""
        return self._pack_linear(self.read_dense_weight(projection), [projection])

    def load_lm_head(self, projection: Projection) -> LinearFunction:
        return self.load_linear([projection])

    def load_linear(self, projections: list[Projection], input_norm: RMSNorm | None = None) -> LinearFunction:
        """Fuses projections of the same input, by concatenating their outputs."""
        return self._pack_linear(self._read_weights(projections), projections)

    def load_gated_mlp(
        self,
        gate: Projection,
        up: Projection,
        down: Projection,
        activation: GatedActivation,
        input_norm: RMSNorm | None,
    ) -> tuple[LinearFunction, LinearFunction]:
        """Returns activation(gate(x), up(x)), and `down`."""
        return self._pack_gated_mlp(gate.read_weight(), up.read_weight(), down.read_weight(), activation)

    def load_experts(
        self, experts: Iterator[ExpertWeights], num_experts: int, group: TensorParallelGroup
    ) -> ExpertsFunction:
        """Packs this rank's slice of each. Their matrices are from `open_matrix` or `open_stack`."""
        shards = (
            shard_expert(each, self.split_intermediate_axis(len(each.gate), group), select_shards)
            for each in experts
        )
        return Experts(self._kernels.moe, self._kernels.moe.pack_experts(shards, num_experts))

    def _read_weights(self, projections: list[Projection]) -> Tensor:
        weights = [projection.read_weight() for projection in projections]
        return torch.cat(weights) if len(weights) > 1 else weights[0]

    def _read_biases(self, projections: list[Projection]) -> Tensor | None:
        return torch.cat([each.read_bias() for each in projections]) if projections[0].has_bias else None

    def _pack_linear(self, weight: Tensor, projections: list[Projection]) -> Linear:
        return Linear(self.ops, self.ops.pack_weight(weight, self._read_biases(projections)))

    def _pack_gated_mlp(
        self, gate: Tensor, up: Tensor, down: Tensor, activation: GatedActivation
    ) -> tuple[LinearFunction, LinearFunction]:
        gate_up_proj = partial(
            self.ops.apply_gated_linear, weight=self.ops.pack_gated_weight(gate, up), activation=activation
        )
        return gate_up_proj, Linear(self.ops, self.ops.pack_weight(down))


class AllReduce:
    """Sums the ranks' partial results of a layer whose inputs are sharded."""

    def __init__(self, context: LoadContext) -> None:
        self._capture, self._group = context.kernels.capture, context.tp_group

    def __call__(self, partial_sum: Tensor) -> Tensor:
        if self._group.size > 1:
            self._capture.apply_in_place(partial_sum, self._group.all_reduce)
        return partial_sum
