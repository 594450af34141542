"""RMSNorm, fused with the residual add."""

import math
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.launcher import Launcher
from pagetide_kernels.cpu.simd import (
    LANES,
    jit_inline,
    load,
    reduce_sum,
    splat,
    store,
)


class CpuNormOps:
    def __init__(self, launcher: Launcher, dtype: torch.dtype) -> None:
        self._launcher, self._dtype = launcher, dtype

    def apply_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out = self._launcher.allocate(residual.shape, self._dtype)
        args = (residual, residual if update is None else update, update is not None, weight, float(eps), out)
        self._launcher.launch(_rms_norm_kernel, args, len(out), 8)
        return out


def _rms_norm_kernel(args: Any, first_row: int, end_row: int, _: int) -> None:
    residual, update, has_update, weight, eps, out = args[0]
    width = residual.shape[1]
    for row in range(first_row, end_row):
        sum_of_squares = splat(0)
        for column in range(0, width, LANES):
            x = load(residual, (row, column))
            if has_update:
                x += load(update, (row, column))
                store(residual, (row, column), x)
            sum_of_squares += x * x
        scale = 1 / math.sqrt(reduce_sum(sum_of_squares) / width + eps)
        for column in range(0, width, LANES):
            store(out, (row, column), load(residual, (row, column)) * scale * load(weight, column))


@jit_inline
def compute_inverse_rms(x: ndarray, row: int, start: int, width: int, eps: float) -> float:
    """Return the RMSNorm scale of `x[row, start : start + width]`."""
    sum_of_squares = splat(0)
    for column in range(start, start + width, LANES):
        values = load(x, (row, column))
        sum_of_squares += values * values
    return 1 / math.sqrt(reduce_sum(sum_of_squares) / width + eps)
