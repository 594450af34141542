import pytest
import torch

from tests.kernels.compare import (
    ACTIVATIONS,
    TOLERANCE,
    copy_to_device,
    create_reference,
    ignore_nan_warnings,
)

pytestmark = ignore_nan_warnings


def create_input(width, dtype=torch.float32):
    """One row saturates every sigmoid, one is near zero, and one has a NaN."""
    x = torch.tensor([[1.0], [3.0], [50.0], [1e-2], [1.0]]) * torch.randn(5, width)
    x[4, torch.randint(width, ())] = torch.nan
    return x.to(dtype)


def assert_op_matches_reference(kernels, op_name, *args):
    actual, expected = (
        getattr(backend.elementwise, op_name)(*(copy_to_device(backend, arg) for arg in args))
        for backend in (kernels, create_reference(kernels))
    )
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance / 10, equal_nan=True)


@pytest.mark.parametrize("width", [16, 2880])
def test_add_and_scale_adds_float32_and_backend_dtype(kernels, width):
    x, y = create_input(width), create_input(width, kernels.dtype)
    assert_op_matches_reference(kernels, "add_and_scale", x, y, 0.3, torch.float32)


def test_add_and_scale_converts_dtype(kernels):
    assert_op_matches_reference(kernels, "add_and_scale", create_input(80), None, 1, kernels.dtype)
    x = create_input(80, kernels.dtype)
    assert_op_matches_reference(kernels, "add_and_scale", x, None, 2.5, torch.float32)


@pytest.mark.parametrize("gate_width", [1, 80])
def test_sigmoid_gate_matches_reference(kernels, gate_width):
    x, gate = create_input(80, kernels.dtype), create_input(gate_width)
    assert_op_matches_reference(kernels, "apply_sigmoid_gate", x, gate)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_gated_activation_matches_reference(kernels, activation):
    gate, up = create_input(80), create_input(80, kernels.dtype)
    assert_op_matches_reference(kernels, "apply_gated_activation", gate, up, activation)


@pytest.mark.parametrize("width", [1, 301, 20_003])
def test_softcap_matches_reference(kernels, width):
    logits = create_input(width)
    logits[0, 0], logits[1, -1] = torch.inf, -torch.inf
    assert_op_matches_reference(kernels, "apply_softcap", logits, 3.0)
