"""INT8 linear layers: each backend against the reference, and the reference against exact products."""

import pytest
import torch

from pagetide_kernels.reference import ReferenceKernels
from tests.kernels.compare import ACTIVATIONS, assert_rows_close, copy_to_device, create_reference

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)


def create_exact_values(*size):
    """Return values that are exact in every dtype and in any summation order. Rows differ in magnitude."""
    magnitudes = 2.0 ** torch.randint(-3, 2, (size[0], 1))
    return (32 * torch.randn(size)).round().clamp(-127, 127) / 64 * magnitudes


def compute_linear(kernels, x, matrix, bias=None):
    return kernels.int8_linear.apply_linear(
        x.to(kernels.device, kernels.dtype), kernels.int8_linear.pack_weight(matrix, bias)
    ).cpu()


def get_relative_error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 70, 96), (7, 32, 2112), (33, 40, 80), (257, 9, 64)]
)
def test_int8_linear_matches_reference(int8_kernels, rows, outputs, inputs):
    x, matrix = create_exact_values(rows, inputs), create_exact_values(outputs, inputs)
    bias = create_exact_values(1, outputs)[0] if rows % 3 else None
    actual, expected = (
        compute_linear(backend, x, matrix, bias) for backend in (int8_kernels, create_reference(int8_kernels))
    )
    # Much tighter than the quantization error, which is about 1%.
    assert get_relative_error(actual, expected.to(actual.dtype).float()) < 0.003


def test_int8_rounding_ties_match_reference(int8_kernels):
    # A one-hot Hadamard block transforms to a constant. Each row's second block is half its first, so it
    # scales to 63.5.
    x, matrix = torch.zeros(127, 128), torch.eye(128)[[64]]
    x[:, 0] = torch.arange(128, 255) / 64
    x[:, 64] = x[:, 0] / 2
    actual, expected = (
        compute_linear(backend, x, matrix) for backend in (int8_kernels, create_reference(int8_kernels))
    )
    # One quantization step is 1.6% of the result.
    assert get_relative_error(actual.float(), expected) < 0.005


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_int8_gated_linear_matches_reference(int8_kernels, activation):
    x = create_exact_values(9, 80).to(int8_kernels.dtype)
    gate = create_exact_values(40, 80)
    up = create_exact_values(40, 80)
    actual, expected = (
        backend.int8_linear.apply_gated_linear(
            copy_to_device(backend, x), backend.int8_linear.pack_gated_weight(gate, up), activation
        )
        for backend in (int8_kernels, create_reference(int8_kernels))
    )
    assert_rows_close(actual, expected, int8_kernels.dtype)


def test_int8_embedding_matches_reference(int8_kernels):
    table, token_ids = create_exact_values(41, 80).half(), torch.tensor([40, 0, 31, 32, 31]).int()
    actual, expected = (
        backend.int8_linear.embed_tokens(
            copy_to_device(backend, token_ids), backend.int8_linear.pack_weight(table)
        )
        for backend in (int8_kernels, create_reference(int8_kernels))
    )
    assert actual.is_contiguous()
    assert get_relative_error(actual.cpu(), expected) < 0.003
    assert get_relative_error(expected, table[token_ids].float()) < 0.015


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN
def test_int8_rows_are_independent(int8_kernels):
    x, matrix = torch.randn(35, 128), torch.randn(20, 128)
    x[1], x[2, 5], x[3, 70] = 0, 3000, torch.nan
    batched = compute_linear(int8_kernels, x, matrix)
    assert torch.equal(batched[[0, 34]], compute_linear(int8_kernels, x[[0, 34]], matrix))
    assert not batched[1].any()
    assert batched[2].isfinite().all()
    assert batched[3].isnan().all()


def test_int8_largest_sums_are_exact(int8_kernels):
    # One value in each Hadamard block quantizes the whole row to +-127. No model has rows this wide.
    x = torch.zeros(2, 2**16)
    x[:, ::64] = torch.tensor([[1.0], [-1.0]])
    assert compute_linear(int8_kernels, x, x).flatten().tolist() == pytest.approx([1024, -1024, -1024, 1024])


@pytest.mark.unit
@pytest.mark.parametrize("outlier", [1, 30, 10_000])
def test_int8_reference_tolerates_outlier_channel(outlier):
    x, matrix = torch.randn(16, 1024), torch.randn(256, 1024)
    x[:, 7] = outlier
    assert get_relative_error(compute_linear(REFERENCE, x, matrix), x @ matrix.T) < 0.016
