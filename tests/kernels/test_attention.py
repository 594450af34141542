"""RoPE, the cache write and attention, which can only be observed together."""

import os
import random

import pytest
import torch

from pagetide_kernels import AttentionParams, AttentionShape, HeadTransform
from tests.kernels.attention_case import AttentionCase, Fp8AttentionCase, Sequence
from tests.kernels.compare import (
    assert_rows_close,
    copy_to_device,
    create_reference,
    ignore_nan_warnings,
    requires_gpu,
)
from tests.kernels.conftest import CPU_BACKENDS, HAS_GPU, TRITON_BACKENDS

SMALL = AttentionShape(num_heads=3, num_kv_heads=1, head_dim=64)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"),
    [(9, 3, 64, 16), (2, 2, 80, 48), (7, 1, 96, 32), (8, 2, 128, 16), (24, 1, 64, 32), (4, 2, 16, 16)],
)
def test_attention_handles_mixed_prefill_and_decode(kernels, heads, kv_heads, head_dim, block_size):
    sequences = [Sequence(70), Sequence(0, 21), Sequence(0), Sequence(45, 3), Sequence(59, 8)]
    AttentionCase(AttentionShape(heads, kv_heads, head_dim), block_size, sequences).assert_matches_reference(
        kernels
    )


@pytest.mark.parametrize("block_size", [16, 32, 48])
def test_attention_handles_contexts_ending_at_block_boundary(kernels, block_size):
    ends = [block_size - 1, block_size, block_size + 1]
    sequences = [Sequence(end - num_new, num_new) for end in ends for num_new in (1, 7)]
    AttentionCase(SMALL, block_size, sequences).assert_matches_reference(kernels)


def test_attention_handles_multi_tile_prefill(kernels):
    AttentionCase(SMALL, 16, [Sequence(0, 131)]).assert_matches_reference(kernels)


def test_attention_handles_single_token_batch(kernels):
    AttentionCase(SMALL, 16, [Sequence(300)]).assert_matches_reference(kernels)


def test_attention_splits_long_contexts_batched_with_prefill(kernels):
    AttentionCase(
        SMALL, 16, [Sequence(0, 9), Sequence(2300), Sequence(5), Sequence(1100, 12)]
    ).assert_matches_reference(kernels)


def test_plan_supports_different_windows(kernels):
    sequences = [Sequence(400), Sequence(3), Sequence(90, 50)]
    AttentionCase(SMALL, 16, sequences).assert_matches_reference(kernels, windows=[1, 17, 130, None, 2**40])


def test_plan_is_reusable_with_more_work_items_than_programs(kernels):
    sequences = [Sequence(9), Sequence(3), Sequence(0, 20)]
    AttentionCase(AttentionShape(5, 5, 16), 16, sequences).assert_matches_reference(
        kernels, windows=[None, 2]
    )


def test_attention_handles_shared_prefixes(kernels):
    members = [Sequence(1060 + 5 * i, 1 + i % 2, parent=0, num_shared=1056) for i in range(8)]
    partial_member = Sequence(500, parent=0, num_shared=480)
    prefill = Sequence(300, 9, parent=0, num_shared=288)
    sequences = [Sequence(1056), *members[:3], Sequence(40), partial_member, prefill, *members[3:]]
    AttentionCase(SMALL, 48, sequences).assert_matches_reference(kernels, windows=[None, 30])


EACH_BACKEND = ["reference-float32", "cpu-bfloat16", "triton-float16"]


@pytest.mark.parametrize("kernels", EACH_BACKEND, indirect=True)
@pytest.mark.parametrize(("block_size", "window"), [(16, 1), (16, 300), (48, 21)])
def test_attention_ignores_stale_blocks(kernels, block_size, window):
    # Windows that start at, before and after a block boundary, and a prefill of two tiles.
    sequences = [Sequence(335 + window + offset) for offset in (-1, 0, 1)] + [Sequence(3), Sequence(390, 50)]
    AttentionCase(SMALL, block_size, sequences).assert_ignores_stale_blocks(kernels, window, "random")


