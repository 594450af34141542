"""Two layers of each MoE and hybrid family, at its published width and number of experts.

Several of these share the card, so each sets the size of its KV cache.
"""

from unittest import mock

import pytest
import torch

from benchmarks.gpu import harness, models
from benchmarks.gpu.harness import DEVICE, IS_DRY_RUN, select_by_mode
from pagetide.protocol.engine import TokenParams
from pagetide.worker import worker
from pagetide_kernels.reference import ReferenceKernels
from pagetide_kernels.triton import TritonKernels
from tests.gpu.helpers import (
    PRECISIONS,
    assert_graphs_match_eager_launches,
    record_compilations,
    record_synchronizations,
    unload_kernels,
)
from tests.support.engine import create_greedy_params, create_random_prompts, generate, get_token_ids

OUTPUT_TOKENS = select_by_mode(12, dry_run=2)
VOCAB_SIZE = models.LLAMA_8B["vocab_size"]  # no family's is smaller


@pytest.fixture(scope="module", params=models.FAMILIES)
def directory(request, tmp_path_factory):
    if not (IS_DRY_RUN or torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    model = models.FAMILIES[request.param] | models.TWO_LAYERS
    return harness.write_config(tmp_path_factory.mktemp("model"), model)


def create_engine(directory, kernels=None, **options):
    limits = select_by_mode({"kv_cache_memory_bytes": 2**31}, dry_run={"max_num_batched_tokens": 4})
    return harness.create_engine(
        directory, kernels, max_model_len=models.FAMILY_MAX_MODEL_LEN, **limits | options
    )


@pytest.mark.parametrize("precision", select_by_mode(["unquantized", "fp8"], dry_run=["unquantized"]))
def test_nothing_compiles_or_synchronizes_after_startup(directory, precision):
    unload_kernels()
    with record_compilations(compiled_at_start := []):
        engine = create_engine(directory, **PRECISIONS[precision])
    params = TokenParams(max_tokens=OUTPUT_TOKENS, top_p=0.9, logprobs=1, seed=0)
    # Steps of each MoE tile, replayed and eager, up to the largest.
    loads = select_by_mode([[1], [17], [100, 3], [600], [1500, 40], [8000, 500], [20] * 200], dry_run=[[2]])
    with record_compilations(compiled_later := []), record_synchronizations(synchronizations := []):
        outputs = [
            output
            for each in loads
            for output in generate(engine, create_random_prompts(VOCAB_SIZE, *each), params)
        ]
    assert {len(output.token_ids) for output in outputs} == {OUTPUT_TOKENS}
    assert all(-50 < entry.logprob <= 0 for output in outputs for entry in output.logprobs)
    expert_kernel = "_quantized_matmul_kernel" if precision == "fp8" else "_grouped_matmul_kernel"
    assert IS_DRY_RUN or expert_kernel in compiled_at_start
    assert not compiled_later
    assert not set(synchronizations)


def test_cuda_graphs_agree_with_eager_launches_at_every_size_in_any_order(directory):
    harness.release_memory()
    # Without the same padding, rounding would differ, and so would the selected experts at a near-tie.
    assert_graphs_match_eager_launches(directory, tolerance=0.01, pads_eager_steps=True)


def test_overlapped_float32_output_equals_the_reference_over_two_turns(directory):
    lengths = select_by_mode([1200, 1, 15, 16, 17, 33, 300], dry_run=[0, 5])
    prefix, *suffixes = create_random_prompts(VOCAB_SIZE, *lengths)
    prompts = suffixes + [prefix + each for each in suffixes[: select_by_mode(2, dry_run=0)]]
    params = create_greedy_params(OUTPUT_TOKENS)

    def generate_turns(backend):
        with mock.patch.object(
            worker, "check_kernels"
        ):  # its two more models would not fit beside the others
            budget = select_by_mode(2048, dry_run=4)
            engine = create_engine(directory, backend(DEVICE, torch.float32), max_num_batched_tokens=budget)
        engine.overlaps_steps = backend is TritonKernels
        first_turn = get_token_ids(generate(engine, prompts, params))
        histories = [
            prompt + output + suffixes[0] for prompt, output in zip(prompts, first_turn, strict=True)
        ]
        return first_turn, get_token_ids(generate(engine, histories, params))

    assert generate_turns(TritonKernels) == generate_turns(ReferenceKernels)
