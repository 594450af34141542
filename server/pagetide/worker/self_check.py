"""Compares a device's kernels with the reference before the server takes requests.

A random model with one layer of each kind goes through the real model runner, so that the same compiled
variants and CUDA graphs run here as in serving. Kernels for a `QuantizedMatrix` are compared one at a time,
because they may round their inputs to FP8, and that error would grow to 40% over a few layers.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagetide.errors import StartupError
from pagetide.layers.quantization.matrices import MatrixLayout, create_random_matrix
from pagetide.layers.quantization.method import QuantizedLinearMethod
from pagetide.layers.quantization.registry import create_linear_method
from pagetide.models.config import ModelConfig
from pagetide.models.layer_config import LayerConfig, MoEConfig
from pagetide.models.loader import CausalLM, create_model
from pagetide.models.weights import RandomWeights
from pagetide.protocol.engine import EngineInfo, TokenParams
from pagetide.protocol.executor import (
    LIVE_STATE_INDEX,
    BlockTableUpdate,
    SampleRequest,
    ScheduledSequence,
    SchedulerOutput,
    StateAccess,
)
from pagetide.protocol.kv_cache import AttentionSpec, KVCacheLayout, plan_kv_cache_layout
from pagetide.worker.model_runner import ModelRunner
from pagetide.worker.sampler import Sampler
from pagetide_kernels import SILU, ExpertWeights, Kernels, RouterConfig, RouterWeights
from pagetide_kernels.reference import ReferenceKernels

PREFIX_TOKENS = 2048  # long enough for KV splits, and to be read once for the sequences that share it
SUFFIX_LENGTHS = (1, 5, 16, 17, 30, 33, 40, 47)
NUM_DECODE_STEPS = 2
_VOCAB_SIZE = 256
_PREFIX_STATE_INDEX = LIVE_STATE_INDEX + 1
_NUM_ROUTED_TOKENS = _EXPERT_WIDTH = 64
_FP8_CACHE_TOLERANCE = 0.1  # keys and values that differ in their last bit can round to other FP8 values
_QUANTIZED_TOLERANCE = 0.1  # FP8 inputs add 3% to each of an expert's three products
_QUANTIZED_WIDTH = 256  # or two groups, if that is more
_QUANTIZED_DEPTH_FACTOR = 8  # a linear layer's inputs over its outputs: enough for a kernel to split its sum
_QUANTIZED_ROW_COUNTS = (1, 32, 512)  # a backend may have a kernel for each range of batch sizes


def check_kernels(
    kernels: Kernels,
    config: ModelConfig,
    info: EngineInfo,
    quantization: str | None,
    *,
    eager: bool,
    kv_cache_dtype: str = "auto",
    packed_layouts: set[tuple[Any, ...]] | None = None,
) -> None:
    """`packed_layouts` are the served model's. By default they are those of a random model with `config`."""
    backends = kernels, ReferenceKernels(kernels.device, kernels.dtype)
    moe_configs = {layer.moe for layer in config.layers if layer.moe}
    config = replace(
        config, layers=_list_layer_kinds(config), vocab_size=_VOCAB_SIZE, tie_word_embeddings=True
    )

    def create_random_model(backend: Kernels) -> CausalLM:
        return create_model(
            config, RandomWeights(config), backend, quantization, kv_cache_dtype=kv_cache_dtype
        )

    def check_errors(subject: str, errors: Iterable[float], tolerance: float) -> None:
        for error in errors:
            if not error <= tolerance:  # NaN fails too
                raise _create_mismatch_error(f"{subject} output is off by {error:.0%}", kernels)

    method = create_linear_method(kernels, quantization, config.quantization)
    if packed_layouts is None:
        packed_layouts = create_random_model(kernels).context.linear_method.packed_layouts
    if isinstance(method, QuantizedLinearMethod):
        config, quantization = replace(config, quantization=None), None
    tolerance = max(method.self_check_tolerance, _FP8_CACHE_TOLERANCE if kv_cache_dtype == "fp8" else 0)
    check_errors(
        "a layer's", _compare_layers(backends, [*map(create_random_model, backends)], info, eager), tolerance
    )

    expert_layouts = [each[1:] for each in packed_layouts if each[0] == "experts"] or [()]
    for moe, layouts in itertools.product(moe_configs, expert_layouts):
        error = _compare_routed_experts(backends, moe, layouts)
        check_errors(
            "the routed experts'", [error], _QUANTIZED_TOLERANCE if layouts else method.self_check_tolerance
        )
    for op_name, layout, *_ in packed_layouts:
        if op_name != "experts":
            errors = _compare_quantized_linear(backends, layout, is_gated=op_name == "gated")
            check_errors(f"the {layout.element_type} linear kernel's", errors, _QUANTIZED_TOLERANCE)
    _check_sampling(*backends, info.vocab_size)
    torch.cuda.empty_cache()  # the reference's gigabytes would count against --gpu-memory-utilization


