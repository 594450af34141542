"""Recognizes the modules that fused kernels can replace, by comparing their traced values with a formula."""

import math
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pagetide.models.transformers_backend.tracing import TOKEN_SCALES, Call, Trace, TraceError, is_close
from pagetide_kernels import GELU_TANH, SILU, GatedActivation
from pagetide_kernels.reference.elementwise import compute_gated_activation
from pagetide_kernels.reference.norm import normalize_rms


class NormPattern(NamedTuple):
    """RMSNorm, times `offset` plus the weight."""

    weight_name: str | None
    size: int
    offset: float
    eps: float


class Columns(NamedTuple):
    """Some outputs of a linear layer."""

    linear_name: str
    indices: Tensor


class MLPPattern(NamedTuple):
    gate: Columns
    up: Columns
    down_name: str
    activation: GatedActivation


class RopePattern(NamedTuple):
    rotary_call: Call
    columns: slice  # of its cosines and sines, with one for each pair


class AttentionPattern(NamedTuple):
    qkv: list[Columns]  # each with indices [heads, head dim]
    channel_order: Tensor  # of a query or key head, in which RoPE pairs two halves
    qk_norms: list[NormPattern]
    rope: RopePattern | None
    output_name: str


class ExpertsPattern(NamedTuple):
    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    activation: GatedActivation


def match_rms_norm(model: nn.Module, trace: Trace, call: Call) -> NormPattern | None:
    module = model.get_submodule(call.name)
    names = [f"{call.name}.{name}" for name in module.state_dict()] if not call.inner_calls else None
    if names is None or len(names) > 1 or not _maps_one_tensor(call) or call.options["tuple_length"]:
        return None
    (x,), (output,), weight_name = call.inputs, call.outputs, next(iter(names), None)
    weight = trace.parameters.get(weight_name) if weight_name else torch.ones(x.shape[-1])
    if weight is None or weight.shape != x.shape[-1:]:
        return None
    for offset, eps in product((0.0, 1.0), _list_float_attributes(module)):
        if is_close(output, normalize_rms(x, offset + weight, eps)):
            return NormPattern(weight_name, len(weight), offset, eps)
    return None


def match_gated_mlp(model: nn.Module, call: Call) -> MLPPattern | None:
    if not (linears := _match_block(call, num_attention_calls=0)) or len(linears) > 3:
        return None
    *inputs, down = linears
    if any(model.get_submodule(each.name).bias is not None for each in linears):
        return None
    size = down.inputs[0].shape[1]
    if sum(each.outputs[0].shape[1] for each in inputs) != 2 * size:
        return None
    halves = torch.arange(2 * size).view(2, size)
    for indices, activation in product((halves, halves.flip(0)), (SILU, GELU_TANH)):
        gate, up = torch.cat([each.outputs[0] for each in inputs], dim=1)[:, indices].unbind(1)
        columns = _locate_columns(inputs, list(indices))
        if columns and is_close(down.inputs[0], compute_gated_activation(gate, up, activation)):
            return MLPPattern(columns[0], columns[1], down.name, activation)
    return None


