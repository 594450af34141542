"""RMSNorm, fused with the residual addition before it."""

from typing import Self

from torch import Tensor

from pagetide.distributed.shard import Shard
from pagetide.layers.loading import LoadContext


class RMSNorm:
    def __init__(self, context: LoadContext, weight: Tensor, eps: float) -> None:
        """`weight` is float32, and on the device."""
        self._ops, self.weight, self._eps = context.kernels.norm, weight, eps

    @classmethod
    def from_checkpoint(
        cls, context: LoadContext, name: str, size: int, eps: float, offset: float = 0
    ) -> Self:
        return cls(context, offset + context.load_vector(f"{name}.weight", Shard.from_size(size)), eps)

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Add `update` to `residual` in place, and return the normalized sum."""
        return self._ops.apply_rms_norm(residual, update, self.weight, self._eps)
