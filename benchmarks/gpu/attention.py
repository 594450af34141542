"""One layer's attention in Llama-3.1-8B's shape, over scattered blocks."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.harness import (
    DEVICE,
    DTYPE,
    Metrics,
    measure_memory_bandwidth,
    measure_seconds,
    select_by_mode,
)
from benchmarks.gpu.models import LLAMA_8B
from pagetide.models.config import ModelConfig
from pagetide_kernels import AttentionParams, AttentionShape, Batch
from pagetide_kernels.triton import TritonKernels

BLOCK_SIZE = 16


def measure_decode(_: Path, is_fp8: bool = False) -> Iterator[Metrics]:
    sequences, context = select_by_mode((256, 2048), dry_run=(2, 32))
    step = _AttentionStep(sequences, context, num_queries=1, is_fp8=is_fp8)
    speed, bandwidth = step.cache.blocks.nbytes / measure_seconds(step.run_paged), measure_memory_bandwidth()
    yield {"gb_per_second": speed / 1e9, "memory_gb_per_second": bandwidth / 1e9}
    yield {"share_of_bandwidth": speed / bandwidth}


def measure_prefill(_: Path, is_fp8: bool = False) -> Iterator[Metrics]:
    ratios = []
    for length in select_by_mode((2048, 4096, 8192, 16384), dry_run=(32,)):
        step = _AttentionStep(1, length, num_queries=length, is_fp8=is_fp8)
        paged_seconds, flash_seconds = measure_seconds(step.run_paged), measure_seconds(step.run_flash)
        ratios.append(flash_seconds / paged_seconds)
        yield {f"ms_at_{length}": 1000 * paged_seconds, f"flash_ms_at_{length}": 1000 * flash_seconds}
    yield {"min_times_flash": min(ratios)}


def measure_fp8(directory: Path) -> Iterator[Metrics]:
    yield from measure_decode(directory, is_fp8=True)
    yield from measure_prefill(directory, is_fp8=True)


class _AttentionStep:
    """The last `num_queries` tokens of each sequence: one of them, or all."""

    def __init__(self, sequences: int, context: int, num_queries: int, is_fp8: bool) -> None:
        config, kernels = ModelConfig.from_dict(LLAMA_8B).attention_layers[0], TritonKernels(DEVICE, DTYPE)
        shape = AttentionShape(config.num_heads, config.num_kv_heads, config.head_dim)
        self._ops = kernels.fp8_attention if is_fp8 else kernels.attention
        self._params = AttentionParams(shape.head_dim**-0.5)
        block_bytes = BLOCK_SIZE * self._ops.get_bytes_per_token(shape)
        memory = kernels.memory.allocate_blocks(sequences * context // BLOCK_SIZE, block_bytes)
        self.cache = self._ops.view_cache(memory, shape)
        blocks = self.cache.blocks.view(torch.float8_e4m3fn if is_fp8 else DTYPE)
        blocks.copy_(torch.randn_like(blocks, dtype=DTYPE))
        tables = torch.randperm(len(self.cache.blocks), device=DEVICE).view(sequences, -1)
        positions = torch.arange(context - num_queries, context, device=DEVICE).repeat(sequences)
        rows = torch.arange(sequences, device=DEVICE).repeat_interleave(num_queries)
        batch = Batch(*(column.int() for column in (positions, positions, rows, tables)))
        self._plan = self._ops.plan_attention(batch, self.cache)

        queries = torch.randn(
            sequences, num_queries, shape.num_heads, shape.head_dim, dtype=DTYPE, device=DEVICE
        )
        self._queries = queries.view(sequences * num_queries, -1)
        keys, values = blocks.to(DTYPE)[tables].permute(3, 0, 2, 1, 4, 5).flatten(3, 4).contiguous()
        self._contiguous = queries.transpose(1, 2), keys, values

        expected = self.run_flash().transpose(1, 2).reshape_as(self._queries).float()
        error = float((self.run_paged() - expected).norm() / expected.norm())
        if not error < 0.02:
            raise ArithmeticError(f"paged attention is off from flash attention by {error:.0%}")

    def run_paged(self) -> Tensor:
        return self._ops.compute_attention(self._queries, self.cache, self._plan, self._params)

    def run_flash(self) -> Tensor:
        is_prompt = self._contiguous[0].shape[2] > 1
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return functional.scaled_dot_product_attention(
                *self._contiguous, is_causal=is_prompt, enable_gqa=True
            )