def match_attention(model: nn.Module, trace: Trace, call: Call) -> AttentionPattern | None:
    """Projections, optional RMSNorm of query and key heads, optional RoPE, attention, and a projection."""
    if not (linears := _match_block(call, num_attention_calls=1)):
        return None
    *inputs, output = linears
    attention = next(each for each in call.inner_calls if each.kind == "attention")
    queries, keys, values = attention.inputs
    projected = torch.cat([each.outputs[0] for each in inputs], dim=1)
    num_heads, num_kv_heads, head_dim = queries.shape[1], *keys.shape[1:]
    if (
        values.shape != keys.shape
        or projected.shape[1] != (num_heads + 2 * num_kv_heads) * head_dim
        or len({model.get_submodule(each.name).bias is None for each in inputs}) > 1
        or not is_close(output.inputs[0], attention.outputs[0])
    ):
        return None
    norms = [
        norm
        for each in call.inner_calls
        if each.kind == "module" and (norm := match_rms_norm(model, trace, each))
    ]
    if norms and (len(norms) != 2 or {(norm.size, norm.eps) for norm in norms} != {(head_dim, norms[0].eps)}):
        return None

    # The outputs are all queries, then keys, then values, or they are grouped by KV head.
    indices = torch.arange(projected.shape[1])
    concatenated = indices.view(-1, head_dim).split([num_heads, num_kv_heads, num_kv_heads])
    grouped = indices.view(num_kv_heads, -1, head_dim).split([num_heads // num_kv_heads, 1, 1], dim=1)
    for layout in list(concatenated), [each.flatten(0, 1) for each in grouped]:
        if not (qkv := _locate_columns(inputs, layout)) or not is_close(values, projected[:, layout[2]]):
            continue
        heads = [projected[:, each] for each in layout[:2]]
        for index, norm in enumerate(norms):
            weight = trace.parameters[norm.weight_name] if norm.weight_name else 1
            heads[index] = normalize_rms(heads[index], norm.offset + weight, norm.eps)
        if match := _match_rope(trace, torch.cat(heads, dim=1), torch.cat([queries, keys], dim=1)):
            return AttentionPattern(qkv, match[1], norms, match[0], output.name)
    return None


def match_experts(model: nn.Module, call: Call) -> ExpertsPattern:
    """Raises TraceError, because experts have no unfused fallback."""
    module: Any = model.get_submodule(call.name)
    if module.has_gate and not module.has_post_expert_norm:
        num_experts, *shape = module.down_proj.shape
        hidden_size, intermediate_size = reversed(shape) if module.is_transposed else shape
        generator = torch.Generator().manual_seed(0)
        gate_up = torch.randn(len(TOKEN_SCALES), 2 * intermediate_size, generator=generator)
        gate_up *= torch.tensor(TOKEN_SCALES)[:, None]
        gate, up = split_gate_and_up(gate_up, is_concatenated=module.is_concatenated)
        expected, attributes = module._apply_gate(gate_up.clone()), _list_float_attributes(module)
        clamped_variants = (
            GatedActivation(linear, 0.0, limit, up_offset)
            for linear, limit, up_offset in product([1.0, *attributes], [math.inf, *attributes], (0.0, 1.0))
        )
        for activation in GELU_TANH, *clamped_variants:
            if is_close(compute_gated_activation(gate, up, activation), expected):
                top_k = call.inputs[1].shape[1]
                return ExpertsPattern(num_experts, top_k, hidden_size, intermediate_size, activation)
    raise TraceError("its experts are not SwiGLU or GeGLU MLPs")


def split_gate_and_up(gate_up: Tensor, *, is_concatenated: bool) -> tuple[Tensor, ...]:
    """Along the second axis."""
    return gate_up.chunk(2, dim=1) if is_concatenated else (gate_up[:, 0::2], gate_up[:, 1::2])


def _match_block(call: Call, num_attention_calls: int) -> list[Call] | None:
    """Its linear layers, if the last gives the module's output and the others read the module's input."""
    kinds = [each.kind for each in call.inner_calls if each.kind not in ("module", "linear", "rotary")]
    linears = [each for each in call.inner_calls if each.kind == "linear"]
    is_block = (
        kinds == ["attention"] * num_attention_calls
        and len(linears) >= 2
        and _maps_one_tensor(call)
        and all(is_close(call.inputs[0], each.inputs[0]) for each in linears[:-1])
        and is_close(call.outputs[0], linears[-1].outputs[0])
    )
    return linears if is_block else None


def _match_rope(trace: Trace, heads: Tensor, expected: Tensor) -> tuple[RopePattern | None, Tensor] | None:
    """The RoPE that turns `heads` into `expected`, and the order of their channels in which it does."""
    channels = torch.arange(heads.shape[-1])
    if is_close(heads, expected):
        return None, channels
    for call in trace.list_calls("rotary"):
        if len(call.outputs) != 2 or call.outputs[0].ndim != 2:
            continue
        width = call.outputs[0].shape[1]
        for columns in slice(width // 2), slice(0, width, 2), slice(width):
            cos, sin = (each[:, None, columns] for each in call.outputs)
            if (size := 2 * cos.shape[-1]) > len(channels):
                continue
            for order in channels, torch.cat([channels[0:size:2], channels[1:size:2], channels[size:]]):
                first, second, rest = heads[..., order].tensor_split([size // 2, size], dim=-1)
                rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
                if is_close(rotated, expected[..., order]):
                    return RopePattern(call, columns), order
    return None


def _locate_columns(linears: list[Call], groups: list[Tensor]) -> list[Columns] | None:
    """Each group indexes the concatenated outputs of `linears`, and must lie within one of them."""
    columns = []
    for indices in groups:
        for linear in linears:
            if indices.min() >= 0 and indices.max() < linear.outputs[0].shape[1]:
                columns.append(Columns(linear.name, indices))
            indices = indices - linear.outputs[0].shape[1]
    return columns if len(columns) == len(groups) else None


def _maps_one_tensor(call: Call) -> bool:
    return (
        len(call.inputs) == len(call.outputs) == 1
        and call.inputs[0].shape == call.outputs[0].shape
        and call.inputs[0].shape[:1] == (len(TOKEN_SCALES),)
    )


def _list_float_attributes(module: nn.Module) -> list[float]:
    return [value for value in vars(module).values() if isinstance(value, float)]
