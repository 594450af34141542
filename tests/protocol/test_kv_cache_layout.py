"""How layers are grouped, and which tensors they share."""

import pytest

from pagetide.protocol.kv_cache import RecurrentStateSpec, plan_kv_cache_layout
from tests.support.scheduler import PAGE_FORMAT, create_spec

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("windows", "num_groups", "num_tensors"),
    [
        ([None] * 32, 1, 32),
        ([8, None] * 12, 2, 12),
        ([None] * 21 + [8] * 7, 4, 7),
        ([None] * 27 + [8], 10, 3),
        ([8] * 50 + [None] * 10, 6, 10),
    ],
)
def test_groups_share_tensors_and_no_two_layers_share_a_slot(windows, num_groups, num_tensors):
    specs = [create_spec(window) for window in windows]
    layout = plan_kv_cache_layout(specs, 16)
    assert (len(layout.group_specs), layout.num_tensors) == (num_groups, num_tensors)
    assert len(set(layout.layer_cache_indices)) == len(windows)
    assert [layout.group_specs[index.group_index] for index in layout.layer_cache_indices] == specs
    assert layout.block_bytes == 16 * PAGE_FORMAT.bytes_per_token


@pytest.mark.parametrize(
    ("factors", "block_sizes"), [((1, 2), [16, 32]), ((2, 1), [32, 16]), ((2, 3), [32, 48])]
)
def test_layers_with_fewer_bytes_per_token_get_larger_blocks_of_the_same_tensor(factors, block_sizes):
    layout = plan_kv_cache_layout([create_spec(8, factors[0]), create_spec(None, factors[1])], 16)
    assert layout.num_tensors == 1
    assert [spec.get_block_size(layout.block_bytes) for spec in layout.group_specs] == block_sizes


def test_states_are_paged_over_blocks_and_add_no_padding_to_full_attention():
    state = RecurrentStateSpec(int(65.5 * 16 * PAGE_FORMAT.bytes_per_token))
    layout = plan_kv_cache_layout([state, state, state, create_spec(None)] * 10, 16)
    assert (layout.num_tensors, layout.count_columns(100)) == (10, [66, 66, 66, 7])
    assert layout.count_peak_blocks(100, 100) == 2 * 198 + 7
