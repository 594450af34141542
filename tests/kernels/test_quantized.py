"""Linear layers and experts with quantized weights, against the reference's dequantized weights."""

from typing import NamedTuple

import pytest
import torch

from pagetide_kernels import SILU, ExpertWeights, QuantizedMatrix
from pagetide_kernels.reference.quantized import dequantize_matrix
from tests.kernels.compare import (
    ACTIVATIONS,
    TOLERANCE,
    assert_rows_close,
    cast_to_linear_output,
    copy_to_device,
    create_reference,
    ignore_nan_warnings,
    requires_gpu,
)
from tests.kernels.test_moe import create_routing

NUM_CODES = {"uint8": 256, "uint4": 16, "e4m3": 256, "e2m1": 16}
TYPICAL_MAGNITUDES = {"uint8": 80, "uint4": 5, "e4m3": 64, "e2m1": 3}


class Format(NamedTuple):
    element_type: str
    group_size: int | None  # None for one group
    scale_dtype: torch.dtype = torch.float32
    has_zero_points: bool = False
    has_row_scales: bool = False
    is_reordered: bool = False


FORMATS = {
    "w4a16": Format("uint4", 32, torch.bfloat16),
    "gptq": Format("uint4", 64, torch.float16, has_zero_points=True, is_reordered=True),
    "w8a8": Format("uint8", None),
    "w8a16": Format("uint8", 32, has_zero_points=True, has_row_scales=True),
    "fp8-channel": Format("e4m3", None),
    "fp8-block": Format("e4m3", 128),
    "mxfp4": Format("e2m1", 32, torch.bfloat16),
    "nvfp4": Format("e2m1", 16, torch.bfloat16, has_row_scales=True),
}


def parametrize_formats(*names):
    names = names or list(FORMATS)
    return pytest.mark.parametrize("weight_format", [FORMATS[name] for name in names], ids=names)


for_each_element_type = parametrize_formats("gptq", "w8a8", "fp8-block", "nvfp4")


