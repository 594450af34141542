"""What a layer needs in order to load: the checkpoint, the backend, and this rank's shard of each matrix."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pagetide.distributed.group import TensorParallelGroup
from pagetide.distributed.shard import Shard
from pagetide_kernels import ExpertWeights, Kernels

if TYPE_CHECKING:
    from pagetide.layers.linear import LinearMethod

FLOAT_DTYPES: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)


class Weights(Protocol):
    def read_tensor(self, name: str, *shape: int) -> Tensor:
        """A host tensor of any float type. Raises StartupError if it is missing or has another shape."""

    def read_stored_tensor(self, name: str) -> Tensor | None:
        """Of any dtype and shape, for the caller to validate. None if there is no such tensor."""

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        """None if there is no such tensor."""

    def skip_tensors(self, prefixes: Iterable[str]) -> None:
        """Declare that any tensors with these prefixes are unused."""

    def list_tied_names(self, embedding_name: str, lm_head_name: str) -> list[str]:
        """The one or two layers to read, where the config says that these two are tied."""


@dataclass(frozen=True)
class LoadContext:
    weights: Weights
    kernels: Kernels
    linear_method: "LinearMethod"
    tp_group: TensorParallelGroup
    kv_cache_dtype: str = "auto"

    def load_vector(self, name: str, shard: Shard) -> Tensor:
        """In float32, on the device."""
        vector = select_shards(self.weights.read_tensor(name, shard.full_size), shard)
        return vector.to(self.kernels.device, torch.float32, copy=True)


class Projection(NamedTuple):
    """One linear layer of the checkpoint, and this rank's shard of it."""

    weights: Weights
    name: str
    outputs: Shard
    inputs: Shard
    has_bias: bool = False

    def read_weight(self) -> Tensor:
        """[outputs, inputs]. The rest of a memory-mapped file is never touched."""
        weight = self.weights.read_tensor(
            f"{self.name}.weight", self.outputs.full_size, self.inputs.full_size
        )
        return select_shards(weight, self.outputs, self.inputs)

    def read_bias(self) -> Tensor:
        bias = self.weights.read_tensor(f"{self.name}.bias", self.outputs.full_size)
        return select_bias_shard(bias, self.outputs, self.inputs)


def shard_expert(
    expert: ExpertWeights, intermediate: Shard, select_matrix: Callable[[Any, Shard, Shard], Any]
) -> ExpertWeights:
    hidden = Shard.from_size(len(expert.down))
    axes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    matrices = [select_matrix(matrix, *each) for matrix, each in zip(expert[:3], axes, strict=True)]
    biases = [
        None if bias is None else select_bias_shard(bias, *each)
        for bias, each in zip(expert[3:], axes, strict=True)
    ]
    return ExpertWeights(*matrices, *biases)


def select_bias_shard(bias: Tensor, outputs: Shard, inputs: Shard) -> Tensor:
    # Sharded inputs yield partial sums, of which only one may include the bias.
    return select_shards(bias if 0 in inputs.indices else torch.zeros_like(bias), outputs)


def select_shards(tensor: Tensor, *shards: Shard) -> Tensor:
    """Takes a shard of each leading axis. Ranges select a view, unless they need padding."""
    selected = tensor
    for axis, (_, indices, _) in enumerate(shards):
        if isinstance(indices, range):
            selected = selected.narrow(axis, indices.start, len(indices))
        else:
            selected = selected.index_select(axis, torch.tensor(indices))
    if selected.shape == (
        padded_shape := (*(shard.padded_size for shard in shards), *tensor.shape[len(shards) :])
    ):
        return selected
    padded = selected.new_zeros(padded_shape)
    padded[tuple(map(slice, selected.shape))] = selected
    return padded
