"""Selects the `LinearMethod` from --quantization and the checkpoint's config."""

from pagetide.layers.linear import LinearMethod
from pagetide.layers.quantization.checkpoint import CheckpointLinearMethod, RandomLinearMethod
from pagetide.layers.quantization.config import QuantizationConfig, check_quantization_flag
from pagetide.layers.quantization.fp8 import Fp8LinearMethod
from pagetide.layers.quantization.int8 import Int8LinearMethod
from pagetide_kernels import Kernels

# Those that quantize a 16-bit checkpoint at load time.
QUANTIZATION_METHODS: dict[str, type[LinearMethod]] = {"int8": Int8LinearMethod, "fp8": Fp8LinearMethod}


def create_linear_method(
    kernels: Kernels, flag: str | None, checkpoint: QuantizationConfig | None, *, is_random: bool = False
) -> LinearMethod:
    check_quantization_flag(flag, checkpoint)
    if checkpoint:
        return (RandomLinearMethod if is_random else CheckpointLinearMethod)(kernels, checkpoint)
    return (QUANTIZATION_METHODS[flag] if flag else LinearMethod)(kernels)
