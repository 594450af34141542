"""The whole engine in the shapes of MoE and hybrid models, at their full depth."""

import copy
import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import harness, serving
from benchmarks.gpu.harness import DEVICE, DTYPE, Metrics, select_by_mode
from benchmarks.gpu.models import FAMILIES, FAMILY_MAX_MODEL_LEN, TWO_LAYERS
from pagetide.engine.core import Engine
from pagetide.models.config import ModelConfig
from pagetide_kernels import ExpertWeights
from pagetide_kernels.triton import TritonKernels
from pagetide_kernels.triton.moe import Experts, TritonMoEOps

CHAT_REQUESTS = select_by_mode(128, dry_run=2)


def measure_family(name: str, directory: Path) -> Iterator[Metrics]:
    bandwidth = harness.measure_memory_bandwidth()
    # The largest model has 65 GiB of weights, which would leave few states on an 80 GB card.
    engine = _create_engine(directory, FAMILIES[name], gpu_memory_utilization=0.97)
    model = ModelConfig.from_dict(FAMILIES[name])
    yield serving.compare_stream_with_ceiling(engine, model, bandwidth, DTYPE.itemsize)
    speed = serving.measure_throughput(engine, serving.create_chat_prompts(CHAT_REQUESTS))
    yield {"chat_tokens_per_second": speed, "chat_preemptions": engine.get_stats().num_preemptions}


def compile_kernels(names: list[str], directory: Path) -> list[Metrics]:
    """Fill Triton's cache for all these families at once, since a process compiles on one core."""
    with ProcessPoolExecutor(len(names), multiprocessing.get_context("fork")) as pool:
        list(pool.map(_start_two_layers, names, [directory / name for name in names]))
    return []


def _start_two_layers(name: str, directory: Path) -> None:
    directory.mkdir()
    torch.set_num_threads(max(1, torch.get_num_threads() // len(FAMILIES)))
    _create_engine(
        directory, FAMILIES[name] | TWO_LAYERS, kv_cache_memory_bytes=select_by_mode(2**31, dry_run=0)
    )


def _create_engine(directory: Path, model: dict[str, Any], **options: float) -> Engine:
    kernels = TritonKernels(DEVICE, DTYPE)
    kernels.moe = _CopyingMoEOps(kernels, ModelConfig.from_dict(model).num_layers)
    directory = harness.write_config(directory, model)
    return harness.create_engine(directory, kernels, max_model_len=FAMILY_MAX_MODEL_LEN, **options)


class _CopyingMoEOps(TritonMoEOps):
    """Generates only the first layer's experts on the host, and copies them on the device for the others.

    The self-check's experts, which load after the model's `num_layers`, get their own weights.
    """

    def __init__(self, kernels: TritonKernels, num_layers: int) -> None:
        super().__init__(kernels.device, kernels.dtype, kernels.device_info)
        self._num_layers, self._loaded = num_layers, list[Experts]()

    def pack_experts(self, experts: Iterable[ExpertWeights], num_experts: int) -> Experts:
        if len(self._loaded) == self._num_layers:
            return super().pack_experts(experts, num_experts)
        if self._loaded:
            self._loaded.append(copy.deepcopy(self._loaded[0]))
        else:
            self._loaded.append(super().pack_experts(experts, num_experts))
        return self._loaded[-1]
