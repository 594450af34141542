"""What the engine computes, at a real model's width. Two layers keep rounding from accumulating."""

import pytest
import torch

from benchmarks.gpu import harness
from benchmarks.gpu.harness import DEVICE, select_by_mode
from pagetide.protocol.engine import TokenParams
from pagetide_kernels.reference import ReferenceKernels
from pagetide_kernels.triton import TritonKernels
from tests.gpu.helpers import PRECISIONS, assert_graphs_match_eager_launches
from tests.support.engine import create_greedy_params, create_random_prompts, generate, get_token_ids

OUTPUT_TOKENS = select_by_mode(40, dry_run=3)
AMPLE_BLOCKS = select_by_mode(4096, dry_run=8)
# Enough to start several sequences, and too few to finish them.
SCARCE_BLOCKS = select_by_mode(200, dry_run=3)


@pytest.fixture(scope="module")
def directory(model, tmp_path_factory):
    layers = {"num_hidden_layers": select_by_mode(2, dry_run=1)}
    return harness.write_config(tmp_path_factory.mktemp("model"), model | layers)


@pytest.fixture(scope="module")
def prompts(model):
    """Short ones, and a group with a prefix long enough to be read once for all."""
    lengths = select_by_mode([2048, 1, 15, 16, 17, 700, *range(20, 60)], dry_run=[0, 15, 15])
    prefix, *suffixes = create_random_prompts(model["vocab_size"], *lengths)
    return suffixes + [prefix + each for each in suffixes[: select_by_mode(8, dry_run=0)]]


@pytest.fixture(scope="module")
def params(prompts):
    sampled = TokenParams(max_tokens=OUTPUT_TOKENS, top_k=40, top_p=0.9, repetition_penalty=1.3, seed=3)
    return [sampled if index % 2 else create_greedy_params(OUTPUT_TOKENS) for index in range(len(prompts))]


def create_reference_engine(directory, **options):
    engine = harness.create_engine(
        directory, ReferenceKernels(DEVICE, torch.float32), num_gpu_blocks_override=AMPLE_BLOCKS, **options
    )
    engine.overlaps_steps = False
    return engine


@pytest.fixture(scope="module")
def reference(directory):
    return create_reference_engine(directory)


@pytest.fixture(scope="module")
def expected(reference, prompts, params):
    return get_token_ids(generate(reference, prompts, params))


@pytest.mark.parametrize("blocks", [AMPLE_BLOCKS, SCARCE_BLOCKS], ids=["ample blocks", "preempting"])
def test_overlapped_float32_output_equals_the_reference(directory, prompts, params, expected, blocks):
    engine = harness.create_engine(
        directory, TritonKernels(DEVICE, torch.float32), num_gpu_blocks_override=blocks
    )
    assert engine.overlaps_steps
    assert get_token_ids(generate(engine, prompts, params)) == expected
    assert (engine.get_stats().num_preemptions > 0) == (blocks == SCARCE_BLOCKS)
    assert engine.get_stats().kv_cache_usage == 0


@pytest.mark.parametrize(("precision", "max_logit_gap"), [("unquantized", 0.25), ("int8", 0.4), ("fp8", 0.7)])
def test_low_precision_greedy_tokens_are_near_ties_with_the_reference(
    directory, prompts, reference, precision, max_logit_gap
):
    engine = harness.create_engine(directory, num_gpu_blocks_override=AMPLE_BLOCKS, **PRECISIONS[precision])
    outputs = get_token_ids(generate(engine, prompts, create_greedy_params(OUTPUT_TOKENS)))
    texts = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
    if precision == "fp8":  # it reads tensors in another order, and so gets other random weights
        reference = create_reference_engine(directory, **PRECISIONS[precision])
    rescored = generate(reference, texts, create_greedy_params(1, prompt_logprobs=1))
    entries = [entry for each in rescored for entry in each.prompt_logprobs[-OUTPUT_TOKENS:]]
    # Logits have a spread of 1, so a token picked at random is about 4 behind.
    assert max(entry.top_logprobs[0] - entry.logprob for entry in entries) < max_logit_gap


def test_cuda_graphs_agree_with_eager_launches_at_every_size_in_any_order(directory):
    # Padding changes the matrix products' shapes, and so their rounding.
    assert_graphs_match_eager_launches(directory, tolerance=0.03, pads_eager_steps=False)


def test_sliding_window_output_equals_the_reference_while_its_blocks_are_reused(
    model, tmp_path, prompts, params
):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    window = {"use_sliding_window": True, "sliding_window": select_by_mode(100, dry_run=8)}
    directory = harness.write_config(tmp_path, model | layers | window)
    actual, expected = (
        get_token_ids(
            generate(
                harness.create_engine(
                    directory, backend(DEVICE, torch.float32), num_gpu_blocks_override=blocks
                ),
                prompts,
                params,
            )
        )
        for backend, blocks in [(TritonKernels, SCARCE_BLOCKS), (ReferenceKernels, AMPLE_BLOCKS)]
    )
    assert actual == expected
