"""Helpers that run a backend and the reference on the same inputs, and compare their outputs."""

import pytest
import torch

from pagetide_kernels import GELU_TANH, SILU, GatedActivation
from pagetide_kernels.reference import ReferenceKernels

# A few rounding errors of the dtype, relative to a row's RMS.
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ACTIVATIONS = {"silu": SILU, "gelu": GELU_TANH, "clamped": GatedActivation(1.702, limit=1.5, up_offset=1.0)}

# Published models' shapes are too large for Triton's interpreter.
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
# Triton's interpreter warns on NaN and overflow.
ignore_nan_warnings = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def create_reference(kernels):
    return ReferenceKernels(torch.device("cpu"), kernels.dtype)


def copy_to_device(kernels, value):
    if isinstance(value, tuple):
        return type(value)(*(copy_to_device(kernels, field) for field in value))
    return value.to(kernels.device, copy=True) if isinstance(value, torch.Tensor) else value


def cast_to_linear_output(kernels, x):
    """Cast `x` to the dtype that `apply_linear` returns, which may be wider than `kernels.dtype`."""
    ones = torch.ones(1, 16)
    linear_output = kernels.linear.apply_linear(
        ones.to(kernels.device, kernels.dtype), kernels.linear.pack_weight(ones)
    )
    return x.to(kernels.dtype).to(linear_output, copy=True)


def assert_rows_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    expected = expected.float()
    scale = expected.square().mean(1, keepdim=True).sqrt()
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.cpu().float() / scale, expected / scale, atol=tolerance, rtol=tolerance)