def _compare_layers(
    backends: Iterable[Kernels], models: list[CausalLM], info: EngineInfo, eager: bool
) -> Iterator[float]:
    layout = plan_kv_cache_layout([layer.kv_cache_spec for layer in models[0].cached_layers], info.block_size)
    batches = list(_create_batches(info, layout))
    num_blocks = 1 + max(max(update.block_ids) for batch in batches for update in batch.block_table_updates)
    runners = [
        ModelRunner(model, backend, layout, replace(info, num_blocks=num_blocks), eager=eager)
        for model, backend in zip(models, backends, strict=True)
    ]
    for batch in batches:
        yield _compute_max_row_error(*(runner.execute_model(batch) for runner in runners))


def _list_layer_kinds(config: ModelConfig) -> tuple[LayerConfig, ...]:
    """Every token selects all experts, or rounding would make the backends select different ones."""
    kinds = [layer for index, layer in enumerate(config.layers) if layer not in config.layers[:index]]
    return tuple(
        replace(each, moe=each.moe and replace(each.moe, num_experts=each.moe.top_k)) for each in kinds
    )


def _create_batches(info: EngineInfo, layout: KVCacheLayout) -> Iterator[SchedulerOutput]:
    """One sequence prefills a prefix. All prefill their own suffixes after its blocks, and then decode."""
    budget, max_prompt_length = info.max_num_batched_tokens, max(1, info.max_model_len - NUM_DECODE_STEPS)
    suffixes = [min(length, max_prompt_length) for length in SUFFIX_LENGTHS[: info.max_num_seqs]]
    attention_specs = [spec for spec in layout.group_specs if isinstance(spec, AttentionSpec)]
    alignment = math.lcm(*(spec.get_block_size(layout.block_bytes) for spec in attention_specs))
    prefix_length = min(PREFIX_TOKENS, max_prompt_length - max(suffixes)) // alignment * alignment
    max_length = min(prefix_length + max(suffixes) + NUM_DECODE_STEPS, info.max_model_len)
    tables = _allocate_tables(layout, len(suffixes), prefix_length, max_length)

    def create_batch(spans: list[tuple[int, int, int]]) -> SchedulerOutput:
        batch = SchedulerOutput()
        for row, start, end in spans:
            token_ids = [(position * position + row) % _VOCAB_SIZE for position in range(start, end)]
            load_index, store_index = (
                _PREFIX_STATE_INDEX if position <= prefix_length else LIVE_STATE_INDEX
                for position in (start, end)
            )
            access = StateAccess(load_index if start else None, stores=((end, store_index),))
            batch.sequences.append(
                ScheduledSequence(row, row, start, end, token_ids, True, True, True, state_access=access)
            )
            batch.block_table_updates += tables[row]
        return batch

    for start in range(0, prefix_length, budget):
        yield create_batch([(0, start, min(start + budget, prefix_length))])
    chunk_size = budget // len(suffixes)
    for offset in range(0, max(suffixes), chunk_size):
        spans = [(row, offset, min(offset + chunk_size, n)) for row, n in enumerate(suffixes) if offset < n]
        yield create_batch([(row, prefix_length + start, prefix_length + end) for row, start, end in spans])
    for step in range(max_length - prefix_length - max(suffixes)):
        positions = [prefix_length + length + step for length in suffixes]
        yield create_batch([(row, position, position + 1) for row, position in enumerate(positions)])


def _allocate_tables(
    layout: KVCacheLayout, num_rows: int, prefix_length: int, max_length: int
) -> list[list[BlockTableUpdate]]:
    """Each row's tables. All share the prefix's blocks, and the state at its end."""
    block_ids, tables = itertools.count(), [list[BlockTableUpdate]() for _ in range(num_rows)]
    for group_index, spec in enumerate(layout.group_specs):
        shared = list(itertools.islice(block_ids, spec.count_columns(prefix_length, layout.block_bytes)))
        for row in range(num_rows):
            own = list(
                itertools.islice(
                    block_ids, spec.count_columns(max_length - prefix_length, layout.block_bytes)
                )
            )
            columns = shared + own if isinstance(spec, AttentionSpec) else own + shared
            tables[row].append(BlockTableUpdate(group_index, row, 0, columns))
    return tables


