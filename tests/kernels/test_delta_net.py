"""Gated DeltaNet. The layout of a state is opaque, so a stored state is checked by a later step's output."""

from typing import NamedTuple

import pytest
import torch

from pagetide_kernels import NO_STATE, Batch, DeltaNetShape, DeltaNetWeights, StateBatch
from tests.kernels.compare import (
    assert_rows_close,
    cast_to_linear_output,
    copy_to_device,
    create_reference,
    ignore_nan_warnings,
    requires_gpu,
)

SMALL = DeltaNetShape(num_key_heads=1, num_value_heads=2, key_dim=16, value_dim=32, conv_size=4)
NUM_TABLE_ROWS, STATES_PER_ROW = 4, 3
PADDING_ROW = -1


class Chunk(NamedTuple):
    """One sequence's tokens in one step."""

    table_row: int
    num_tokens: int
    load_index: int = NO_STATE
    store_indices: dict[int, int] | None = None  # by token. Default: state 0 after the last token
    is_repeated: bool = False


class DeltaNetCase:
    """States are paged over shuffled blocks, which hold NaN until they are written."""

    def __init__(self, shape=SMALL, block_bytes=3072):
        self.block_bytes, self.blocks_per_state = block_bytes, -(-shape.state_bytes // block_bytes)
        num_blocks = NUM_TABLE_ROWS * STATES_PER_ROW * self.blocks_per_state
        self.tables = torch.randperm(num_blocks).int().view(NUM_TABLE_ROWS, -1)
        num_heads = shape.num_value_heads
        self.weights = DeltaNetWeights(
            shape,
            conv_weight=torch.randn(shape.conv_size, shape.num_conv_channels) / 2,
            decay_rates=torch.logspace(-2, 0, num_heads),
            dt_bias=torch.randn(num_heads),
            norm_weight=0.5 + torch.rand(shape.value_dim),
            eps=1e-3,
        )
        self.width = shape.num_conv_channels + num_heads * (shape.value_dim + 2)

    def create_batches(self, chunks):
        tokens = []
        for row, num_tokens, load_index, store_indices, is_repeated in chunks:
            stores = {num_tokens - 1: 0} if store_indices is None else store_indices
            for token in range(num_tokens):
                position = 0 if row == PADDING_ROW else token + (load_index != NO_STATE) * 7
                # Only a sequence's first token has a meaningful load index and repeat flag.
                load = (load_index, is_repeated) if token == 0 else (STATES_PER_ROW - 1, True)
                tokens.append((position, row, *load, stores.get(token, NO_STATE)))
        positions, rows, *state_columns = torch.tensor(tokens).int().T.contiguous()
        return Batch(torch.zeros_like(rows), positions, rows, self.tables), StateBatch(*state_columns)

    def create_inputs(self, steps):
        return [torch.randn(sum(chunk.num_tokens for chunk in chunks), self.width) for chunks in steps]

    def compute_outputs(self, kernels, steps, inputs):
        memory = kernels.memory.allocate_blocks(self.tables.numel(), self.block_bytes).fill_(0xFF)
        ops, weights, outputs = kernels.delta_net, copy_to_device(kernels, self.weights), []
        for chunks, projected in zip(steps, inputs, strict=True):
            plan = ops.plan_delta_net(*(copy_to_device(kernels, x) for x in self.create_batches(chunks)))
            outputs.append(
                ops.apply_delta_net(cast_to_linear_output(kernels, projected), weights, memory, plan)
            )
        return torch.cat(outputs).cpu()

    def compute_both_outputs(self, kernels, steps, inputs=None):
        inputs = inputs or self.create_inputs(steps)
        return [self.compute_outputs(each, steps, inputs) for each in (kernels, create_reference(kernels))]

    def assert_matches_reference(self, kernels, steps, inputs=None):
        actual, expected = self.compute_both_outputs(kernels, steps, inputs)
        assert actual.dtype == kernels.dtype
        assert_rows_close(actual, expected, kernels.dtype)


@pytest.mark.parametrize(
    ("shape", "block_bytes"),
    [
        (SMALL, 1024),
        (DeltaNetShape(2, 6, 32, 16, 2), 65536),
        (DeltaNetShape(2, 2, 128, 128, 4), 7168),
        (DeltaNetShape(1, 1, 256, 256, 3), 5120),
    ],
)
def test_delta_net_updates_states_in_place(kernels, shape, block_bytes):
    # Row 0's first chunk is shorter than the convolution.
    steps = [[Chunk(2, 6), Chunk(0, 1)], [Chunk(0, 2, 0), Chunk(2, 1, 0)], [Chunk(2, 1, 0), Chunk(0, 1, 0)]]
    DeltaNetCase(shape, block_bytes).assert_matches_reference(kernels, steps)


def test_delta_net_handles_long_prefill_batched_with_decode(kernels):
    steps = [[Chunk(1, 3)], [Chunk(1, 1, 0), Chunk(3, 70)], [Chunk(3, 35, 0), Chunk(1, 1, 0)]]
    DeltaNetCase().assert_matches_reference(kernels, steps)


def test_delta_net_stores_several_states_in_one_chunk(kernels):
    # The second step overwrites the state that it loads with its first token.
    steps = [[Chunk(1, 5)], [Chunk(1, 20, 0, {0: 0, 15: 2, 19: 1})]]
    steps += [[Chunk(1, 2, index, {})] for index in range(3)]
    DeltaNetCase().assert_matches_reference(kernels, steps)


def test_delta_net_shares_loaded_state_between_sequences(kernels):
    case = DeltaNetCase()
    case.tables[1:, : case.blocks_per_state] = case.tables[0, : case.blocks_per_state]
    forks = [Chunk(row, row, 0, {row - 1: 1}) for row in (1, 2, 3)]
    steps = [[Chunk(0, 5)], forks, [Chunk(0, 1, 0), *(Chunk(row, 1, 1, {}) for row in (1, 2, 3))]]
    case.assert_matches_reference(kernels, steps)


@pytest.mark.parametrize("num_tokens", [1, 2, 18])
def test_delta_net_skips_update_for_repeated_token(kernels, num_tokens):
    repeated = Chunk(0, num_tokens, 0, {0: 2} | {num_tokens - 1: 1}, is_repeated=True)
    steps = [[Chunk(0, 5)], [repeated, Chunk(1, 2)], [Chunk(0, 2, 1, {})]]
    if num_tokens > 1:
        steps.append([Chunk(0, 1, 2, {})])
    DeltaNetCase().assert_matches_reference(kernels, steps)


def test_delta_net_excludes_draft_tokens_from_stored_state(kernels):
    steps = [[Chunk(0, 5), Chunk(1, 3)], [Chunk(0, 4, 0, {0: 0}), Chunk(1, 5, 0, {2: 0})]]
    DeltaNetCase().assert_matches_reference(kernels, [*steps, [Chunk(0, 1, 0), Chunk(1, 1, 0)]])


@ignore_nan_warnings
def test_delta_net_handles_saturated_gates(kernels):
    case, steps = DeltaNetCase(), [[Chunk(0, 40)], [Chunk(0, 1, 0)]]
    inputs = case.create_inputs(steps)
    inputs[0][:, -4:] = torch.tensor([[100.0, 9.0, -100.0, 150.0], [-100.0, 3.0, 30.0, -20.0]]).repeat(20, 1)
    case.assert_matches_reference(kernels, steps, inputs)


@ignore_nan_warnings
def test_delta_net_confines_nan_to_its_sequence(kernels):
    case, steps = DeltaNetCase(), [[Chunk(0, 2), Chunk(1, 3), Chunk(2, 2)], [Chunk(1, 1, 0), Chunk(2, 1, 0)]]
    inputs = case.create_inputs(steps)
    inputs[0][2] = torch.nan
    actual, expected = case.compute_both_outputs(kernels, steps, inputs)
    assert actual[[2, 3, 4, 7]].isnan().all()
    assert_rows_close(actual[[0, 1, 5, 6, 8]], expected[[0, 1, 5, 6, 8]], kernels.dtype)


def test_delta_net_ignores_padding_tokens(triton_kernels):
    # The padding's state indices are left over from an earlier step. Index -1 must not wrap to the last row.
    padding, last_row = Chunk(PADDING_ROW, 2, 0), NUM_TABLE_ROWS - 1
    steps = [[Chunk(last_row, 3), padding], [padding], [Chunk(last_row, 1, 0)]]
    actual, expected = DeltaNetCase().compute_both_outputs(triton_kernels, steps)
    assert actual.isfinite().all()
    assert_rows_close(actual[[0, 1, 2, 7]], expected[[0, 1, 2, 7]], triton_kernels.dtype)


@requires_gpu
@pytest.mark.parametrize("num_value_heads", [16, 32, 48])
def test_delta_net_handles_qwen3_5_shapes(triton_kernels, num_value_heads):
    steps = [
        [Chunk(0, 200, NO_STATE, {127: 1, 199: 0}), Chunk(1, 5), Chunk(2, 64)],
        [Chunk(1, 1, 0), Chunk(2, 4, 0, {0: 0}), Chunk(0, 65, 1, is_repeated=True)],
        [Chunk(row, 1, 0) for row in range(3)],
    ]
    case = DeltaNetCase(DeltaNetShape(16, num_value_heads, 128, 128, 4), 32768)
    case.assert_matches_reference(triton_kernels, steps)