def create_matrix(weight_format, outputs, columns):
    """Return weights of about columns**-0.5. The codes and scales are transposed views, as AWQ's are."""
    element_type, group_size = weight_format.element_type, weight_format.group_size or columns
    num_codes, num_groups = NUM_CODES[element_type], -(-columns // group_size)
    if element_type == "e4m3":
        codes = (64 * torch.randn(columns, outputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
    else:
        codes = torch.randint(num_codes, (columns, outputs), dtype=torch.uint8)
    scales = (0.5 + torch.rand(num_groups, outputs)) / TYPICAL_MAGNITUDES[element_type] / columns**0.5
    matrix = QuantizedMatrix(
        element_type, codes.view(torch.uint8).T, scales.to(weight_format.scale_dtype).float().T, group_size
    )
    if weight_format.has_zero_points:
        matrix = matrix._replace(zero_points=torch.randint(num_codes, (outputs, num_groups)).byte())
    if weight_format.has_row_scales:
        matrix = matrix._replace(scales=1024 * matrix.scales, row_scales=(0.5 + torch.rand(outputs)) / 1024)
    if weight_format.is_reordered:
        matrix = matrix._replace(input_indices=torch.randperm(columns).int())
    return matrix


def create_exact_inputs(rows, columns):
    """Return inputs that any 8-bit quantization leaves unchanged. Rows differ in magnitude."""
    return torch.randint(-1, 2, (rows, columns)) * 2.0 ** torch.randint(-1, 2, (rows, 1))


def create_experts(weight_format, num_experts, hidden_size, intermediate_size, has_bias=False):
    weight_format = weight_format._replace(is_reordered=False)
    shapes = [(intermediate_size, hidden_size)] * 2 + [(hidden_size, intermediate_size)]
    return [
        ExpertWeights(
            *(create_matrix(weight_format, *shape) for shape in shapes),
            *(torch.randn(outputs) for outputs, _ in shapes if has_bias),
        )
        for _ in range(num_experts)
    ]


def apply_linear(kernels, x, matrix, bias=None):
    ops = kernels.quantized_linear
    return ops.apply_linear(x.to(kernels.device, kernels.dtype), ops.pack_weight(matrix, bias)).cpu()


def apply_gated_linear(kernels, x, gate, up, activation=SILU):
    ops = kernels.quantized_linear
    weight = ops.pack_gated_weight(gate, up)
    return ops.apply_gated_linear(x.to(kernels.device, kernels.dtype), weight, activation).cpu()


def apply_experts(kernels, x, routing, experts, activation=SILU):
    packed = kernels.quantized_moe.pack_experts(iter(experts), len(experts))
    x, routing = x.to(kernels.device, kernels.dtype), copy_to_device(kernels, routing)
    return kernels.quantized_moe.apply_experts(x, routing, packed, activation).cpu()


def assert_matches_reference(kernels, apply, *args):
    """For inputs from `create_exact_inputs`."""
    assert_rows_close(apply(kernels, *args), apply(create_reference(kernels), *args), kernels.dtype)


def assert_within_quantization_error(kernels, element_type, apply, *args):
    """For any inputs, which a backend may quantize to int8, or to e4m3 if the weights are e4m3."""
    actual, expected = (apply(backend, *args).float() for backend in (kernels, create_reference(kernels)))
    if kernels.dtype == torch.float32:
        tolerance = TOLERANCE[torch.float32]
    else:
        tolerance = 0.1 if element_type == "e4m3" and hasattr(kernels, "device_info") else 0.03
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def assert_decodes_every_finite_code(kernels, element_type):
    """Row i of the identity selects column i, so that each output is one weight."""
    codes = (torch.arange(256)[:, None] + torch.arange(32)) % NUM_CODES[element_type]
    if element_type == "e4m3":
        codes[codes % 128 == 127] = 0
    scale = 0.75 if element_type in {"uint4", "e2m1"} else 0.7
    matrix = QuantizedMatrix(element_type, codes.byte(), torch.full((256, 1), scale), 32)
    actual, expected = apply_linear(kernels, torch.eye(32), matrix).float(), dequantize_matrix(matrix).T
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE[kernels.dtype] / 3, atol=1e-5)


@parametrize_formats()
@pytest.mark.parametrize(("rows", "outputs", "columns"), [(1, 70, 288), (7, 32, 160), (133, 9, 96)])
def test_linear_matches_reference(kernels, weight_format, rows, outputs, columns):
    x, matrix = create_exact_inputs(rows, columns), create_matrix(weight_format, outputs, columns)
    bias = None if rows == 7 else torch.randn(outputs)
    assert_matches_reference(kernels, apply_linear, x, matrix, bias)


@parametrize_formats("w8a16", "nvfp4")
def test_linear_handles_odd_multiple_of_16_columns(kernels, weight_format):
    x, matrix = create_exact_inputs(3, 80), create_matrix(weight_format, 40, 80)
    assert_matches_reference(kernels, apply_linear, x, matrix)


@for_each_element_type
def test_linear_handles_every_small_batch(kernels, weight_format):
    ops, matrix = kernels.quantized_linear, create_matrix(weight_format, 32, 64)
    x, weight = create_exact_inputs(17, 64), ops.pack_weight(matrix)
    expected = apply_linear(create_reference(kernels), x, matrix)
    for rows in *range(1, 9), 17:
        actual = ops.apply_linear(x[:rows].to(kernels.device, kernels.dtype), weight)
        assert_rows_close(actual, expected[:rows], kernels.dtype)
    assert actual.dtype == cast_to_linear_output(kernels, expected).dtype


@for_each_element_type
def test_linear_quantizes_inputs_accurately(kernels, weight_format):
    x = torch.randn(6, 192) * torch.logspace(-2, 2, 6)[:, None] * torch.linspace(1, 4, 192)
    matrix = create_matrix(weight_format, 48, 192)
    assert_within_quantization_error(kernels, matrix.element_type, apply_linear, x, matrix)


@pytest.mark.parametrize("element_type", NUM_CODES)
def test_every_finite_code_is_decoded(kernels, element_type):
    assert_decodes_every_finite_code(kernels, element_type)


@parametrize_formats("w4a16", "w8a8", "mxfp4")
def test_largest_products_do_not_overflow(kernels, weight_format):
    matrix = create_matrix(weight_format, 16, 256)
    matrix.codes[:] = 7 if matrix.element_type == "e2m1" else NUM_CODES[matrix.element_type] - 1
    assert_matches_reference(kernels, apply_linear, torch.tensor([[1.0], [-1.0]]).repeat(1, 256), matrix)


def test_input_indices_may_repeat_and_omit_inputs(kernels):
    matrix = create_matrix(FORMATS["gptq"], 24, 128)
    for num_inputs in 48, 208:
        matrix = matrix._replace(input_indices=torch.randint(num_inputs - 3, (128,)).int())
        assert_matches_reference(kernels, apply_linear, create_exact_inputs(3, num_inputs), matrix)


@ignore_nan_warnings
@for_each_element_type
def test_nan_input_affects_only_its_row(kernels, weight_format):
    x, matrix = torch.randn(4, 96), create_matrix(weight_format, 20, 96)
    x[1], x[2, 70] = 0, torch.nan
    actual = apply_linear(kernels, x, matrix)
    assert actual.isnan().sum(1).tolist() == [0, 0, 20, 0]
    assert not actual[1].any()


@ignore_nan_warnings
@pytest.mark.parametrize("rows", [1, 40])
def test_nan_weight_affects_only_its_output(kernels, rows):
    matrix = create_matrix(FORMATS["fp8-block"], 20, 160)
    matrix.codes[3, 150], matrix.codes[17, 0], matrix.scales[8, 1] = 0x7F, 0xFF, torch.nan
    actual = apply_linear(kernels, torch.randn(rows, 160), matrix)
    assert [row.isnan().nonzero().flatten().tolist() for row in actual] == [[3, 8, 17]] * rows


@for_each_element_type
@pytest.mark.parametrize(("rows", "outputs", "activation"), [(1, 48, "silu"), (19, 40, "clamped")])
def test_gated_linear_matches_reference(kernels, weight_format, rows, outputs, activation):
    gate, up = (create_matrix(weight_format, outputs, 160) for _ in range(2))
    up, x = up._replace(input_indices=gate.input_indices), create_exact_inputs(rows, 160)
    assert_matches_reference(kernels, apply_gated_linear, x, gate, up, ACTIVATIONS[activation])


@for_each_element_type
@pytest.mark.parametrize(
    ("num_tokens", "num_experts", "hidden_size", "intermediate_size", "has_bias", "activation"),
    [(1, 4, 160, 96, False, "silu"), (140, 2, 64, 32, True, "clamped")],
)
def test_experts_match_reference(
    kernels, weight_format, num_tokens, num_experts, hidden_size, intermediate_size, has_bias, activation
):
    experts = create_experts(weight_format, num_experts, hidden_size, intermediate_size, has_bias)
    x, routing = create_exact_inputs(num_tokens, hidden_size), create_routing(num_tokens, num_experts, 2)
    assert_within_quantization_error(
        kernels, weight_format.element_type, apply_experts, x, routing, experts, ACTIVATIONS[activation]
    )


@ignore_nan_warnings
def test_experts_propagate_nan_only_to_its_token(kernels):
    experts, routing = create_experts(FORMATS["nvfp4"], 4, 80, 48), create_routing(6, 3, 2)
    experts[3].down.scales[:] = torch.nan  # never selected
    x = torch.randn(6, 80)
    x[4, 3] = torch.nan
    assert apply_experts(kernels, x, routing, experts).isnan().sum(1).tolist() == [0, 0, 0, 0, 80, 0]


@requires_gpu
@parametrize_formats()
@pytest.mark.parametrize("rows", [1, 33, 700])
@pytest.mark.parametrize(("outputs", "columns"), [(6144, 4096), (2560, 960), (2880, 720)])
def test_linear_handles_published_shapes(triton_kernels, weight_format, rows, outputs, columns):
    x, matrix = create_exact_inputs(rows, columns), create_matrix(weight_format, outputs, columns)
    assert_matches_reference(triton_kernels, apply_linear, x, matrix, torch.randn(outputs))
    up = create_matrix(weight_format, outputs, columns)._replace(input_indices=matrix.input_indices)
    assert_within_quantization_error(triton_kernels, matrix.element_type, apply_gated_linear, x, matrix, up)


@requires_gpu
@pytest.mark.parametrize("num_tokens", [1, 33, 700])
@pytest.mark.parametrize(
    ("format_name", "top_k", "hidden_size", "intermediate_size", "has_bias", "activation"),
    [
        pytest.param("fp8-block", 8, 2048, 768, False, "silu", id="Qwen3-30B-A3B-FP8"),
        pytest.param("gptq", 8, 2048, 768, False, "silu", id="Qwen3-30B-A3B-GPTQ"),
        pytest.param("nvfp4", 8, 2816, 704, False, "gelu", id="Gemma 4"),
        pytest.param("mxfp4", 4, 2880, 2880, True, "clamped", id="gpt-oss"),
    ],
)
def test_experts_handle_published_shapes(
    triton_kernels, num_tokens, format_name, top_k, hidden_size, intermediate_size, has_bias, activation
):
    weight_format = FORMATS[format_name]
    experts = create_experts(weight_format, 2 * top_k, hidden_size, intermediate_size, has_bias)
    x, routing = torch.randn(num_tokens, hidden_size), create_routing(num_tokens, len(experts), top_k)
    args = x, routing, experts, ACTIVATIONS[activation]
    assert_within_quantization_error(triton_kernels, weight_format.element_type, apply_experts, *args)
