import pytest
import torch

from tests.kernels.compare import assert_rows_close, cast_to_linear_output, copy_to_device, create_reference


@pytest.mark.parametrize("width", [80, 576, 4096])
@pytest.mark.parametrize("has_update", [False, True])
def test_rms_norm_matches_reference(kernels, width, has_update):
    # One row is small enough for eps to matter, and one has squares past the range of float16.
    magnitudes = torch.tensor([[1.0], [1e-3], [3e3]])
    residual = magnitudes * torch.randn(3, width)
    update = magnitudes * torch.randn(3, width)
    weight = torch.randn(width)
    results = []
    for backend in (kernels, create_reference(kernels)):
        new_residual = copy_to_device(backend, residual)
        delta = cast_to_linear_output(backend, update) if has_update else None
        results.append(
            (
                backend.norm.apply_rms_norm(new_residual, delta, copy_to_device(backend, weight), 1e-5),
                new_residual,
            )
        )
    (actual, new_residual), (expected, expected_residual) = results
    assert_rows_close(actual, expected, kernels.dtype)
    assert torch.equal(new_residual.cpu(), expected_residual)


@pytest.mark.parametrize("is_residual_narrow", [False, True])
def test_rms_norm_accepts_inputs_in_backend_dtype(kernels, is_residual_narrow):
    residual = torch.randn(3, 80).to(kernels.dtype if is_residual_narrow else torch.float32)
    inputs = residual, torch.randn(3, 80).to(kernels.dtype), torch.randn(80)
    actual, expected = (
        backend.norm.apply_rms_norm(*(copy_to_device(backend, x) for x in inputs), 1e-5)
        for backend in (kernels, create_reference(kernels))
    )
    assert_rows_close(actual, expected, kernels.dtype)