@pytest.mark.parametrize("kernels", EACH_BACKEND, indirect=True)
@pytest.mark.parametrize("stale_entries", ["kept", "equal", "random"])
def test_attention_ignores_stale_blocks_in_shared_prefix(kernels, stale_entries):
    # Blocks between the short and the long sequences' windows are free. Row 0 leads the prefix group.
    short = [
        Sequence(num_cached, num_new, parent=0, num_shared=256)
        for num_cached, num_new in [(260, 1), (299, 2), (400, 1)]
    ]
    long = [Sequence(2000 + 70 * i, parent=0, num_shared=2000) for i in range(4)]
    case = AttentionCase(AttentionShape(2, 1, 16), 16, [Sequence(2100), *long, *short], table_rows=range(8))
    case.assert_ignores_stale_blocks(kernels, 300, stale_entries)


@pytest.mark.parametrize("kernels", ["cpu-bfloat16"], indirect=True)  # a GPU computes every row
def test_limit_output_rows_skips_later_rows(kernels):
    case = AttentionCase(SMALL, 16, [Sequence(300), Sequence(5, 3), Sequence(20, 40)])
    cache, num_output_rows = case.create_cache(kernels), torch.zeros(1, dtype=torch.int64)
    queries = case.apply_rope_and_cache(kernels, cache, case.step, case.step_qkv)

    def run(_):
        plan = kernels.attention.limit_output_rows(
            kernels.attention.plan_attention(case.step, cache), cache, num_output_rows
        )
        return kernels.attention.compute_attention(queries, cache, plan, case.params)

    replay = kernels.capture.capture_forward(run, 44)
    (_, expected) = case.compute_outputs(create_reference(kernels))
    for row_count in 4, 44, 1:
        num_output_rows[0] = row_count
        replay(44).zero_()
        actual = replay(44)
        assert_rows_close(actual[:row_count], expected[:row_count], kernels.dtype)
        assert not actual[row_count:].any()


def test_qk_norm_precedes_rope(kernels):
    qk_norm_weights = 0.5 + torch.rand(2, 80)
    AttentionCase(
        AttentionShape(4, 2, 80), 16, [Sequence(20), Sequence(3, 10)], qk_norm_weights
    ).assert_matches_reference(kernels)


@pytest.mark.parametrize("rotary_dim", [0, 8, 32, 40])
def test_rope_rotates_only_rotary_dim(kernels, rotary_dim):
    case = AttentionCase(AttentionShape(4, 2, 80), 16, [Sequence(20), Sequence(3, 10)])
    case.set_rotary_dim(rotary_dim)
    case.assert_matches_reference(kernels)


def test_transform_normalizes_values_and_scales_queries(kernels):
    case = AttentionCase(AttentionShape(4, 2, 32), 16, [Sequence(20), Sequence(3, 10)])
    query_scales = 0.5 + torch.rand(case.max_positions)
    case.transform = HeadTransform(0.5 + torch.rand(2, 32), True, eps=0.5, query_scales=query_scales)
    case.assert_matches_reference(kernels)


def test_rope_accepts_qkv_in_backend_dtype(kernels):
    case = AttentionCase(SMALL, 16, [Sequence(20), Sequence(3, 10)])
    case.step_qkv = case.step_qkv.to(kernels.dtype)
    case.assert_matches_reference(kernels)


def test_queries_without_keys_leave_cache_unchanged(kernels):
    case = AttentionCase(AttentionShape(4, 2, 32), 16, [Sequence(20), Sequence(3, 10)], torch.rand(2, 32))
    shared_layer_queries, results = torch.randn(11, 4 * 32), []
    for backend in kernels, create_reference(kernels):
        cache = case.create_cache(backend)
        case.apply_rope_and_cache(backend, cache, case.step, case.step_qkv)
        queries = case.apply_rope_and_cache(backend, cache, case.step, shared_layer_queries)
        plan = backend.attention.plan_attention(copy_to_device(backend, case.step), cache)
        results.append(case.compute_attention(backend, queries, cache, plan))
    assert_rows_close(*results, kernels.dtype)


