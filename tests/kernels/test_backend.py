"""How a backend provides its op families."""

from functools import cached_property

import pytest
import torch

from pagetide_kernels import Kernels
from pagetide_kernels.reference import ReferenceKernels
from pagetide_kernels.reference.linear import ReferenceLinearOps

FAMILIES = [name for name, member in vars(Kernels).items() if isinstance(member, property)]


@pytest.mark.unit
def test_backend_falls_back_to_reference_for_missing_families():
    class CustomLinearOps(ReferenceLinearOps):
        pass

    class LinearOnlyKernels(ReferenceKernels):
        @cached_property
        def linear(self):
            return CustomLinearOps(self.device, self.dtype)

    kernels = LinearOnlyKernels(torch.device("cpu"), torch.bfloat16)
    assert isinstance(kernels.linear, CustomLinearOps)
    normalized = kernels.norm.apply_rms_norm(torch.tensor([[3.0, -3.0]]), None, torch.full([2], 2.0), 0.0)
    assert (normalized.tolist(), normalized.dtype) == ([[2, -2]], torch.bfloat16)


def test_backend_creates_each_family_once_on_first_use(kernels):
    new_kernels = type(kernels)(kernels.device, kernels.dtype)
    assert isinstance(new_kernels, ReferenceKernels)  # the source of fallbacks
    assert "int8_linear" in FAMILIES
    for family in FAMILIES:
        assert family not in vars(new_kernels)
        assert getattr(new_kernels, family) is getattr(new_kernels, family)
