"""Engines on random weights, and timing. Under TRITON_INTERPRET=1 all is a tiny dry run."""

import gc
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.testing import do_bench_cudagraph

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide_kernels import Kernels
from pagetide_kernels.triton import TritonKernels

Metrics = dict[str, Any]

IS_DRY_RUN: bool = triton.knobs.runtime.interpret


def select_by_mode[T](value: T, *, dry_run: T) -> T:
    return dry_run if IS_DRY_RUN else value


DEVICE = torch.device(select_by_mode("cuda", dry_run="cpu"))
DTYPE = select_by_mode(torch.bfloat16, dry_run=torch.float16)  # the interpreter's bfloat16 products are wrong


def write_config(directory: Path, model: dict[str, Any]) -> Path:
    (directory / "config.json").write_text(json.dumps(model))
    return directory


def create_engine(directory: Path, kernels: Kernels | None = None, **options: Any) -> Engine:
    """An engine with a server's defaults, on the memory that earlier ones have released."""
    release_memory()
    options = {"model": str(directory), "load_format": "dummy", "device": DEVICE.type} | options
    if not IS_DRY_RUN:
        return Engine(EngineConfig(**options), kernels)
    limits: dict[str, Any] = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 32}
    with mock.patch.object(host, "get_available_memory", lambda: 2**32):  # measuring it would need psutil
        engine = Engine(EngineConfig(**limits | options), kernels or TritonKernels(DEVICE, DTYPE))
    engine.overlaps_steps = True
    return engine


def release_memory() -> None:
    gc.collect(select_by_mode(2, dry_run=0))
    torch.cuda.empty_cache()


def measure_seconds(launch: Callable[[], object], graph_ms: int = 20) -> float:
    """The median on the device, replayed from a graph so that the host's time stays out of it."""
    if IS_DRY_RUN:
        started_at = time.perf_counter()
        launch()
        return time.perf_counter() - started_at
    torch.cuda.synchronize()
    return do_bench_cudagraph(launch, rep=graph_ms, return_mode="median") / 1000


def measure_memory_bandwidth() -> float:
    """Bytes read and written a second, in a copy far larger than the caches."""
    source, target = torch.randn(2, select_by_mode(2**28, dry_run=2**10), device=DEVICE)
    # The driver's copy or a kernel's, whichever is faster on this card.
    copies = lambda: target.copy_(source), lambda: torch.neg(source, out=target)
    return 2 * source.nbytes / min(map(measure_seconds, copies))
