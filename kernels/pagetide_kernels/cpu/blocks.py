"""The KV cache's memory, in huge pages that are faulted in just before their first use."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagetide_kernels.cpu.launcher import Launcher
from pagetide_kernels.cpu.memory import HUGE_PAGE_BYTES, Arena
from pagetide_kernels.cpu.simd import view_address


class CpuMemoryOps:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def allocate_blocks(self, num_blocks: int, block_bytes: int) -> Tensor:
        # A separate arena, so that all tensors cross huge-page boundaries at the same block.
        return Arena().allocate((num_blocks, block_bytes), torch.uint8)

    def prefault_blocks(self, memories: list[Tensor], first: int, end: int) -> None:
        block_bytes = memories[0].shape[1]
        if addresses := _get_prefault_addresses(memories, first * block_bytes, end * block_bytes):
            self._launcher.launch(_prefault_kernel, (torch.tensor(addresses),), len(addresses), 1)


def _get_prefault_addresses(layers: list[Tensor], start: int, end: int) -> list[int]:
    """Return an address in each huge page to prefault as the bytes in use grow from `start` to `end`.

    In a virtual machine, faulting in a huge page can take 4 ms. Without prefaulting, every layer's cache
    write would fault in the same step, and all threads would wait for each fault in turn.
    """
    group_size = 2 * torch.get_num_threads()
    addresses: list[int] = []
    for index, layer in enumerate(layers):
        # Each group of layers has a different lookahead, which spreads their page faults over many steps.
        lookahead = index // group_size * group_size * HUGE_PAGE_BYTES // len(layers)
        base = layer.data_ptr()
        low, high = base + (start and start + lookahead), base + min(end + lookahead, layer.nbytes)
        addresses += range(-(-low // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES, high, HUGE_PAGE_BYTES)
    return addresses


def _prefault_kernel(args: Any, row: int, _end: int, _column: int) -> None:
    """Every address is in a block that has never been written."""
    view_address(np.int32, args[0][0][row], (1,))[0] = 0
