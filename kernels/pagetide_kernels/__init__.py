"""The tensor operations of a model: protocols in `ops`, and the backends `reference`, `cpu` and `triton`."""

from pagetide_kernels.ops import Kernels, allocate_kv_cache
from pagetide_kernels.ops.activation import GELU_TANH, SILU, GatedActivation
from pagetide_kernels.ops.attention import (
    BLOCK_SIZE_UNIT,
    AttentionParams,
    AttentionShape,
    Batch,
    HeadTransform,
)
from pagetide_kernels.ops.delta_net import NO_STATE, DeltaNetShape, DeltaNetWeights, StateBatch
from pagetide_kernels.ops.linear import LinearOps
from pagetide_kernels.ops.moe import ExpertWeights, RouterConfig, RouterWeights
from pagetide_kernels.ops.quantized import QuantizedMatrix
from pagetide_kernels.ops.sampling import SamplingTensors

__all__ = [
    "BLOCK_SIZE_UNIT",
    "GELU_TANH",
    "NO_STATE",
    "SILU",
    "AttentionParams",
    "AttentionShape",
    "Batch",
    "DeltaNetShape",
    "DeltaNetWeights",
    "ExpertWeights",
    "GatedActivation",
    "HeadTransform",
    "Kernels",
    "LinearOps",
    "QuantizedMatrix",
    "RouterConfig",
    "RouterWeights",
    "SamplingTensors",
    "StateBatch",
    "allocate_kv_cache",
]
