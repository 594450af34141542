"""Normalization of the residual stream."""

from typing import Protocol

from torch import Tensor


class NormOps(Protocol):
    def apply_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Add `update` to `residual` in place, and return the normalized sum. `weight` is float32.

        `residual` and `update` may each be float32 or `dtype`.
        """
