"""The Triton and cuBLAS backend. The residual stream is float32, and other activations are `dtype`."""

from functools import cached_property

import torch
import triton

from pagetide_kernels.ops import (
    AttentionOps,
    CaptureOps,
    DeltaNetOps,
    ElementwiseOps,
    LinearOps,
    MoEOps,
    NormOps,
    QuantizedLinearOps,
    SamplingOps,
)
from pagetide_kernels.reference import ReferenceKernels
from pagetide_kernels.triton.attention import TritonAttentionOps
from pagetide_kernels.triton.delta_net import TritonDeltaNetOps
from pagetide_kernels.triton.device_info import DeviceInfo
from pagetide_kernels.triton.elementwise import TritonElementwiseOps
from pagetide_kernels.triton.graphs import TritonCaptureOps
from pagetide_kernels.triton.int8 import TritonInt8LinearOps
from pagetide_kernels.triton.linear import TritonLinearOps
from pagetide_kernels.triton.moe import TritonMoEOps
from pagetide_kernels.triton.norm import TritonNormOps
from pagetide_kernels.triton.quantized import TritonQuantizedLinearOps, TritonQuantizedMoEOps
from pagetide_kernels.triton.sampling import TritonSamplingOps


class TritonKernels(ReferenceKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype, *, shares_prefixes: bool = True) -> None:
        super().__init__(device, dtype)
        self.device_info = DeviceInfo.from_device(device)
        self._shares_prefixes = shares_prefixes  # False only in benchmarks of shared-prefix attention
        triton.knobs.language.default_fp_fusion = True  # fused multiply-add, which Triton 3.10 disables
        if device.type == "cuda":
            if device.index is not None:
                torch.cuda.set_device(device)  # Triton launches on the current device
            # Otherwise cuBLAS may reduce a matmul's partial sums in 16 bits.
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    @cached_property
    def linear(self) -> LinearOps:
        return TritonLinearOps(self.device, self.dtype)

    @cached_property
    def int8_linear(self) -> LinearOps:
        return TritonInt8LinearOps(self.device, self.dtype)

    @cached_property
    def quantized_linear(self) -> QuantizedLinearOps:
        return TritonQuantizedLinearOps(self.device, self.dtype, self.device_info)

    @cached_property
    def norm(self) -> NormOps:
        return TritonNormOps(self.dtype)

    @cached_property
    def elementwise(self) -> ElementwiseOps:
        return TritonElementwiseOps(self.dtype)

    @cached_property
    def moe(self) -> MoEOps:
        return TritonMoEOps(self.device, self.dtype, self.device_info)

    @cached_property
    def quantized_moe(self) -> MoEOps:
        return TritonQuantizedMoEOps(self.device, self.dtype, self.device_info)

    @cached_property
    def attention(self) -> AttentionOps:
        return TritonAttentionOps(self.dtype, self.dtype, self.device_info, self._shares_prefixes)

    @cached_property
    def fp8_attention(self) -> AttentionOps:
        cache_dtype = self.device_info.e4m3_dtype
        return TritonAttentionOps(self.dtype, cache_dtype, self.device_info, self._shares_prefixes)

    @cached_property
    def delta_net(self) -> DeltaNetOps:
        return TritonDeltaNetOps(self.dtype, self.device_info)

    @cached_property
    def sampling(self) -> SamplingOps:
        return TritonSamplingOps()

    @cached_property
    def capture(self) -> CaptureOps:
        return TritonCaptureOps(self.device)
