"""RMSNorm."""

import torch
from torch import Tensor


class ReferenceNormOps:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def apply_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return normalize_rms(residual.float(), weight, eps).to(self._dtype)


def normalize_rms(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
