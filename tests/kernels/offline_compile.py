"""Run the Triton backend's launch path without a GPU: each kernel compiles, and none runs.

This needs a process in which triton was imported without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from pagetide_kernels import (
    GELU_TANH,
    SILU,
    AttentionParams,
    AttentionShape,
    Batch,
    DeltaNetShape,
    DeltaNetWeights,
    ExpertWeights,
    GatedActivation,
    HeadTransform,
    QuantizedMatrix,
    RouterConfig,
    RouterWeights,
    SamplingTensors,
    StateBatch,
)
from pagetide_kernels.triton import TritonKernels
from pagetide_kernels.triton.device_info import DeviceInfo

# Start-up runs the largest step. The other sizes select every tile, and every specialization of an integer.
STARTUP_TOKENS, LATER_TOKENS = 8192, (1, 2, 3, 16, 17, 100, 257, 1024)


def create_tensor(*size, dtype=torch.float32):
    return torch.empty(size, dtype=dtype, device="meta")


def create_batch(tokens, max_sequences=256):
    per_token = (create_tensor(tokens, dtype=torch.int32) for _ in range(3))
    return Batch(*per_token, create_tensor(max_sequences, 8192, dtype=torch.int32))


class Attention(NamedTuple):
    shape: AttentionShape
    block_size: int = 16
    max_sequences: int = 256
    has_qk_norm: bool = False
    rotary_fraction: float = 1
    has_all_options: bool = False  # a value norm, query scales, a softcap and sinks
    is_fp8: bool = False

    def run_step(self, kernels, tokens):
        ops = kernels.fp8_attention if self.is_fp8 else kernels.attention
        heads, kv_heads, head_dim = self.shape
        batch = create_batch(tokens, self.max_sequences)
        memory = kernels.memory.allocate_blocks(100, self.block_size * ops.get_bytes_per_token(self.shape))
        cache = ops.view_cache(memory, self.shape)
        transform = HeadTransform(
            create_tensor(2, head_dim) if self.has_qk_norm else None,
            cos_sin_cache=create_tensor(100, int(head_dim * self.rotary_fraction)),
        )
        params = AttentionParams(head_dim**-0.5, window={1: 1, 3: 17, 16: 4096, 257: 2**40}.get(tokens))
        # Each layer has its own scales, which must not compile a kernel again.
        transform = transform._replace(key_scale=tokens, value_scale=1 / tokens)
        params = params._replace(value_scale=1 / tokens)
        if self.has_all_options:
            transform = transform._replace(normalizes_values=True, query_scales=create_tensor(100))
            params = params._replace(softcap=50.0, sinks=create_tensor(heads))
        qkv = create_tensor(tokens, (heads + 2 * kv_heads) * head_dim, dtype=kernels.dtype)
        queries = ops.apply_rope_and_cache(qkv, batch, cache, transform)
        ops.compute_attention(queries, cache, ops.plan_attention(batch, cache), params)


class DenseModel(NamedTuple):
    attention: Attention
    hidden_size: int
    vocab_size: int

    def run_step(self, kernels, tokens):
        self.attention.run_step(kernels, tokens)
        residual, norm_weight = create_tensor(tokens, self.hidden_size), create_tensor(self.hidden_size)
        x = kernels.norm.apply_rms_norm(residual, None, norm_weight, 1e-5)
        kernels.norm.apply_rms_norm(residual, x, norm_weight, 1e-5)
        gate_up = kernels.linear.pack_gated_weight(*create_tensor(2, 3 * self.hidden_size, self.hidden_size))
        kernels.linear.apply_gated_linear(x, gate_up, SILU)
        per_row = create_tensor(tokens)
        sampling = SamplingTensors(per_row, per_row, per_row.int(), per_row, create_tensor(tokens, 2).int())
        kernels.sampling.sample_tokens(create_tensor(tokens, self.vocab_size, dtype=kernels.dtype), sampling)


class Int8Linear(NamedTuple):
    inputs: int
    outputs: int
    has_bias: bool = False

    def run_step(self, kernels, tokens):
        bias = create_tensor(self.outputs) if self.has_bias else None
        weight = kernels.int8_linear.pack_weight(create_tensor(self.outputs, self.inputs), bias)
        kernels.int8_linear.apply_linear(create_tensor(tokens, self.inputs, dtype=kernels.dtype), weight)


class WeightFormat(NamedTuple):
    element_type: str
    group_size: int | None  # None for one group
    has_zero_points: bool = False

    def create_matrix(self, outputs, inputs):
        group_size = self.group_size or inputs
        scales, codes = (
            create_tensor(outputs, -(-inputs // group_size)),
            create_tensor(outputs, inputs).byte(),
        )
        zero_points = scales.byte() if self.has_zero_points else None
        return QuantizedMatrix(self.element_type, codes, scales, group_size, zero_points)


class QuantizedLinear(NamedTuple):
    weight_format: WeightFormat
    inputs: int
    outputs: int
    is_gated: bool = False

    def run_step(self, kernels, tokens):
        ops, matrix = kernels.quantized_linear, self.weight_format.create_matrix(self.outputs, self.inputs)
        x = create_tensor(tokens, self.inputs, dtype=kernels.dtype)
        if self.is_gated:
            ops.apply_gated_linear(x, ops.pack_gated_weight(matrix, matrix), SILU)
        else:
            ops.apply_linear(x, ops.pack_weight(matrix, create_tensor(self.outputs)))


class Elementwise(NamedTuple):
    width: int

    def run_step(self, kernels, tokens):
        ops, x = kernels.elementwise, create_tensor(tokens, self.width, dtype=kernels.dtype)
        ops.add_and_scale(x.float(), x, tokens, torch.float32)
        ops.apply_sigmoid_gate(x, x.new_empty(tokens, 1))
        ops.apply_gated_activation(x, x, GELU_TANH)
        ops.apply_softcap(x, 30)


class MoE(NamedTuple):
    num_experts: int
    router: RouterConfig
    hidden_size: int
    intermediate_size: int
    activation: GatedActivation = SILU
    has_vectors: bool = False  # every optional bias and scale
    weight_format: WeightFormat | None = None

    def run_step(self, kernels, tokens):
        num_experts, config, hidden, intermediate, activation, has_vectors, weight_format = self
        ops = kernels.quantized_moe if weight_format else kernels.moe
        create_matrix = weight_format.create_matrix if weight_format else create_tensor
        vectors = 3 * has_vectors * [create_tensor(num_experts)]
        router = ops.pack_router(RouterWeights(create_tensor(num_experts, hidden), *vectors), config)
        biases = has_vectors * [*create_tensor(2, intermediate), create_tensor(hidden)]
        gate, down = create_matrix(intermediate, hidden), create_matrix(hidden, intermediate)
        experts = ops.pack_experts([ExpertWeights(gate, gate, down, *biases)], num_experts)
        x = create_tensor(tokens, hidden, dtype=kernels.dtype)
        ops.apply_experts(
            x, ops.route_tokens(x, router, create_batch(tokens).table_rows), experts, activation
        )


class DeltaNet(NamedTuple):
    shape: DeltaNetShape
    block_bytes: int

    def run_step(self, kernels, tokens):
        ops, shape, batch = kernels.delta_net, self.shape, create_batch(tokens)
        heads, channels = shape.num_value_heads, shape.num_conv_channels
        vectors = map(create_tensor, (heads, heads, shape.value_dim))
        ops.apply_delta_net(
            create_tensor(tokens, channels + heads * (shape.value_dim + 2), dtype=kernels.dtype),
            DeltaNetWeights(shape, create_tensor(shape.conv_size, channels), *vectors, eps=1e-6),
            kernels.memory.allocate_blocks(100, self.block_bytes),
            ops.plan_delta_net(batch, StateBatch(*batch[:3])),
        )


class Variant(NamedTuple):
    name: str
    shared_bytes: int
    stack_bytes: int  # spilled registers go here
    registers: int


class FakeCudaDriver(NamedTuple):
    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def compile_step(kernels, layer, tokens):
    """Return the kernels that one step compiles or launches, by hash."""
    launch, compiled = triton.JITFunction.run, []

    def compile_only(function, *args, **kwargs):
        for parameter, value in zip(function.params, args, strict=False):
            # Such an argument compiles as a scalar, and fails only when a GPU launches the kernel.
            assert value is not None or not parameter.annotation_type, parameter.name
        compiled.append(launch(function, *args, **kwargs | {"warmup": True}))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        layer.run_step(kernels, tokens)
    return {kernel.hash: kernel for kernel in compiled}


def get_resource_usage(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return Variant(kernel.name, kernel.metadata.shared, int(usage["STACK"]), int(usage["REG"]))


def compile_variants(capability, dtype, layer):
    """Return the variants that start-up compiles, and the names of any that later steps compile."""
    triton.runtime.driver.set_active(FakeCudaDriver(capability))
    kernels = TritonKernels(torch.device("meta"), dtype)
    kernels.device_info = DeviceInfo(capability, num_sms=132)
    initial = compile_step(kernels, layer, STARTUP_TOKENS)
    recompiled = [
        kernel.name
        for tokens in LATER_TOKENS
        for key, kernel in compile_step(kernels, layer, tokens).items()
        if key not in initial
    ]
    return [get_resource_usage(kernel) for kernel in initial.values()], recompiled
