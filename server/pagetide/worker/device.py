"""Selects the device, the dtype and the kernel backend."""

import ctypes
import os

import torch

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.errors import StartupError
from pagetide.models.config import ModelConfig
from pagetide_kernels import Kernels

_NO_GPU_STATUSES = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE


def check_device(config: EngineConfig) -> None:
    """Reject a missing GPU before any time goes into downloading weights."""
    if config.device != "cpu" and torch.version.cuda and not torch.cuda.is_available():
        _check_driver(torch.version.cuda)
    if config.device == "cuda" and not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA support"
        raise StartupError(
            f"--device cuda was requested, but {cause}: check the driver and image, or use --device cpu."
        )
    if _uses_gpu(config) and config.tensor_parallel_size > (count := torch.cuda.device_count()):
        raise StartupError(
            f"--tensor-parallel-size {config.tensor_parallel_size} needs a GPU for each rank, "
            f"and this process sees {count}: give it more, or lower that."
        )


def _check_driver(required_version: str) -> None:
    """torch reports an unusable GPU as no GPU, and `--device auto` would then serve on the CPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    if (status := driver.cuInit(0)) in _NO_GPU_STATUSES:
        return
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    raise StartupError(
        f"torch cannot use the GPU: it was built for CUDA {required_version}, and the NVIDIA driver supports "
        f"CUDA {version.value // 1000}.{version.value % 1000 // 10} (cuInit returned {status}). "
        "Upgrade or repair the driver, install a torch built for it, or use --device cpu."
    )


def get_rank_device(first_device: torch.device, rank: int) -> torch.device:
    """The device of `rank`, if rank 0 has `first_device`."""
    if first_device.type == "cpu":
        return first_device
    return torch.device("cuda", (first_device.index + rank) % torch.cuda.device_count())


def select_kernels(config: EngineConfig, model: ModelConfig) -> Kernels:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), host.count_usable_cores()))
    return _create_gpu_kernels(config, model) if _uses_gpu(config) else _create_cpu_kernels(config, model)


def _uses_gpu(config: EngineConfig) -> bool:
    return config.device != "cpu" and torch.cuda.is_available()


def _create_gpu_kernels(config: EngineConfig, model: ModelConfig) -> Kernels:
    from pagetide_kernels.triton import TritonKernels

    if torch.cuda.get_device_capability() < (8, 0):
        raise StartupError(f"{torch.cuda.get_device_name()} is too old: use an Ampere (sm_80) GPU or later.")
    default_dtype = "float16" if model.dtype == "float16" else "bfloat16"
    dtype = getattr(torch, default_dtype if config.dtype == "auto" else config.dtype)
    return TritonKernels(torch.device("cuda", torch.cuda.current_device()), dtype)


def _create_cpu_kernels(config: EngineConfig, model: ModelConfig) -> Kernels:
    from pagetide_kernels.cpu import CpuKernels

    if config.dtype == "float16":
        raise StartupError("float16 does not run on the CPU: use --dtype bfloat16 or float32.")
    sizes = [model.hidden_size, *(attention.head_dim for attention in model.attention_layers)]
    for layer in model.layers:
        sizes += (
            layer.intermediate_size,
            layer.per_layer_input_size,
            layer.moe.intermediate_size if layer.moe else 0,
        )
    if any(size % 16 for size in sizes) or any(
        each.head_dim > 512 or each.num_heads > 48 * each.num_kv_heads for each in model.attention_layers
    ):
        raise StartupError(
            "This model's shape does not run on the CPU: hidden_size, intermediate_size and head_dim must be "
            "multiples of 16, with head_dim at most 512 and at most 48 query heads for each KV head."
        )
    try:
        return CpuKernels(torch.device("cpu"), torch.float32 if config.dtype == "float32" else torch.bfloat16)
    except OSError as error:
        raise StartupError(
            f"Cannot store compiled kernels ({error}): set PAGETIDE_KERNEL_CACHE to a writable directory."
        ) from None
