"""Benchmarks the CPU kernels on published models' shapes, relative to the roofline."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.context import BenchmarkContext, Row
from benchmarks.roofline import (
    BF16_BYTES,
    STREAMED_BYTES,
    build_linear_timer,
    create_bf16_kernels,
    measure_min_seconds,
    measure_roofline,
)
from pagetide_kernels import (
    NO_STATE,
    SILU,
    AttentionParams,
    AttentionShape,
    Batch,
    DeltaNetShape,
    DeltaNetWeights,
    ExpertWeights,
    HeadTransform,
    QuantizedMatrix,
    RouterConfig,
    RouterWeights,
    StateBatch,
    allocate_kv_cache,
)
from pagetide_kernels.ops.quantized import ElementType

_LINEAR_SHAPES = {
    "qkv": (4096, 6144),
    "output": (4096, 4096),
    "gate and up": (4096, 28672),
    "down": (14336, 4096),
}
_BATCH_SIZES = 1, 7, 33, 257
_QUANTIZED_GROUP_SIZES: dict[ElementType, int] = {"uint4": 128, "e2m1": 16, "uint8": 4096, "e4m3": 128}
_ATTENTION_SHAPE = AttentionShape(num_heads=32, num_kv_heads=8, head_dim=128)
_BLOCK_SIZE = 16
# Qwen3-30B-A3B
_MOE_HIDDEN_SIZE, _MOE_INTERMEDIATE_SIZE, _NUM_EXPERTS, _TOP_K = 2048, 768, 128, 8
# Qwen3.5-9B
_DELTA_NET_SHAPE = DeltaNetShape(
    num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128, conv_size=4
)
_STATE_BLOCK_BYTES = 2**16


def measure_kernels(_context: BenchmarkContext) -> list[Row]:
    measure_roofline()
    table = []
    for name, (in_features, out_features) in _LINEAR_SHAPES.items():
        timer = build_linear_timer(in_features, out_features, max(_BATCH_SIZES), STREAMED_BYTES)
        size = in_features * out_features
        for num_rows in _BATCH_SIZES:
            case = f"{name}, {in_features} by {out_features}, batch of {num_rows}"
            table.append(_build_row(case, timer(num_rows), 2 * num_rows * size, BF16_BYTES * size))
    return [
        *table,
        *(row for item in _QUANTIZED_GROUP_SIZES.items() for row in _measure_quantized_linear(*item)),
        _measure_attention(num_sequences=1, context_tokens=16384, query_tokens=1),
        _measure_attention(num_sequences=7, context_tokens=2001, query_tokens=1),
        _measure_attention(num_sequences=33, context_tokens=515, query_tokens=1),
        _measure_attention(num_sequences=1, context_tokens=2048, query_tokens=257),
        _measure_attention(num_sequences=1, context_tokens=16384, query_tokens=257),
        *_measure_experts(),
        _measure_delta_net(num_sequences=1, query_tokens=1),
        _measure_delta_net(num_sequences=33, query_tokens=1),
        _measure_delta_net(num_sequences=1, query_tokens=257),
    ]


def _measure_quantized_linear(element_type: ElementType, group_size: int) -> list[Row]:
    """Integer products can exceed the roofline, whose FLOP/s are those of bf16."""
    backend, (in_features, out_features) = create_bf16_kernels(), _LINEAR_SHAPES["qkv"]
    codes = torch.randint(16, (out_features, in_features), dtype=torch.uint8)
    matrix = QuantizedMatrix(
        element_type, codes, torch.ones(out_features, in_features // group_size), group_size
    )
    weights = [backend.quantized_linear.pack_weight(matrix)]
    weight_bytes = weights[0].panels.nbytes
    weights += [backend.quantized_linear.pack_weight(matrix) for _ in range(STREAMED_BYTES // weight_bytes)]
    x = torch.randn(max(_BATCH_SIZES), in_features).bfloat16()

    def run_layers(num_rows: int) -> Tensor:
        for weight in weights:
            out = backend.quantized_linear.apply_linear(x[:num_rows], weight)
        return out

    replay = backend.capture.capture_forward(run_layers, len(x))
    return [
        _build_row(
            f"qkv, {element_type} in groups of {group_size}, batch of {num_rows}",
            measure_min_seconds(partial(replay, num_rows)) / len(weights),
            2 * num_rows * codes.numel(),
            weight_bytes,
        )
        for num_rows in _BATCH_SIZES
    ]


def _measure_attention(num_sequences: int, context_tokens: int, query_tokens: int) -> Row:
    backend = create_bf16_kernels()
    num_heads = _ATTENTION_SHAPE.num_heads
    num_kv_heads = _ATTENTION_SHAPE.num_kv_heads
    head_dim = _ATTENTION_SHAPE.head_dim
    num_blocks = num_sequences * -(-context_tokens // _BLOCK_SIZE)
    block_tables = torch.randperm(num_blocks).int().view(num_sequences, -1)

    def build_batch(start: int, end: int) -> Batch:
        positions = torch.arange(start, end).repeat(num_sequences).int()
        return Batch(
            positions,
            positions,
            torch.arange(num_sequences).repeat_interleave(end - start).int(),
            block_tables,
        )

    layer_bytes = num_sequences * context_tokens * backend.attention.get_bytes_per_token(_ATTENTION_SHAPE)
    caches = [
        allocate_kv_cache(backend, _ATTENTION_SHAPE, num_blocks, _BLOCK_SIZE)
        for _ in range(STREAMED_BYTES // layer_bytes if query_tokens == 1 else 1)
    ]
    qkv = torch.randn(num_sequences * context_tokens, (num_heads + 2 * num_kv_heads) * head_dim)
    transform = HeadTransform(cos_sin_cache=torch.rand(context_tokens, head_dim))
    for cache in caches:
        backend.attention.apply_rope_and_cache(qkv, build_batch(0, context_tokens), cache, transform)
    batch = build_batch(context_tokens - query_tokens, context_tokens)
    queries = torch.randn(num_sequences * query_tokens, num_heads * head_dim).bfloat16()

    def run_layers(num_rows: int) -> Tensor:
        plan = backend.attention.plan_attention(batch.slice_tokens(num_rows), caches[0])
        for cache in caches:
            out = backend.attention.compute_attention(
                queries[:num_rows], cache, plan, AttentionParams(head_dim**-0.5)
            )
        return out

    replay = backend.capture.capture_forward(run_layers, len(queries))
    seconds = measure_min_seconds(lambda: replay(len(queries))) / len(caches)
    pairs = num_sequences * query_tokens * (context_tokens - (query_tokens - 1) / 2)
    return _build_row(
        f"attention, {num_sequences} x {query_tokens} new of {context_tokens}",
        seconds,
        4 * num_heads * head_dim * pairs,
        layer_bytes,
    )


def _measure_experts() -> list[Row]:
    backend = create_bf16_kernels()
    gate = torch.randn(_MOE_INTERMEDIATE_SIZE, _MOE_HIDDEN_SIZE).bfloat16()
    experts = backend.moe.pack_experts([ExpertWeights(gate, gate, gate.T)] * _NUM_EXPERTS, _NUM_EXPERTS)
    expert_size = 3 * gate.numel()

    def measure_batch(num_tokens: int) -> Row:
        # Each layer's router selects other experts, so that the weights are not in the CPU's caches.
        num_layers = -(-_NUM_EXPERTS // (num_tokens * _TOP_K))
        routers = [
            backend.moe.pack_router(RouterWeights(weight), RouterConfig(_TOP_K))
            for weight in torch.randn(num_layers, _NUM_EXPERTS, _MOE_HIDDEN_SIZE) / _MOE_HIDDEN_SIZE**0.5
        ]
        x, table_rows = torch.randn(num_tokens, _MOE_HIDDEN_SIZE).bfloat16(), torch.zeros(num_tokens).int()

        def run_layers(_num_rows: int) -> Tensor:
            for router in routers:
                out = backend.moe.apply_experts(
                    x, backend.moe.route_tokens(x, router, table_rows), experts, SILU
                )
            return out

        replay = backend.capture.capture_forward(run_layers, num_tokens)
        num_active = sum(
            len(backend.moe.route_tokens(x, each, table_rows).expert_ids.unique()) for each in routers
        )
        return _build_row(
            f"experts, {_TOP_K} of {_NUM_EXPERTS}, batch of {num_tokens}",
            measure_min_seconds(lambda: replay(num_tokens)),
            2 * num_layers * num_tokens * _TOP_K * expert_size,
            BF16_BYTES * num_active * expert_size,
        )

    return [measure_batch(num_tokens) for num_tokens in _BATCH_SIZES]


def _measure_delta_net(num_sequences: int, query_tokens: int) -> Row:
    backend = create_bf16_kernels()
    _, num_heads, key_dim, value_dim, conv_size = shape = _DELTA_NET_SHAPE
    num_tokens, num_blocks = (
        num_sequences * query_tokens,
        num_sequences * -(-shape.state_bytes // _STATE_BLOCK_BYTES),
    )
    layer_bytes = num_sequences * shape.state_bytes
    memories = [
        backend.memory.allocate_blocks(num_blocks, _STATE_BLOCK_BYTES).zero_()
        for _ in range(STREAMED_BYTES // layer_bytes if query_tokens == 1 else 1)
    ]
    conv_weight = torch.randn(conv_size, shape.num_conv_channels)
    decay_rates, dt_bias = torch.rand(2, num_heads)
    weights = DeltaNetWeights(shape, conv_weight, decay_rates, dt_bias, torch.ones(value_dim), 1e-6)
    projected = torch.randn(num_tokens, shape.num_conv_channels + num_heads * (value_dim + 2))
    zeros, table_rows = torch.zeros(num_tokens).int(), torch.arange(num_tokens).int() // query_tokens
    batch = Batch(zeros, zeros, table_rows, torch.randperm(num_blocks).int().view(num_sequences, -1))
    store_indices = torch.tensor([NO_STATE] * (query_tokens - 1) + [0]).int().repeat(num_sequences)

    def run_layers(_num_rows: int) -> Tensor:
        plan = backend.delta_net.plan_delta_net(batch, StateBatch(zeros, zeros, store_indices))
        for memory in memories:
            out = backend.delta_net.apply_delta_net(projected, weights, memory, plan)
        return out

    replay = backend.capture.capture_forward(run_layers, num_tokens)
    return _build_row(
        f"Gated DeltaNet, {num_sequences} x {query_tokens} new",
        measure_min_seconds(lambda: replay(num_tokens)) / len(memories),
        7 * num_tokens * num_heads * key_dim * value_dim,  # a decay and three multiply-adds for each element
        layer_bytes,
    )


def _build_row(name: str, seconds: float, flops: float, bytes_read: int) -> Row:
    return {
        "name": name,
        "gflop_per_second": flops / seconds / 1e9,
        "gb_per_second": bytes_read / seconds / 1e9,
        "share_of_ceiling": measure_roofline().compute_seconds(flops, bytes_read) / seconds,
    }
