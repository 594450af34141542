"""The replacements for linear layers, embeddings, norms, MLPs and experts.

transformers' own code sees float32 tensors whose last axis is the width. Kernels see [tokens, width].
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pagetide.distributed.shard import Shard
from pagetide.layers.context import Block, ForwardContext
from pagetide.layers.linear import AllReduce, LinearMethod
from pagetide.layers.loading import LoadContext, Projection
from pagetide.layers.moe import split_fused_expert
from pagetide.layers.norm import RMSNorm
from pagetide.models.transformers_backend.analysis import ALIGNMENT, pad_size
from pagetide.models.transformers_backend.patterns import (
    Columns,
    ExpertsPattern,
    MLPPattern,
    NormPattern,
)
from pagetide.models.transformers_backend.skeleton import get_linear_shape
from pagetide.models.transformers_backend.tracing import get_hidden_states
from pagetide.models.transformers_backend.weights import ConvertedWeights
from pagetide_kernels import ExpertWeights, Kernels
from pagetide_kernels.ops.moe import Routing

type Forward = Callable[..., Any]


@dataclass
class Step:
    """Carries the forward pass's context past transformers' code, which does not always forward arguments."""

    context: ForwardContext = None  # type: ignore[assignment]


class ModuleLoader:
    """Each `load_` method reads a module's weights, and returns the replacement of its forward pass."""

    def __init__(self, model: nn.Module, context: LoadContext, step: Step) -> None:
        self.model, self.context, self.step = model, context, step

    def create_projection(
        self, name: str, outputs: Shard | None = None, inputs: Shard | None = None
    ) -> Projection:
        module = self.model.get_submodule(name)
        num_outputs, num_inputs = get_linear_shape(module)
        return Projection(
            self.context.weights,
            name,
            outputs or Shard.from_size(num_outputs),
            inputs or Shard(num_inputs, range(num_inputs), pad_size(num_inputs)),
            module.bias is not None,
        )

    def project_columns(self, columns: Columns, padded_size: int | None = None) -> Projection:
        num_outputs, _ = get_linear_shape(self.model.get_submodule(columns.linear_name))
        indices = columns.indices.flatten().tolist()
        contiguous = range(indices[0], indices[0] + len(indices))  # which selects a view
        selection = contiguous if indices == list(contiguous) else indices
        return self.create_projection(
            columns.linear_name, Shard(num_outputs, selection, padded_size or len(indices))
        )

    def convert_input(self, x: Tensor) -> Tensor:
        """To the rows that a linear layer takes."""
        rows = x.reshape(-1, x.shape[-1])
        if padding := pad_size(rows.shape[1]) - rows.shape[1]:
            rows = functional.pad(rows, (0, padding))
        return self.convert_dtype(rows.contiguous(), self.context.kernels.dtype)

    def convert_output(self, rows: Tensor, leading_shape: tuple[int, ...]) -> Tensor:
        return self.convert_dtype(rows, torch.float32).view(*leading_shape, -1)

    def convert_dtype(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if rows.dtype == dtype:
            return rows
        if rows.shape[1] % ALIGNMENT:
            return rows.to(dtype)
        return self.context.kernels.elementwise.add_and_scale(rows, None, 1, dtype)

    def wrap_block(self, block: Block, tuple_length: int | None) -> Forward:
        def run_block(*args: Any, **kwargs: Any) -> Any:
            x = get_hidden_states(args, kwargs)
            output = self.convert_output(block(self.convert_input(x), self.step.context), x.shape[:-1])
            return output if tuple_length is None else (output, *[None] * (tuple_length - 1))

        return run_block

    def load_linear(self, name: str) -> Forward:
        linear = self.context.linear_method.load_linear([self.create_projection(name)])
        return lambda x: self.convert_output(linear(self.convert_input(x)), x.shape[:-1])

    def load_embedding(self, name: str) -> Forward:
        """A table other than the tokens', such as the positions'. It is never sharded or quantized."""
        num_rows, width = self.model.get_parameter(f"{name}.weight").shape
        projection = Projection(self.context.weights, name, Shard.from_size(num_rows), Shard.from_size(width))
        table = LinearMethod(self.context.kernels).load_embedding(projection)
        return lambda ids: self.convert_output(
            table.ops.embed_tokens(ids.flatten().int().contiguous(), table.weight), ids.shape
        )

    def read_parameter(self, name: str, shape: torch.Size) -> Tensor:
        """For transformers' own code. A router's matrix may be stored quantized."""
        if len(shape) != 2 or not name.endswith(".weight"):
            return self.context.weights.read_tensor(name, *shape)
        axes = Shard.from_size(shape[0]), Shard.from_size(shape[1])
        projection = Projection(self.context.weights, name.removesuffix(".weight"), *axes)
        return self.context.linear_method.read_dense_weight(projection)

    def load_norm_weight(self, pattern: NormPattern) -> Tensor:
        if pattern.weight_name is None:
            return torch.full([pattern.size], 1 + pattern.offset, device=self.context.kernels.device)
        return pattern.offset + self.context.load_vector(pattern.weight_name, Shard.from_size(pattern.size))

    def wrap_norm(self, norm: RMSNorm, output_dtype: torch.dtype) -> Forward:
        def run_norm(*args: Any, **kwargs: Any) -> Tensor:
            x = get_hidden_states(args, kwargs)
            return self.convert_dtype(norm(x.reshape(-1, x.shape[-1]).contiguous()), output_dtype).view(
                x.shape
            )

        return run_norm

    def load_gated_mlp(self, pattern: MLPPattern, input_norm: RMSNorm | None) -> Block:
        method, group = self.context.linear_method, self.context.tp_group
        shard = method.split_intermediate_axis(len(pattern.gate.indices), group)
        shard = shard._replace(padded_size=pad_size(shard.padded_size))
        gate, up = (
            self.project_columns(each._replace(indices=each.indices[list(shard.indices)]), shard.padded_size)
            for each in (pattern.gate, pattern.up)
        )
        gate_up_proj, down_proj = method.load_gated_mlp(
            gate, up, self.create_projection(pattern.down_name, inputs=shard), pattern.activation, input_norm
        )
        all_reduce = AllReduce(self.context)
        return lambda x, _: all_reduce(down_proj(gate_up_proj(x)))

    def load_experts(self, name: str, pattern: ExpertsPattern) -> Forward:
        """The model's own router selects the experts."""
        context, all_reduce = self.context, AllReduce(self.context)
        experts = context.linear_method.load_experts(
            self._read_experts(name, pattern), pattern.num_experts, context.tp_group
        )

        def run_experts(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            is_padding = self.step.context.batches_by_group[0].table_rows[:, None] < 0
            expert_ids = top_k_index.reshape(-1, pattern.top_k).int().masked_fill(is_padding, -1)
            weights = top_k_weights.reshape(-1, pattern.top_k).float()
            routing = Routing(expert_ids.contiguous(), weights.contiguous())
            output = experts(self.convert_input(hidden_states), routing, pattern.activation)
            return self.convert_output(all_reduce(output), hidden_states.shape[:-1])

        return run_experts

    def _read_experts(self, name: str, pattern: ExpertsPattern) -> Iterator[ExpertWeights]:
        module: Any = self.model.get_submodule(name)
        weights, method = self.context.weights, self.context.linear_method
        assert isinstance(weights, ConvertedWeights)
        size = pattern.intermediate_size
        hidden_size = module.down_proj[0].numel() // size
        if layer_names := weights.list_quantized_expert_layers(name, module):
            shapes = (size, hidden_size), (size, hidden_size), (hidden_size, size)
            for names in layer_names:
                layers = zip(names, shapes, strict=True)
                yield ExpertWeights(
                    *(method.open_matrix(weights.source, each, *shape) for each, shape in layers)
                )
            return

        def open_stack(attribute: str, *shape: int) -> Iterable[Any]:
            path, is_transposed = f"{name}.{attribute}", module.is_transposed and len(shape) == 2
            if len(shape) == 2 and not weights.is_converted(path):
                stack_shape = pattern.num_experts, shape[0], shape[1]
                return method.open_stack(weights, path, stack_shape, is_transposed=is_transposed)
            tensors = weights.iterate_experts(path, *getattr(module, attribute).shape)
            return (each[0].mT if is_transposed else each[0] for each in tensors)

        stacks = [
            open_stack("gate_up_proj", 2 * size, hidden_size),
            open_stack("down_proj", hidden_size, size),
        ]
        if module.has_bias:
            stacks += open_stack("gate_up_proj_bias", 2 * size), open_stack("down_proj_bias", hidden_size)
        for tensors in zip(*stacks, strict=True):
            yield split_fused_expert(*tensors, is_interleaved=not module.is_concatenated)


class ResidualKernelMode(TorchFunctionMode):
    """Runs the residual stream's sums and scales as kernels, which the CPU replays without Python."""

    def __init__(self, kernels: Kernels, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._elementwise, self._shape = kernels.elementwise, shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.dropout and kwargs and kwargs.get("training") is False:
            return args[0]
        if not kwargs and len(args) == 2 and self._is_residual(x := args[0]):
            if func is Tensor.add and self._is_residual(y := args[1]):
                return self._add_and_scale(x, y.flatten(0, 1), 1)
            if func is Tensor.mul and type(args[1]) in (int, float):
                return self._add_and_scale(x, None, float(args[1]))
        return func(*args, **kwargs or {})

    def _is_residual(self, x: object) -> bool:
        return (
            isinstance(x, Tensor)
            and x.shape == self._shape
            and x.dtype == torch.float32
            and x.is_contiguous()
        )

    def _add_and_scale(self, x: Tensor, y: Tensor | None, scale: float) -> Tensor:
        return self._elementwise.add_and_scale(x.flatten(0, 1), y, scale, torch.float32).view(self._shape)
