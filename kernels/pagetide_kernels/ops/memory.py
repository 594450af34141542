"""The raw memory of the KV cache. Attention and recurrent layers view the same blocks in their own ways."""

from typing import Protocol

from torch import Tensor


class MemoryOps(Protocol):
    def allocate_blocks(self, num_blocks: int, block_bytes: int) -> Tensor:
        """Return uninitialized uint8 memory [blocks, block bytes]. `block_bytes` is a multiple of 1024."""

    def prefault_blocks(self, memories: list[Tensor], first: int, end: int) -> None:
        """Hint that blocks [first, end) of each tensor are about to be written for the first time."""
