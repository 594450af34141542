"""An 8B model's quantized linear layers, including activation quantization, against cuBLAS in 16 bits."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu import harness
from benchmarks.gpu.harness import DEVICE, DTYPE, Metrics, select_by_mode
from benchmarks.gpu.quantized_weights import count_bytes, create_matrix
from pagetide_kernels.ops.quantized import ElementType
from pagetide_kernels.triton import TritonKernels

# Outputs and inputs.
_SHAPES = select_by_mode([(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)], dry_run=[(32, 64)])
_ROWS = select_by_mode((1, 32, 128, 512, 8192), dry_run=(1,))


def measure_int8(_: Path) -> Iterator[Metrics]:
    ops = TritonKernels(DEVICE, DTYPE).int8_linear
    weights = [ops.pack_weight(torch.randn(shape, dtype=DTYPE)) for shape in _SHAPES]
    yield _compare_with_cublas(_measure_seconds_by_rows(ops.apply_linear, weights))


def measure_quantized(element_type: ElementType, _: Path) -> Iterator[Metrics]:
    ops = TritonKernels(DEVICE, DTYPE).quantized_linear
    weights = [ops.pack_weight(create_matrix(element_type, *shape)) for shape in _SHAPES]
    seconds = _measure_seconds_by_rows(ops.apply_linear, weights)
    min_seconds = sum(map(count_bytes, weights)) / harness.measure_memory_bandwidth()
    yield {f"share_of_bandwidth_at_{rows}": min_seconds / seconds[rows] for rows in _ROWS[:2]}
    yield _compare_with_cublas(seconds)


def _compare_with_cublas(seconds: dict[int, float]) -> Metrics:
    weights = [torch.randn(shape, dtype=DTYPE, device=DEVICE) for shape in _SHAPES]
    cublas = _measure_seconds_by_rows(functional.linear, weights)
    ratios = {f"times_cublas_at_{rows}": cublas[rows] / seconds[rows] for rows in _ROWS}
    return ratios | {"min_times_cublas": min(ratios.values())}


def _measure_seconds_by_rows(
    apply_linear: Callable[[Tensor, Any], Tensor], weights: list
) -> dict[int, float]:
    """For one layer of each shape in turn, which together are larger than the caches."""

    def measure_rows(rows: int) -> float:
        batches = [torch.randn(rows, inputs, dtype=DTYPE, device=DEVICE) for _, inputs in _SHAPES]
        return harness.measure_seconds(lambda: list(map(apply_linear, batches, weights)))

    return {rows: measure_rows(rows) for rows in _ROWS}
