"""One protocol for each op family. The `reference` backend defines the semantics of every op.

Packed weights, caches and plans are opaque: each backend chooses their layout. Activations are
contiguous, and a backend may keep them wider than `dtype` between two of its ops.
"""

from typing import Any, Protocol

import torch

from pagetide_kernels.ops.attention import AttentionOps, AttentionShape
from pagetide_kernels.ops.capture import CaptureOps
from pagetide_kernels.ops.delta_net import DeltaNetOps
from pagetide_kernels.ops.elementwise import ElementwiseOps
from pagetide_kernels.ops.linear import LinearOps
from pagetide_kernels.ops.memory import MemoryOps
from pagetide_kernels.ops.moe import MoEOps
from pagetide_kernels.ops.norm import NormOps
from pagetide_kernels.ops.quantized import QuantizedLinearOps
from pagetide_kernels.ops.sampling import SamplingOps


class Kernels(Protocol):
    """A backend. Each op family is created on first use, and is the same object from then on."""

    device: torch.device
    dtype: torch.dtype

    @property
    def linear(self) -> LinearOps:
        """Weights stored in `dtype`."""

    @property
    def int8_linear(self) -> LinearOps:
        """INT8 W8A8, quantized as in `reference/int8.py`."""

    @property
    def quantized_linear(self) -> QuantizedLinearOps: ...

    @property
    def norm(self) -> NormOps: ...

    @property
    def elementwise(self) -> ElementwiseOps: ...

    @property
    def moe(self) -> MoEOps: ...

    @property
    def quantized_moe(self) -> MoEOps:
        """Experts as in `QuantizedLinearOps`. It takes the routing that `moe` computes."""

    @property
    def memory(self) -> MemoryOps: ...

    @property
    def attention(self) -> AttentionOps: ...

    @property
    def fp8_attention(self) -> AttentionOps:
        """Keys and values are cached as e4m3: rounded to nearest, saturating at 448, and keeping NaN."""

    @property
    def delta_net(self) -> DeltaNetOps: ...

    @property
    def sampling(self) -> SamplingOps: ...

    @property
    def capture(self) -> CaptureOps: ...


def allocate_kv_cache(kernels: Kernels, shape: AttentionShape, num_blocks: int, block_size: int) -> Any:
    """A cache with memory of its own."""
    block_bytes = block_size * kernels.attention.get_bytes_per_token(shape)
    return kernels.attention.view_cache(kernels.memory.allocate_blocks(num_blocks, block_bytes), shape)
