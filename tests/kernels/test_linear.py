import pytest
import torch

from tests.kernels.compare import (
    ACTIVATIONS,
    assert_rows_close,
    copy_to_device,
    create_reference,
    ignore_nan_warnings,
)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1001, 96), (7, 64, 576), (70, 200, 80)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_matches_reference(kernels, rows, outputs, inputs, has_bias):
    x, matrix = torch.randn(rows, inputs).to(kernels.dtype), torch.randn(outputs, inputs)
    bias = 10 * torch.randn(outputs) if has_bias else None
    actual, expected = (
        backend.linear.apply_linear(copy_to_device(backend, x), backend.linear.pack_weight(matrix, bias))
        for backend in (kernels, create_reference(kernels))
    )
    assert_rows_close(actual, expected, kernels.dtype)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1536, 96), (9, 200, 80)])
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_gated_linear_matches_reference(kernels, rows, outputs, inputs, activation):
    x = torch.randn(rows, inputs).to(kernels.dtype)
    gate, up = torch.randn(2, outputs, inputs) / 4
    actual, expected = (
        backend.linear.apply_gated_linear(
            copy_to_device(backend, x), backend.linear.pack_gated_weight(gate, up), activation
        )
        for backend in (kernels, create_reference(kernels))
    )
    assert_rows_close(actual, expected, kernels.dtype)


@ignore_nan_warnings
def test_gated_linear_propagates_nan_through_clamp(kernels):
    x = torch.randn(3, 32).to(kernels.dtype)
    x[1, 7] = torch.nan
    weight = kernels.linear.pack_gated_weight(*torch.randn(2, 48, 32))
    actual = kernels.linear.apply_gated_linear(copy_to_device(kernels, x), weight, ACTIVATIONS["clamped"])
    assert actual.isnan().sum(1).tolist() == [0, 48, 0]


@pytest.mark.parametrize("storage_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_embedding_matches_reference(kernels, storage_dtype):
    table, token_ids = torch.randn(1001, 80).to(storage_dtype), torch.tensor([1000, 0, 63, 64, 63]).int()
    actual, expected = (
        backend.linear.embed_tokens(copy_to_device(backend, token_ids), backend.linear.pack_weight(table))
        for backend in (kernels, create_reference(kernels))
    )
    assert torch.equal(actual.cpu().float(), expected)
