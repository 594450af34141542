"""The mixture-of-experts block. Every rank routes every token, and holds a slice of each expert."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pagetide.distributed.shard import Shard
from pagetide.layers.context import ForwardContext
from pagetide.layers.linear import AllReduce, LinearFunction
from pagetide.layers.loading import LoadContext, Projection
from pagetide_kernels import SILU, ExpertWeights, GatedActivation, RouterConfig, RouterWeights


class SparseMoE:
    def __init__(
        self,
        context: LoadContext,
        router: RouterWeights,
        router_config: RouterConfig,
        experts: Iterator[ExpertWeights],
        activation: GatedActivation = SILU,
        shared_expert: LinearFunction | None = None,
    ) -> None:
        """`shared_expert` returns this rank's partial sum."""
        self._ops, self._elementwise = context.kernels.moe, context.kernels.elementwise
        self._router = self._ops.pack_router(router, router_config)
        self._experts = context.linear_method.load_experts(experts, len(router.weight), context.tp_group)
        self._activation, self._shared_expert = activation, shared_expert
        self._all_reduce = AllReduce(context)

    def __call__(self, x: Tensor, context: ForwardContext, router_input: Tensor | None = None) -> Tensor:
        table_rows = context.batches_by_group[0].table_rows
        routing = self._ops.route_tokens(
            x if router_input is None else router_input, self._router, table_rows
        )
        output = self._experts(x, routing, self._activation)
        if self._shared_expert:
            output = self._elementwise.add_and_scale(output, self._shared_expert(x), 1, output.dtype)
        return self._all_reduce(output)


def read_router_weight(context: LoadContext, name: str, num_experts: int, hidden_size: int) -> Tensor:
    axes = Shard.from_size(num_experts), Shard.from_size(hidden_size)
    return context.linear_method.read_dense_weight(Projection(context.weights, name, *axes))


def read_experts(
    context: LoadContext,
    name: str,
    num_experts: int,
    hidden_size: int,
    intermediate_size: int,
    projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Iterator[ExpertWeights]:
    """Whole experts, from three linear layers for each, or from two stacks that hold them all."""
    weights, method = context.weights, context.linear_method
    gate_shape, down_shape = (intermediate_size, hidden_size), (hidden_size, intermediate_size)
    stack_names = f"{name}.gate_up_proj", f"{name}.down_proj"
    if not method.has_stack(weights, stack_names[0]):
        for index in range(num_experts):
            yield ExpertWeights(
                *(
                    method.open_matrix(weights, f"{name}.{index}.{projection}", *shape)
                    for projection, shape in zip(
                        projection_names, (gate_shape, gate_shape, down_shape), strict=True
                    )
                )
            )
        return
    shapes = (2 * intermediate_size, hidden_size), down_shape
    # Qwen3-VL was published with transposed matrices. At least one of the two is not square.
    is_transposed = all(
        weights.get_shape(stack_name) == (num_experts, *shape[::-1])
        for stack_name, shape in zip(stack_names, shapes, strict=True)
    )
    stacks = (
        method.open_stack(weights, stack_name, (num_experts, *shape), is_transposed=is_transposed)
        for stack_name, shape in zip(stack_names, shapes, strict=True)
    )
    for gate_up, down in zip(*stacks, strict=True):
        yield split_fused_expert(gate_up, down)


def split_fused_expert(
    gate_up: Any, down: Any, *biases: Tensor, is_interleaved: bool = False
) -> ExpertWeights:
    """`biases` are those of `gate_up` and `down`, if they have any."""
    size = len(gate_up) // 2
    halves = (slice(0, None, 2), slice(1, None, 2)) if is_interleaved else (slice(size), slice(size, None))
    split_biases = [biases[0][halves[0]], biases[0][halves[1]], biases[1]] if biases else []
    return ExpertWeights(gate_up[halves[0]], gate_up[halves[1]], down, *split_biases)
