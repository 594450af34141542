"""Behavior specific to the Triton backend's quantized weights: split-K, FP8 activations, padding and size."""

import pytest
import torch

from tests.kernels.compare import assert_rows_close, create_reference, ignore_nan_warnings
from tests.kernels.conftest import HAS_GPU, create_kernels
from tests.kernels.test_moe import create_routing
from tests.kernels.test_quantized import (
    FORMATS,
    apply_experts,
    apply_gated_linear,
    apply_linear,
    assert_matches_reference,
    create_exact_inputs,
    create_experts,
    create_matrix,
    parametrize_formats,
)


@pytest.fixture(scope="module")
def kernels():
    return create_kernels("triton-bfloat16" if HAS_GPU else "triton-float16")


@pytest.mark.parametrize(("name", "rows", "columns"), [("gptq", 3, 1600), ("fp8-block", 70, 4224)])
def test_split_k_matches_reference_and_is_deterministic(kernels, name, rows, columns):
    x, gate = (
        create_exact_inputs(rows, columns),
        create_matrix(FORMATS[name], 2048 if HAS_GPU else 24, columns),
    )
    up = gate._replace(codes=gate.codes.flip(0))
    first, *others = (apply_gated_linear(kernels, x, gate, up) for _ in range(20 if HAS_GPU else 2))
    assert_rows_close(first, apply_gated_linear(create_reference(kernels), x, gate, up), kernels.dtype)
    assert all(torch.equal(first, other) for other in others)


@parametrize_formats("fp8-block", "mxfp4")
def test_large_tile_matches_reference(kernels, weight_format):
    x, matrix = create_exact_inputs(260, 160), create_matrix(weight_format, 136, 160)
    assert_matches_reference(kernels, apply_linear, x, matrix, torch.randn(136))


@ignore_nan_warnings
@pytest.mark.parametrize("capability", [80, 89])
def test_large_batch_is_quantized_per_token_only_with_fp8_tensor_cores(kernels, capability):
    if kernels.device_info.capability < capability:
        pytest.skip("requires FP8 tensor cores")
    kernels = type(kernels)(kernels.device, kernels.dtype)
    kernels.device_info = kernels.device_info._replace(capability=capability)
    x = torch.randn(66, 128).clamp(-3, 3).to(kernels.dtype).float()
    x[:, 0], x[0], x[1, 5] = 3.5, 0, torch.nan  # every scale is then 3.5 / 448 = 2**-7
    matrix = create_matrix(FORMATS["fp8-channel"], 32, 128)
    actual = apply_linear(kernels, x, matrix)
    if kernels.device_info.has_fp8:
        x = (128 * x).to(torch.float8_e4m3fn).float() / 128
    assert not actual[0].any() and actual[1].isnan().all()
    assert_rows_close(actual[2:], apply_linear(create_reference(kernels), x[2:], matrix), kernels.dtype)


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_weights_outside_float16_range_are_accurate(kernels, factor):
    x, matrix = create_exact_inputs(2, 64), create_matrix(FORMATS["mxfp4"], 16, 64)
    expected = apply_linear(create_reference(kernels), x, matrix)
    scaled = matrix._replace(scales=matrix.scales * factor)
    actual = apply_linear(kernels, x * factor**-0.5, scaled).float() * factor**-0.5
    assert_rows_close(actual, expected, kernels.dtype)


@ignore_nan_warnings
@pytest.mark.parametrize("num_tokens", [4, 70])
def test_padding_tokens_output_zeros_and_do_not_affect_others(kernels, num_tokens):
    experts, routing = create_experts(FORMATS["fp8-block"], 2, 32, 32), create_routing(num_tokens, 2, 2)
    x = torch.randn(num_tokens, 32)
    expected = apply_experts(kernels, x, routing, experts)
    x[-2:], routing.expert_ids[-2:] = torch.nan, -1
    actual = apply_experts(kernels, x, routing, experts)
    assert torch.equal(actual[:-2], expected[:-2])
    assert not actual[-2:].any()


@parametrize_formats()
def test_packed_weight_stays_compressed(kernels, weight_format):
    matrix = create_matrix(weight_format, 16, 1024)
    bytes_per_code = 0.5 if matrix.element_type in ("uint4", "e2m1") else 1
    bytes_per_scale = 1 if matrix.element_type == "e2m1" else 2
    file_bytes = bytes_per_code * matrix.codes.numel() + bytes_per_scale * matrix.scales.numel()
    tensors = kernels.quantized_linear.pack_weight(matrix).tensors
    assert sum(each.untyped_storage().nbytes() for each in tensors if each is not None) <= 1.15 * file_bytes
