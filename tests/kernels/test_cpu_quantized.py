"""What the CPU's quantized kernels guarantee beyond the protocol's results."""

import pytest
import torch

from pagetide_kernels import SILU
from pagetide_kernels.cpu import capture, quantized_panels
from pagetide_kernels.ops.moe import Routing
from tests.kernels.test_moe import create_routing
from tests.kernels.test_quantized import (
    FORMATS,
    apply_linear,
    assert_decodes_every_finite_code,
    create_experts,
    create_matrix,
    for_each_element_type,
    parametrize_formats,
)

pytestmark = pytest.mark.parametrize("kernels", ["cpu-bfloat16"], indirect=True)


@parametrize_formats()
def test_packed_weight_stays_compressed(kernels, weight_format):
    matrix = create_matrix(weight_format, 64, 960)
    weight = kernels.quantized_linear.pack_weight(matrix)
    code_bytes = matrix.codes.numel() // (2 if matrix.element_type in {"uint4", "e2m1"} else 1)
    scale_bytes = matrix.scales.numel() * (1 if matrix.element_type == "e2m1" else 2)
    assert weight.panels.nbytes + weight.bias.nbytes <= 1.15 * (code_bytes + scale_bytes)


@for_each_element_type
def test_result_is_independent_of_batch(kernels, weight_format):
    x, matrix = torch.randn(23, 160), create_matrix(weight_format, 40, 160)
    assert torch.equal(apply_linear(kernels, x, matrix)[:1], apply_linear(kernels, x[:1], matrix))


def test_recorded_program_takes_any_row_count(kernels, monkeypatch):
    monkeypatch.setattr(capture, "PaddedForward", lambda *_: pytest.fail("The forward pass calls torch"))
    linear, moe = kernels.quantized_linear, kernels.quantized_moe
    weight = linear.pack_gated_weight(*[create_matrix(FORMATS["gptq"], 64, 64)] * 2)
    experts = moe.pack_experts(create_experts(FORMATS["fp8-block"], 4, 64, 32), 4)
    x, routing = torch.randn(20, 64).bfloat16(), create_routing(20, 4, 2)

    def run_forward(rows):
        hidden = linear.apply_gated_linear(x[:rows], weight, SILU)
        return moe.apply_experts(hidden, Routing(*(each[:rows] for each in routing)), experts, SILU)

    replay = kernels.capture.capture_forward(run_forward, len(x))
    for rows in 1, 20, 3:
        x.normal_()
        assert torch.equal(replay(rows), run_forward(rows))


@pytest.mark.parametrize(("input_bits", "shifts_e4m3"), [(16, False), (32, False), (32, True)])
def test_e4m3_is_decoded_on_every_processor(kernels, monkeypatch, input_bits, shifts_e4m3):
    """A processor selects only one of these variants."""
    monkeypatch.setattr(quantized_panels, "_select_input_bits", lambda *_: input_bits)
    monkeypatch.setattr(quantized_panels, "_SHIFTS_E4M3", shifts_e4m3)
    assert_decodes_every_finite_code(kernels, "e4m3")
