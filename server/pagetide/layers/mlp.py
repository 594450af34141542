"""The gated feed-forward block, sharded along its intermediate size."""

from torch import Tensor

from pagetide.distributed.shard import Shard
from pagetide.layers.context import ForwardContext
from pagetide.layers.linear import AllReduce
from pagetide.layers.loading import LoadContext, Projection
from pagetide.layers.norm import RMSNorm
from pagetide_kernels import SILU, GatedActivation


class GatedMLP:
    def __init__(
        self,
        context: LoadContext,
        name: str,
        hidden_size: int,
        intermediate_size: int,
        input_norm: RMSNorm | None = None,
        activation: GatedActivation = SILU,
    ) -> None:
        hidden, intermediate = (
            Shard.from_size(hidden_size),
            context.linear_method.split_intermediate_axis(intermediate_size, context.tp_group),
        )
        self.gate_up_proj, self.down_proj = context.linear_method.load_gated_mlp(
            Projection(context.weights, f"{name}.gate_proj", intermediate, hidden),
            Projection(context.weights, f"{name}.up_proj", intermediate, hidden),
            Projection(context.weights, f"{name}.down_proj", hidden, intermediate),
            activation,
            input_norm,
        )
        self._all_reduce = AllReduce(context)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._all_reduce(self.compute_partial_sum(x))

    def compute_partial_sum(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x))