# The first sink dominates every softmax, the second only short ones, and the last none.
SINKS = torch.tensor([8.0, 2.0, -200.0])
PARAMS = {
    "scale": AttentionParams(0.05),
    "softcap": AttentionParams(0.25, softcap=1.5),
    "large softcap": AttentionParams(0.125, softcap=50.0),
    "sinks": AttentionParams(0.125, sinks=SINKS),
}


@pytest.mark.parametrize("params", PARAMS.values(), ids=PARAMS)
def test_attention_applies_params(kernels, params):
    case = AttentionCase(SMALL, 16, [Sequence(150), Sequence(0, 21), Sequence(3)])
    case.params = params
    case.assert_matches_reference(kernels, windows=[None, 5])


@pytest.mark.parametrize("num_members", [0, 4], ids=["KV splits", "shared prefix"])
def test_attention_adds_sinks_once_to_partial_results(kernels, num_members):
    members = [Sequence(1060 + 5 * i, parent=0, num_shared=1056) for i in range(num_members)]
    case = AttentionCase(SMALL, 48, [Sequence(1100), *members])
    case.params = PARAMS["sinks"]
    case.assert_matches_reference(kernels, windows=[None, 30])


@pytest.mark.parametrize("head_dim", [256, 512])
def test_attention_handles_wide_heads(kernels, head_dim):
    case = AttentionCase(AttentionShape(8, 1, head_dim), 16, [Sequence(270), Sequence(5, 7)])
    case.assert_matches_reference(kernels)


@requires_gpu
@pytest.mark.parametrize(
    ("shape", "rotary_dim", "has_sinks"),
    [
        pytest.param(AttentionShape(32, 4, 128), 128, False, id="Qwen3-30B-A3B"),
        pytest.param(AttentionShape(16, 2, 256), 64, False, id="Qwen3.5"),
        pytest.param(AttentionShape(16, 8, 256), 256, False, id="Gemma 4 local"),
        pytest.param(AttentionShape(16, 2, 512), 512, False, id="Gemma 4 global"),
        pytest.param(AttentionShape(64, 8, 64), 64, True, id="gpt-oss"),
    ],
)
def test_attention_handles_published_shapes(kernels, shape, rotary_dim, has_sinks):
    sequences = [Sequence(3000), Sequence(70), Sequence(500, 3), Sequence(0, 300), Sequence(900, 130)]
    case = AttentionCase(shape, 16, sequences, 0.5 + torch.rand(2, shape.head_dim))
    case.set_rotary_dim(rotary_dim)
    case.params = case.params._replace(sinks=3 * torch.randn(shape.num_heads) if has_sinks else None)
    case.assert_matches_reference(kernels, windows=[None, 128])


def test_softmax_handles_scores_that_overflow_exp(kernels):
    case = AttentionCase(SMALL, 16, [Sequence(300), Sequence(140, 9)])
    case.cos_sin_cache = torch.cat([torch.ones(400, 32), torch.zeros(400, 32)], 1).repeat(2, 1)
    # Every head's first dimension adds 128 to the scores of one sequence, and subtracts it from the other's.
    case.past_qkv[:, ::64] = case.step_qkv[:, ::64] = 32
    case.step_qkv[0, : 3 * 64 : 64] = -32
    case.assert_matches_reference(kernels)


def test_softmax_rescales_slowly_increasing_scores(kernels):
    case = AttentionCase(SMALL, 16, [Sequence(700, 2)])
    case.cos_sin_cache = torch.cat([torch.ones(800, 32), torch.zeros(800, 32)], 1)
    # Queries read only the keys' first dimension: scores rise by 3 over 500 keys, then to 100.
    case.step_qkv[:, : 3 * 64] = 0
    case.step_qkv[:, : 3 * 64 : 64] = 8
    case.past_qkv[:, 3 * 64] = torch.cat([torch.linspace(0, 3, 500), torch.linspace(3, 100, 200)]).round()
    case.assert_matches_reference(kernels)


