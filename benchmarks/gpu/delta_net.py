"""One Gated DeltaNet layer in Qwen3.5's shape, without its projections, over scattered blocks."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.gpu import harness
from benchmarks.gpu.harness import DEVICE, DTYPE, Metrics, select_by_mode
from pagetide_kernels import NO_STATE, Batch, DeltaNetShape, DeltaNetWeights, StateBatch
from pagetide_kernels.triton import TritonKernels

SHAPE = select_by_mode(DeltaNetShape(16, 32, 128, 128, 4), dry_run=DeltaNetShape(1, 2, 16, 16, 4))
BLOCK_BYTES = 32768


def measure_layer(_: Path) -> Iterator[Metrics]:
    num_sequences = select_by_mode(256, dry_run=2)
    seconds = _measure_step(num_sequences, tokens_per_sequence=1)
    speed = 2 * num_sequences * SHAPE.state_bytes / seconds  # each state is read and written
    yield {"share_of_bandwidth": speed / harness.measure_memory_bandwidth()}
    for size in select_by_mode([(1, 1), (64, 4), (1, 8192), (32, 256)], dry_run=[(1, 17)]):
        yield {"us_at_{}x{}".format(*size): 1e6 * _measure_step(*size)}


def _measure_step(num_sequences: int, tokens_per_sequence: int) -> float:
    """Each sequence loads its state, and stores it in place after its last token."""
    kernels, heads, channels = TritonKernels(DEVICE, DTYPE), SHAPE.num_value_heads, SHAPE.num_conv_channels
    num_blocks = num_sequences * -(-SHAPE.state_bytes // BLOCK_BYTES)
    memory = kernels.memory.allocate_blocks(num_blocks, BLOCK_BYTES).zero_()
    with DEVICE:
        tables = torch.randperm(num_blocks).int().view(num_sequences, -1)
        positions = torch.arange(tokens_per_sequence).repeat(num_sequences).int()
        rows = torch.arange(num_sequences).repeat_interleave(tokens_per_sequence).int()
        vectors = map(torch.rand, (heads, heads, SHAPE.value_dim))
        weights = DeltaNetWeights(SHAPE, torch.randn(SHAPE.conv_size, channels), *vectors, eps=1e-6)
        projected = torch.randn(len(rows), channels + heads * (SHAPE.value_dim + 2), dtype=DTYPE)
    zeros, store_indices = (
        torch.zeros_like(rows),
        torch.where(positions == tokens_per_sequence - 1, 0, NO_STATE),
    )
    ops = kernels.delta_net
    plan = ops.plan_delta_net(
        Batch(zeros, positions, rows, tables), StateBatch(zeros, zeros, store_indices.int())
    )
    return harness.measure_seconds(lambda: ops.apply_delta_net(projected, weights, memory, plan), graph_ms=5)
