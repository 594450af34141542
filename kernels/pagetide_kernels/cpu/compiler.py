"""Compiles kernels to C functions, and keeps the machine code on disk.

A kernel is `kernel(args, first_row, end_row, column)`, where `args[0]` is a tuple of its arguments.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from pagetide_kernels.cpu.simd import JIT_OPTIONS

Kernel = Callable[[Any, int, int, int], None]

_ELEMENT_TYPES = {
    torch.bfloat16: types.uint16,
    torch.float32: types.float32,
    torch.int8: types.int8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}


def compile_call(kernel: Kernel, args: tuple[Any, ...]) -> tuple[int, list[int]]:
    """Return the address of the kernel compiled for `args`, and `args` as 64-bit words."""
    words: list[int] = []
    return _compile_kernel(kernel, _flatten_argument(args, words)).address, words


def compile_function(function: Callable[..., None], *argument_types: Any) -> Any:
    signature = types.void(*argument_types)
    # One directory for each variant, so that loading one never waits for another to compile.
    directory = _get_cache_directory() / f"{function.__name__}-{_hash_bytes(str(signature).encode())}"
    directory.mkdir(exist_ok=True)
    # Two processes that wrote numba's index at once could pair one's key with the other's code.
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with global_compiler_lock:  # or two threads could undo each other's setting
            previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
            try:
                return numba.cfunc(signature, cache=True, **JIT_OPTIONS)(function)
            finally:
                numba.config.CACHE_DIR = previous_directory


@functools.cache
def _compile_kernel(kernel: Kernel, type_key: tuple[Any, ...]) -> Any:
    return compile_function(kernel, types.CPointer(_get_numba_type(type_key)), *[types.int64] * 3)


def _flatten_argument(value: Any, words: list[int]) -> Any:
    """Append `value` to `words` in numba's memory layout, and return a hashable key for its type."""
    if isinstance(value, torch.Tensor):
        if not value.is_contiguous():
            raise ValueError(f"CPU kernels require contiguous tensors, got strides {value.stride()}")
        size, owner, parent = value.itemsize, 0, 0
        strides = [size] * value.ndim
        for axis in reversed(range(value.ndim - 1)):
            strides[axis] = strides[axis + 1] * value.shape[axis + 1]
        words += owner, parent, value.numel(), size, value.data_ptr(), *value.shape, *strides
        return _get_array_type(value.dtype, value.ndim)
    if isinstance(value, tuple):
        return tuple(_flatten_argument(item, words) for item in value)
    if value is None:
        words.append(0)
        return types.none
    if isinstance(value, float):
        words += struct.unpack("q", struct.pack("d", value))
        return types.float64
    words.append(int(value))
    return types.int64


@functools.cache
def _get_array_type(dtype: torch.dtype, ndim: int) -> Any:
    return types.Array(_ELEMENT_TYPES[dtype], ndim, "C")


def _get_numba_type(type_key: Any) -> Any:
    return (
        types.Tuple([_get_numba_type(item) for item in type_key]) if isinstance(type_key, tuple) else type_key
    )


@functools.cache
def _get_cache_directory() -> Path:
    """The name is a hash of all the source, because numba detects changes only in a kernel's own file."""
    package = Path(__file__).parent
    paths = [*sorted(package.glob("*.py")), package.parent / "noise.py", package.parent / "hadamard.py"]
    version = _hash_bytes(b"".join(path.read_bytes() for path in paths))
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    directory = Path(os.environ.get("PAGETIDE_KERNEL_CACHE") or user_cache / "pagetide") / version
    directory.parent.mkdir(parents=True, exist_ok=True)
    if (prebuilt := os.environ.get("PAGETIDE_PREBUILT_KERNELS")) and not directory.exists():
        # Rename atomically, because pods share this directory and can be killed. A failure only means
        # compiling.
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=directory.parent) as staging:
            copy = Path(staging, version)
            shutil.copytree(Path(prebuilt, version), copy, copy_function=shutil.copyfile)
            copy.rename(directory)
    directory.mkdir(exist_ok=True)
    return directory


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