@pytest.mark.parametrize("seed", range(3))
def test_attention_handles_random_batches(kernels, seed):
    rng = random.Random(seed)
    shape = AttentionShape(rng.choice([1, 2, 5, 8]), 1, rng.choice([64, 80, 96, 128]))
    sequences = [Sequence(rng.randrange(150), rng.choice([1, 1, 2, 6, 30])) for _ in range(5)]
    AttentionCase(shape, rng.choice([16, 32, 48]), sequences).assert_matches_reference(
        kernels, windows=[rng.choice([None, 40])]
    )


# Apart from the query loads and output stores, the FP8 code is the same in every dtype.
with_fp8_backends = pytest.mark.parametrize(
    "kernels",
    CPU_BACKENDS + TRITON_BACKENDS
    if HAS_GPU or os.environ.get("PAGETIDE_ALL_VARIANTS")
    else ["cpu-bfloat16", "triton-float16"],
    indirect=True,
)


@with_fp8_backends
def test_fp8_cache_takes_one_byte_for_each_element(kernels):
    assert kernels.fp8_attention.get_bytes_per_token(AttentionShape(8, 2, 128)) == 2 * 2 * 128


@with_fp8_backends
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"), [(9, 3, 64, 16), (2, 2, 80, 48), (7, 1, 256, 32)]
)
def test_fp8_attention_handles_mixed_prefill_and_decode(kernels, heads, kv_heads, head_dim, block_size):
    sequences = [Sequence(140), Sequence(0, 21), Sequence(0), Sequence(45, 2), Sequence(59, 11)]
    case = Fp8AttentionCase(AttentionShape(heads, kv_heads, head_dim), block_size, sequences)
    case.assert_matches_reference(kernels)


@with_fp8_backends
@pytest.mark.parametrize("scale", [1.0, 0.00193, 171.3], ids=["unscaled", "saturated", "subnormal"])
def test_fp8_attention_applies_scales(kernels, scale):
    case = Fp8AttentionCase(SMALL, 16, [Sequence(20), Sequence(3, 10)], scale, 2 * scale)
    case.assert_matches_reference(kernels)


@with_fp8_backends
@ignore_nan_warnings
def test_fp8_cache_rounds_to_nearest_even_saturates_and_keeps_nan(kernels):
    # Every bfloat16 from 2**-12 to 1024, which includes each tie. A sequence of one token outputs its value.
    magnitudes = torch.arange(115 << 7, 137 << 7).short().view(torch.bfloat16).float()
    magnitudes[:4] = torch.tensor([0, torch.inf, torch.nan, 60000])
    values = torch.cat([magnitudes, -magnitudes]).view(-1, 512)
    case = Fp8AttentionCase(AttentionShape(1, 1, 512), 16, [Sequence(0)] * len(values), 1.0, 1.0)
    case.step_qkv[:, -512:] = values
    _, actual = case.compute_outputs(kernels)
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0.01, atol=0, equal_nan=True)


@with_fp8_backends
@pytest.mark.parametrize("num_members", [0, 4], ids=["KV splits", "shared prefix"])
def test_fp8_attention_scales_partial_results_with_sinks_and_softcap(kernels, num_members):
    members = [Sequence(1060 + 5 * i, parent=0, num_shared=1056) for i in range(num_members)]
    case = Fp8AttentionCase(SMALL, 48, [Sequence(1100), *members])
    case.params = case.params._replace(softcap=2.5, sinks=SINKS)
    case.assert_matches_reference(kernels, windows=[None, 30])


@with_fp8_backends
@ignore_nan_warnings
def test_fp8_attention_ignores_stale_blocks(kernels):
    sequences = [Sequence(100 + offset) for offset in (-1, 0, 1)] + [Sequence(3), Sequence(90, 20)]
    Fp8AttentionCase(SMALL, 16, sequences).assert_ignores_stale_blocks(kernels, 21, "random")
