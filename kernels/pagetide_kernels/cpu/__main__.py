"""`python -m pagetide_kernels.cpu` compiles the bfloat16 and quantized kernels ahead of the first start."""

import torch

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
    SamplingTensors,
    StateBatch,
)
from pagetide_kernels.cpu import CpuKernels

# Compiled code depends on types and never on sizes, so one small call compiles each kernel.
shape, width = AttentionShape(1, 1, 32), 32
zero, one, matrix = torch.zeros(1, dtype=torch.int32), torch.ones(1), torch.ones(3 * width, width)
kernels = CpuKernels(torch.device("cpu"), torch.bfloat16)

for linear in kernels.int8_linear, kernels.linear:
    weight = linear.pack_weight(matrix)
    x = kernels.norm.apply_rms_norm(linear.embed_tokens(zero, weight), None, matrix[0], 1e-6)
    linear.apply_gated_linear(x, linear.pack_gated_weight(matrix, matrix), SILU)
    projected = linear.apply_linear(x, weight)

for attention in kernels.attention, kernels.fp8_attention:
    memory = kernels.memory.allocate_blocks(1, 16 * attention.get_bytes_per_token(shape))
    batch, cache = Batch(zero, zero, zero, zero[None]), attention.view_cache(memory, shape)
    kernels.memory.prefault_blocks([memory], 0, 1)
    queries = attention.apply_rope_and_cache(projected, batch, cache, HeadTransform(cos_sin_cache=matrix))
    attention.apply_rope_and_cache(projected.bfloat16(), batch, cache, HeadTransform())
    attention.compute_attention(queries, cache, attention.plan_attention(batch, cache), AttentionParams(1.0))
kernels.sampling.sample_tokens(projected, SamplingTensors(one, one, zero, one, zero.repeat(1, 2)))

moe, square = kernels.moe, matrix[:width]
routing = moe.route_tokens(x, moe.pack_router(RouterWeights(square[:1]), RouterConfig(1)), zero)
moe.apply_experts(x, routing, moe.pack_experts([ExpertWeights(square, square, square)], 1), SILU)

# FP8, W4A16, AWQ and GPTQ, MXFP4, and NVFP4. A scale of 0.1 is inexact in bfloat16.
codes, scales = square.byte(), square[:, :1]
for quantized in [
    QuantizedMatrix("e4m3", codes, scales, width),
    QuantizedMatrix("e4m3", codes, 0.1 * scales, width),
    QuantizedMatrix("uint4", codes, scales, width),
    QuantizedMatrix("uint4", codes, 0.1 * scales, width, scales.byte()),
    QuantizedMatrix("e2m1", codes, scales, width),
    QuantizedMatrix("e2m1", codes, square[:, :2], 16),
]:
    kernels.quantized_linear.apply_linear(x, kernels.quantized_linear.pack_weight(quantized))
weight = kernels.quantized_linear.pack_gated_weight(quantized, quantized)
kernels.quantized_linear.apply_gated_linear(x, weight, SILU)
experts = kernels.quantized_moe.pack_experts([ExpertWeights(quantized, quantized, quantized)], 1)
kernels.quantized_moe.apply_experts(x, routing, experts, SILU)

delta_shape = DeltaNetShape(1, 1, width, width, 1)
kernels.delta_net.apply_delta_net(
    torch.ones(1, 4 * width + 2),
    DeltaNetWeights(delta_shape, torch.ones(1, 3 * width), one, one, matrix[0], 1e-6),
    kernels.memory.allocate_blocks(1, 2**13),
    kernels.delta_net.plan_delta_net(batch, StateBatch(zero + NO_STATE, zero, zero)),
)

# The combinations of dtypes that the native families use.
elementwise, wide, narrow = kernels.elementwise, x.float(), x
kernels.norm.apply_rms_norm(wide, narrow, matrix[0], 1e-6)
for first, second, dtype in [
    (wide, wide, torch.float32),
    (wide, wide, torch.bfloat16),
    (wide, narrow, torch.float32),
    (wide, narrow, torch.bfloat16),
    (narrow, narrow, torch.float32),
]:
    elementwise.add_and_scale(first, second, 1, dtype)
for gated in wide, narrow:
    elementwise.apply_sigmoid_gate(gated, wide)
elementwise.apply_gated_activation(wide, narrow, SILU)
elementwise.apply_softcap(wide, 1)
