"""The CPU backend."""

from functools import cached_property

import torch

from pagetide_kernels.cpu.attention import CpuAttentionOps
from pagetide_kernels.cpu.blocks import CpuMemoryOps
from pagetide_kernels.cpu.capture import CpuCaptureOps
from pagetide_kernels.cpu.delta_net import CpuDeltaNetOps
from pagetide_kernels.cpu.elementwise import CpuElementwiseOps
from pagetide_kernels.cpu.int8 import CpuInt8LinearOps
from pagetide_kernels.cpu.launcher import Launcher
from pagetide_kernels.cpu.linear import CpuLinearOps
from pagetide_kernels.cpu.moe import CpuMoEOps
from pagetide_kernels.cpu.norm import CpuNormOps
from pagetide_kernels.cpu.program import compile_worker
from pagetide_kernels.cpu.quantized import CpuQuantizedLinearOps, CpuQuantizedMoEOps
from pagetide_kernels.cpu.sampling import CpuSamplingOps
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
from pagetide_kernels.reference import ReferenceKernels


class CpuKernels(ReferenceKernels):
    """Residuals, logits and the results of `apply_linear` are float32. Other activations are `dtype`."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._launcher = Launcher()
        compile_worker()  # so that an unwritable cache directory fails before any weights are read

    @cached_property
    def linear(self) -> LinearOps:
        return CpuLinearOps(self._launcher, self.dtype)

    @cached_property
    def int8_linear(self) -> LinearOps:
        return CpuInt8LinearOps(self._launcher, self.dtype)

    @cached_property
    def quantized_linear(self) -> QuantizedLinearOps:
        return CpuQuantizedLinearOps(self._launcher, self.dtype)

    @cached_property
    def norm(self) -> NormOps:
        return CpuNormOps(self._launcher, self.dtype)

    @cached_property
    def elementwise(self) -> ElementwiseOps:
        return CpuElementwiseOps(self._launcher, self.dtype)

    @cached_property
    def moe(self) -> MoEOps:
        return CpuMoEOps(self._launcher, self.dtype, self.linear)

    @cached_property
    def quantized_moe(self) -> MoEOps:
        return CpuQuantizedMoEOps(self._launcher, self.dtype, self.linear)

    @cached_property
    def memory(self) -> MemoryOps:
        return CpuMemoryOps(self._launcher)

    @cached_property
    def attention(self) -> AttentionOps:
        return CpuAttentionOps(self._launcher, self.dtype)

    @cached_property
    def fp8_attention(self) -> AttentionOps:
        return CpuAttentionOps(self._launcher, self.dtype, has_fp8_cache=True)

    @cached_property
    def delta_net(self) -> DeltaNetOps:
        return CpuDeltaNetOps(self._launcher, self.dtype)

    @cached_property
    def sampling(self) -> SamplingOps:
        return CpuSamplingOps(self._launcher)

    @cached_property
    def capture(self) -> CaptureOps:
        return CpuCaptureOps(self._launcher)
