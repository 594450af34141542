"""One attention step on a fragmented KV cache."""

import random
from typing import NamedTuple

import torch

from pagetide_kernels import AttentionParams, Batch, HeadTransform
from tests.kernels.compare import assert_rows_close, cast_to_linear_output, copy_to_device, create_reference

NUM_UNUSED_ROWS = 2
INVALID_BLOCK_ID = 2**30


class Sequence(NamedTuple):
    num_cached: int
    num_new: int = 1
    parent: int | None = None  # an earlier sequence, whose first blocks this one shares
    num_shared: int = 0  # tokens, rounded down to whole blocks


def create_batch(ranges, tables):
    """Create a batch from each sequence's (table row, first position, end position)."""
    positions = torch.cat([torch.arange(start, end) for _, start, end in ranges]).int()
    rows = torch.cat([torch.full([end - start], row) for row, start, end in ranges]).int()
    return Batch(torch.zeros_like(positions), positions, rows, tables)


class AttentionCase:
    """Table rows and blocks are shuffled, unwritten slots hold NaN, and unused table entries are invalid."""

    def __init__(self, shape, block_size, sequences, qk_norm_weights=None, first_block=0, table_rows=None):
        self.shape, self.block_size, self.first_block = shape, block_size, first_block
        self.transform, self.params = HeadTransform(qk_norm_weights), AttentionParams(shape.head_dim**-0.5)
        rng = random.Random(0)
        lengths = [-(-(sequence.num_cached + sequence.num_new) // block_size) for sequence in sequences]
        num_used_blocks = 1 + sum(lengths) - sum(sequence.num_shared // block_size for sequence in sequences)
        self.num_blocks = first_block + num_used_blocks
        blocks = rng.sample(range(first_block, self.num_blocks), num_used_blocks)

        rows = table_rows or rng.sample(range(len(sequences) + NUM_UNUSED_ROWS), len(sequences))
        invalid_entries = torch.tensor([blocks.pop(), -1, INVALID_BLOCK_ID]).int()
        tables = invalid_entries[torch.randint(3, (len(sequences) + NUM_UNUSED_ROWS, max(lengths) + 3))]
        past, step = [], []
        for row, length, sequence in zip(rows, lengths, sequences, strict=True):
            shared_blocks = tables[rows[sequence.parent or 0], : sequence.num_shared // block_size].tolist()
            tables[row, :length] = torch.tensor(
                shared_blocks + [blocks.pop() for _ in range(length - len(shared_blocks))]
            )
            past.append((row, len(shared_blocks) * block_size, sequence.num_cached))
            step.append((row, sequence.num_cached, sequence.num_cached + sequence.num_new))
        self.past, self.step = create_batch(past, tables), create_batch(step, tables)
        self.past_qkv, self.step_qkv = self.create_random_qkv(self.past), self.create_random_qkv(self.step)
        self.max_positions = num_used_blocks * block_size
        self.set_rotary_dim(shape.head_dim)

    def get_ops(self, kernels):
        return kernels.attention

    def fill_unwritten_memory(self, memory):
        memory.fill_(0xFF)  # NaN in every dtype, also where a backend pads its heads

    def set_rotary_dim(self, rotary_dim):
        angles = 7 * torch.rand(self.max_positions, rotary_dim // 2)
        self.cos_sin_cache = torch.cat([angles.cos(), angles.sin()], 1) if rotary_dim else None

    def create_random_qkv(self, batch):
        heads, kv_heads, head_dim = self.shape
        return torch.randn(len(batch.positions), (heads + 2 * kv_heads) * head_dim)

    def apply_rope_and_cache(self, kernels, cache, batch, qkv):
        """`qkv` in float32 is cast to the dtype of a linear layer's output."""
        qkv = cast_to_linear_output(kernels, qkv) if qkv.dtype == torch.float32 else qkv.to(kernels.device)
        transform = copy_to_device(kernels, self.transform._replace(cos_sin_cache=self.cos_sin_cache))
        return self.get_ops(kernels).apply_rope_and_cache(
            qkv, copy_to_device(kernels, batch), cache, transform
        )

    def compute_attention(self, kernels, queries, cache, plan, window=None):
        params = copy_to_device(kernels, self.params._replace(window=window))
        return self.get_ops(kernels).compute_attention(queries, cache, plan, params)

    def create_cache(self, kernels):
        block_bytes = self.block_size * self.get_ops(kernels).get_bytes_per_token(self.shape)
        memory = kernels.memory.allocate_blocks(self.num_blocks, block_bytes)
        self.fill_unwritten_memory(memory[self.first_block :])
        cache = self.get_ops(kernels).view_cache(memory, self.shape)
        if len(self.past_qkv):
            self.apply_rope_and_cache(kernels, cache, self.past, self.past_qkv)
        return cache

    def compute_outputs(self, kernels, windows=(None,)):
        """Return the step's queries, then its attention output for each window, all from one plan."""
        cache = self.create_cache(kernels)
        queries = self.apply_rope_and_cache(kernels, cache, self.step, self.step_qkv)
        plan = self.get_ops(kernels).plan_attention(copy_to_device(kernels, self.step), cache)
        return [queries, *(self.compute_attention(kernels, queries, cache, plan, each) for each in windows)]

    def assert_ignores_stale_blocks(self, kernels, window, stale_entries):
        """Fill the blocks that no window covers with NaN. Stale entries are "kept", "equal" or "random"."""
        _, expected = self.compute_outputs(create_reference(kernels), [window])
        tables = self.step.block_tables.clone()
        is_stale, live_blocks = torch.zeros_like(tables, dtype=torch.bool), set()
        for row in self.step.table_rows.unique():
            positions = self.step.positions[self.step.table_rows == row].tolist()
            first_live = max(0, positions[0] + 1 - window) // self.block_size
            is_stale[row, :first_live] = True
            live_blocks.update(tables[row, first_live : positions[-1] // self.block_size + 1].tolist())
        free_blocks = torch.tensor(sorted(set(range(self.num_blocks)) - live_blocks)).int()
        if stale_entries != "kept":
            choices = 1 if stale_entries == "equal" else len(free_blocks)
            tables[is_stale] = free_blocks[torch.randint(choices, (int(is_stale.sum()),))]

        cache = self.create_cache(kernels)
        nan_batch = create_batch([(0, 0, len(free_blocks) * self.block_size)], free_blocks[None])
        self.apply_rope_and_cache(kernels, cache, nan_batch, self.create_random_qkv(nan_batch) * torch.nan)
        batch = self.step._replace(block_tables=tables)
        queries = self.apply_rope_and_cache(kernels, cache, batch, self.step_qkv)
        plan = self.get_ops(kernels).plan_attention(copy_to_device(kernels, batch), cache)
        actual = self.compute_attention(kernels, queries, cache, plan, window)
        assert_rows_close(actual, expected, kernels.dtype)

    def assert_matches_reference(self, kernels, windows=(None,)):
        results = zip(
            self.compute_outputs(kernels, windows),
            self.compute_outputs(create_reference(kernels), windows),
            strict=True,
        )
        for actual, expected in results:
            assert_rows_close(actual, expected, kernels.dtype)


class Fp8AttentionCase(AttentionCase):
    """RoPE is exact in every dtype, since its rounding errors could change how a key rounds to FP8."""

    def __init__(self, shape, block_size, sequences, key_scale=0.0371, value_scale=0.0193, **options):
        super().__init__(shape, block_size, sequences, **options)
        self.transform = self.transform._replace(key_scale=key_scale, value_scale=value_scale)
        self.params = self.params._replace(scale=self.params.scale * key_scale, value_scale=value_scale)

    def get_ops(self, kernels):
        return kernels.fp8_attention

    def fill_unwritten_memory(self, memory):
        memory.random_(256)  # a backend chooses which bytes are NaN

    def set_rotary_dim(self, rotary_dim):
        super().set_rotary_dim(rotary_dim)
        if rotary_dim:
            self.cos_sin_cache = (4 * self.cos_sin_cache).round() / 4

    def create_random_qkv(self, batch):
        return (16 * super().create_random_qkv(batch)).round() / 16
