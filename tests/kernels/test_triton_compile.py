"""The kernels compile for real GPUs within their resource limits, from meta tensors.

By default each kind of layer compiles for a few GPUs. PAGETIDE_ALL_VARIANTS=1 tests every combination of GPU,
dtype and layer.
"""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from pagetide_kernels import GELU_TANH, AttentionShape, DeltaNetShape, GatedActivation, RouterConfig

pytest.importorskip("triton")

from tests.kernels.offline_compile import (
    Attention,
    DeltaNet,
    DenseModel,
    Elementwise,
    Int8Linear,
    MoE,
    QuantizedLinear,
    WeightFormat,
    compile_variants,
)

# The shared memory limit of one program, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
MAX_VARIANTS = {
    DenseModel: 12,
    Attention: 8,
    Int8Linear: 4,
    QuantizedLinear: 5,
    Elementwise: 4,
    MoE: 15,
    DeltaNet: 6,
}
# Tiles that use every register may spill a few, which costs less than a smaller tile would.
MAX_STACK_BYTES = {Attention: 128, DeltaNet: 128}
MAX_QUANTIZED_STACK_BYTES = 64
SPILLING_LAYERS = {"delta-net-256"}  # wider than any published model's, so it only has to fit shared memory
LAYERS = {
    "llama-8b": DenseModel(Attention(AttentionShape(32, 8, 128)), 4096, 128256),
    "qwen-0.6b": DenseModel(Attention(AttentionShape(16, 8, 128), 32, 1024, has_qk_norm=True), 1024, 151936),
    "qwen-7b": DenseModel(Attention(AttentionShape(28, 4, 128)), 3584, 152064),
    "smollm-135m": DenseModel(Attention(AttentionShape(9, 3, 64), 16, 100), 576, 49152),
    "head-80": DenseModel(Attention(AttentionShape(32, 1, 80), 32, 4096, has_qk_norm=True), 8192, 50257),
    "head-96": DenseModel(Attention(AttentionShape(32, 32, 96), 48, 1), 3072, 32064),
    "llama-8b-int8": Int8Linear(4096, 128256),
    "qwen-7b-int8": Int8Linear(3584, 152064, has_bias=True),
    "smollm-135m-int8": Int8Linear(576, 49152),
    "head-64-options": Attention(AttentionShape(64, 8, 64), has_qk_norm=True, has_all_options=True),
    "head-128-options": Attention(AttentionShape(32, 4, 128), has_qk_norm=True, has_all_options=True),
    "head-256-options": Attention(AttentionShape(16, 8, 256), 48, has_qk_norm=True, has_all_options=True),
    "qwen3.5-attention": Attention(AttentionShape(16, 2, 256), has_qk_norm=True, rotary_fraction=0.25),
    "gemma4-global-attention": Attention(AttentionShape(16, 2, 512), 32, has_qk_norm=True),
    "elementwise": Elementwise(2816),
    "qwen3-moe": MoE(128, RouterConfig(8), 2048, 768),
    "qwen3-next-moe": MoE(512, RouterConfig(10), 2048, 512),
    "gemma4-moe": MoE(128, RouterConfig(8), 2816, 704, GELU_TANH),
    "gpt-oss-moe": MoE(32, RouterConfig(4), 2880, 2880, GatedActivation(1.702, 0, 7, 1), has_vectors=True),
    "glm4-moe": MoE(160, RouterConfig(8, "sigmoid", True, 8, 4), 5120, 1536, has_vectors=True),
    "llama-8b-fp8": QuantizedLinear(WeightFormat("e4m3", None), 4096, 14336, is_gated=True),
    "llama-8b-block-fp8": QuantizedLinear(WeightFormat("e4m3", 128), 14336, 4096),
    "llama-8b-w8a8": QuantizedLinear(WeightFormat("uint8", None), 4096, 6144),
    "llama-8b-awq": QuantizedLinear(
        WeightFormat("uint4", 128, has_zero_points=True), 4096, 14336, is_gated=True
    ),
    "smollm-360m-w4a16": QuantizedLinear(WeightFormat("uint4", 32), 960, 1600),
    "llama-8b-nvfp4": QuantizedLinear(WeightFormat("e2m1", 16), 4096, 4096),
    "qwen3-moe-block-fp8": MoE(128, RouterConfig(8), 2048, 768, weight_format=WeightFormat("e4m3", 128)),
    "gpt-oss-mxfp4": MoE(
        32, RouterConfig(4), 2880, 2880, GatedActivation(1.702, 0, 7, 1), True, WeightFormat("e2m1", 32)
    ),
    "head-64-fp8": Attention(AttentionShape(64, 8, 64), has_qk_norm=True, has_all_options=True, is_fp8=True),
    "head-128-fp8": Attention(AttentionShape(32, 8, 128), is_fp8=True),
    "head-256-fp8": Attention(AttentionShape(16, 2, 256), 32, has_qk_norm=True, is_fp8=True),
    "head-512-fp8": Attention(AttentionShape(16, 2, 512), 32, has_qk_norm=True, is_fp8=True),
    "qwen3.5-delta-net": DeltaNet(DeltaNetShape(16, 32, 128, 128, 4), 32768),
    "delta-net-16": DeltaNet(DeltaNetShape(1, 3, 16, 16, 2), 1024),
    "delta-net-256": DeltaNet(DeltaNetShape(2, 2, 256, 256, 3), 5120),
}
CASES = [
    (80, "float16", "head-80"),
    (86, "float32", "qwen-0.6b"),
    (89, "float16", "smollm-135m"),
    (90, "bfloat16", "llama-8b"),
    (100, "float16", "qwen-7b"),
    # One GPU for each tensor core generation, including the one with the least shared memory.
    (86, "float16", "qwen-7b-int8"),
    (90, "bfloat16", "llama-8b-int8"),
    (100, "bfloat16", "smollm-135m-int8"),
    (89, "bfloat16", "gemma4-global-attention"),
    (90, "bfloat16", "head-256-options"),
    (90, "bfloat16", "elementwise"),
    (90, "bfloat16", "gpt-oss-moe"),
    (86, "bfloat16", "qwen3.5-delta-net"),
    (90, "bfloat16", "llama-8b-block-fp8"),
    (120, "bfloat16", "llama-8b-awq"),
    (80, "bfloat16", "head-128-fp8"),
]
if os.environ.get("PAGETIDE_ALL_VARIANTS"):
    CASES = list(itertools.product(SHARED_KIB, ["bfloat16", "float16", "float32"], LAYERS))


