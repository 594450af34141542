"""Memory for the kernels: huge pages for weights and the KV cache, and a buffer pool for activations."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2**21


class Arena:
    """Packs long-lived tensors into huge pages. They start as zeros, and take no memory until touched."""

    def __init__(self) -> None:
        self._remaining = np.empty(0, np.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = -(-math.prod(shape) * dtype.itemsize // 64) * 64
        if size > len(self._remaining):
            self._remaining = _map_memory(max(size, 32 * HUGE_PAGE_BYTES))
        data, self._remaining = self._remaining[:size], self._remaining[size:]
        return _view_as_tensor(data, shape, dtype)


class BufferPool:
    """Reuses a buffer once its tensor is freed, so that every layer works in the same cached memory."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._buffers_by_address: dict[int, np.ndarray] = {}

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = 1 << (math.prod(shape) * dtype.itemsize).bit_length()
        free = self._free[size]
        if free:
            buffer = free.pop()
        else:
            buffer = _map_memory(size)
            self._buffers_by_address[buffer.ctypes.data] = buffer
        lease = buffer.view()  # the tensor and its views keep this alive
        weakref.finalize(lease, free.append, buffer)
        return _view_as_tensor(lease, shape, dtype)

    def create_alias(self, x: Tensor) -> Tensor:
        """Return a view of `x` that does not keep its buffer from being reused, or `x` if it has none."""
        buffer = self._buffers_by_address.get(x.untyped_storage().data_ptr())
        if buffer is None:
            return x
        return torch.frombuffer(buffer, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def _map_memory(size: int) -> np.ndarray:
    region = mmap.mmap(-1, size + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE") and size >= HUGE_PAGE_BYTES:
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(region, np.uint8)
    return data[-data.ctypes.data % HUGE_PAGE_BYTES :][:size]


def _view_as_tensor(data: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(data, dtype=dtype, count=math.prod(shape)).view(shape)