def _compare_routed_experts(
    backends: tuple[Kernels, Kernels], moe: MoEConfig, layouts: tuple[MatrixLayout, ...]
) -> float:
    """Narrow experts, as many as the model has. Both backends get the same input, so they select the same.

    `layouts` are those of `gate` and `down`, if they are quantized.
    """
    weights, width = RandomWeights(), _get_quantized_width(*layouts) if layouts else _EXPERT_WIDTH
    router = RouterWeights(weights.read_tensor("router", moe.num_experts, width))
    matrices: list[Any] = [
        weights.read_tensor(name, moe.num_experts, width, width) for name in ("gate", "up", "down")
    ]
    if layouts:
        generator = torch.Generator().manual_seed(0)
        matrices = [
            [create_random_matrix(layout, width, width, generator) for _ in range(moe.num_experts)]
            for layout in (layouts[0], *layouts)
        ]
    x = _create_inputs(backends[0], _NUM_ROUTED_TOKENS, width)
    table_rows = torch.zeros(len(x), dtype=torch.int32, device=x.device)

    def run_experts(backend: Kernels) -> Tensor:
        routing = backend.moe.route_tokens(
            x, backend.moe.pack_router(router, RouterConfig(moe.top_k)), table_rows
        )
        ops = backend.quantized_moe if layouts else backend.moe
        experts = ops.pack_experts(map(ExpertWeights, *matrices), moe.num_experts)
        return ops.apply_experts(x, routing, experts, SILU)

    return _compute_max_row_error(*map(run_experts, backends))


def _compare_quantized_linear(
    backends: tuple[Kernels, Kernels], layout: MatrixLayout, *, is_gated: bool
) -> Iterator[float]:
    width, generator = _get_quantized_width(layout), torch.Generator().manual_seed(0)
    depth = _QUANTIZED_DEPTH_FACTOR * width
    gate, up = (create_random_matrix(layout, width, depth, generator) for _ in range(2))

    def run_linear(backend: Kernels, x: Tensor) -> Tensor:
        ops = backend.quantized_linear
        if is_gated:
            return ops.apply_gated_linear(x, ops.pack_gated_weight(gate, up), SILU)
        return ops.apply_linear(x, ops.pack_weight(gate))

    for num_rows in _QUANTIZED_ROW_COUNTS:
        x = _create_inputs(backends[0], num_rows, depth)
        yield _compute_max_row_error(*(run_linear(backend, x) for backend in backends))


def _get_quantized_width(*layouts: MatrixLayout) -> int:
    return max(_QUANTIZED_WIDTH, *(2 * (layout.group_size or 0) for layout in layouts))


def _create_inputs(kernels: Kernels, num_rows: int, width: int) -> Tensor:
    x = torch.randn(num_rows, width, generator=torch.Generator().manual_seed(0))
    return x.to(kernels.device, kernels.dtype)


def _check_sampling(kernels: Kernels, reference: Kernels, vocab_size: int) -> None:
    settings = [{"temperature": 0}, {}, {"top_k": 20}, {"top_p": 0.8}, {"min_p": 0.1, "temperature": 1.5}]
    requests = [
        SampleRequest(row, row, TokenParams(max_tokens=1, **setting), row, [0], 1)  # type: ignore[arg-type]
        for row, setting in enumerate(settings * 4)
    ]
    logits = 3 * torch.randn(len(requests), vocab_size, generator=torch.Generator().manual_seed(0))
    actual, expected = (
        Sampler(backend).sample_tokens(logits.to(backend.device, backend.dtype), requests)
        for backend in (kernels, reference)
    )
    # One row may differ, if its two best tokens are within rounding of each other.
    if (num_different := int((actual != expected).sum())) > 1:
        raise _create_mismatch_error(f"{num_different} of {len(requests)} sampled tokens differ", kernels)


def _compute_max_row_error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max())


def _create_mismatch_error(detail: str, kernels: Kernels) -> StartupError:
    return StartupError(
        f"Kernel self-check failed on {kernels.device} ({detail}): "
        "try another node, driver or --dtype, and report it."
    )