@pytest.fixture(scope="module")
def compile_futures(request):
    """Compile the selected cases in parallel."""
    cases = [
        tuple(item.callspec.params.values())
        for item in request.session.items
        if item.module is request.module
    ]
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="0"),
        ProcessPoolExecutor(min(os.cpu_count(), 8), multiprocessing.get_context("spawn")) as pool,
    ):
        yield {
            (capability, dtype, name): pool.submit(
                compile_variants, capability, getattr(torch, dtype), LAYERS[name]
            )
            for capability, dtype, name in cases
        }
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize(("capability", "dtype", "name"), CASES)
def test_startup_compiles_all_variants_within_gpu_limits(compile_futures, capability, dtype, name):
    variants, recompiled = compile_futures[capability, dtype, name].result()
    assert 0 < len(variants) <= MAX_VARIANTS[type(LAYERS[name])]
    assert not recompiled
    assert not [variant for variant in variants if variant.shared_bytes > 1024 * SHARED_KIB[capability]]
    max_stack_bytes = MAX_STACK_BYTES.get(type(LAYERS[name]), 0)
    if getattr(LAYERS[name], "weight_format", None):
        max_stack_bytes = MAX_QUANTIZED_STACK_BYTES
    is_float32_with_fp8_cache = dtype == "float32" and getattr(LAYERS[name], "is_fp8", False)
    may_spill = name in SPILLING_LAYERS or is_float32_with_fp8_cache  # which serves only to compare results
    assert may_spill or max(variant.stack_bytes for variant in variants) <= max_stack_bytes
