"""The growth of a process's resident memory while weights load, which includes the file's mapped pages."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.context import PAGETIDE, BenchmarkContext, Row
from pagetide.config.engine import EngineConfig
from pagetide.distributed.group import TensorParallelGroup
from pagetide.models.config import ModelConfig
from pagetide.models.loader import load_model
from pagetide.models.shards import find_shards
from pagetide.worker.device import select_kernels


def measure_loading_memory(context: BenchmarkContext) -> list[Row]:
    config = EngineConfig(model=str(context.model_directory), device="cpu")
    return [{"name": PAGETIDE} | call_in_new_process(measure_loading, config)]


def call_in_new_process(function: Callable[..., Row], *arguments: object) -> Row:
    """So that no measurement reuses another's heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_loading(config: EngineConfig) -> Row:
    model_config = ModelConfig.from_directory(Path(config.model))
    kernels = select_kernels(config, model_config)
    baseline = _read_memory_status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    _model = load_model(config, model_config, kernels, TensorParallelGroup())
    resident, peak = (_read_memory_status(name) - baseline for name in ("VmRSS", "VmHWM"))
    file_bytes = sum(path.stat().st_size for path in find_shards(Path(config.model)))
    return {
        "file_mb": file_bytes / 1e6,
        "resident_to_file_ratio": resident / file_bytes,
        "peak_to_file_ratio": peak / file_bytes,
    }


def _read_memory_status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
