"""The raw memory of the KV cache."""

import torch
from torch import Tensor


class ReferenceMemoryOps:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate_blocks(self, num_blocks: int, block_bytes: int) -> Tensor:
        return torch.empty(num_blocks, block_bytes, dtype=torch.uint8, device=self._device)

    def prefault_blocks(self, memories: list[Tensor], first: int, end: int) -> None:
        pass
