"""RMSNorm, fused with the residual add."""

import torch
import triton
import triton.language as tl
from torch import Tensor


class TritonNormOps:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def apply_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        rows, width = residual.shape
        output = torch.empty_like(residual, dtype=self._dtype)
        padded_width = triton.next_power_of_2(width)
        num_warps = min(max(padded_width // 512, 1), 16)
        _rms_norm_kernel[(rows,)](
            residual, update, weight, output, eps, width, padded_width, num_warps=num_warps, maxnreg=128
        )
        return output


@triton.jit
def _rms_norm_kernel(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED_WIDTH)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, mask, other=0.0).to(tl.float32)
        tl.store(residual + offsets, x, mask)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + column, mask)
    tl.store(output + offsets, x.to(output.dtype.element_ty), mask)
