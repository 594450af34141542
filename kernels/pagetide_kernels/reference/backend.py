"""The reference backend, which is also the base class of the others."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from pagetide_kernels.ops import (
    AttentionOps,
    CaptureOps,
    DeltaNetOps,
    ElementwiseOps,
    LinearOps,
    MemoryOps,
    MoEOps,
    NormOps,
    QuantizedLinearOps,
    SamplingOps,
)
from pagetide_kernels.reference.attention import ReferenceAttentionOps
from pagetide_kernels.reference.delta_net import ReferenceDeltaNetOps
from pagetide_kernels.reference.elementwise import ReferenceElementwiseOps
from pagetide_kernels.reference.int8 import ReferenceInt8LinearOps
from pagetide_kernels.reference.linear import ReferenceLinearOps
from pagetide_kernels.reference.memory import ReferenceMemoryOps
from pagetide_kernels.reference.moe import ReferenceMoEOps
from pagetide_kernels.reference.norm import ReferenceNormOps
from pagetide_kernels.reference.quantized import ReferenceQuantizedLinearOps, ReferenceQuantizedMoEOps
from pagetide_kernels.reference.sampling import ReferenceSamplingOps


class ReferenceKernels:
    """Computes in float32 and rounds to `dtype`. A subclass inherits the op families it does not override."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @cached_property
    def linear(self) -> LinearOps:
        return ReferenceLinearOps(self.device, self.dtype)

    @cached_property
    def int8_linear(self) -> LinearOps:
        return ReferenceInt8LinearOps(self.device, self.dtype)

    @cached_property
    def quantized_linear(self) -> QuantizedLinearOps:
        return ReferenceQuantizedLinearOps(self.device, self.dtype)

    @cached_property
    def norm(self) -> NormOps:
        return ReferenceNormOps(self.dtype)

    @cached_property
    def elementwise(self) -> ElementwiseOps:
        return ReferenceElementwiseOps(self.dtype)

    @cached_property
    def moe(self) -> MoEOps:
        return ReferenceMoEOps(self.device, self.dtype)

    @cached_property
    def quantized_moe(self) -> MoEOps:
        return ReferenceQuantizedMoEOps(self.device, self.dtype)

    @cached_property
    def memory(self) -> MemoryOps:
        return ReferenceMemoryOps(self.device)

    @cached_property
    def attention(self) -> AttentionOps:
        return ReferenceAttentionOps(self.device, self.dtype)

    @cached_property
    def fp8_attention(self) -> AttentionOps:
        return ReferenceAttentionOps(self.device, self.dtype, torch.float8_e4m3fn)

    @cached_property
    def delta_net(self) -> DeltaNetOps:
        return ReferenceDeltaNetOps(self.dtype)

    @cached_property
    def sampling(self) -> SamplingOps:
        return ReferenceSamplingOps()

    @cached_property
    def capture(self) -> CaptureOps:
        return EagerCaptureOps()


class EagerCaptureOps:
    """Captures nothing: every call runs eagerly."""

    def capture_forward(self, run: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        return run

    def capture_call(self, call: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return call

    def apply_in_place(self, x: Tensor, function: Callable[[Tensor], None]) -> None:
        function(x)
