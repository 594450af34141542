"""On real weights in float32, greedy output is transformers', however the work is scheduled."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from tests.support.engine import create_greedy_params, generate, get_token_ids

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24
STORY = (
    "The harbour town kept two clocks. One hung over the market and told the hours; the other stood on the "
    "quay and told the tides, and the fishermen trusted only the second. When a storm broke its glass, "
)
TEXTS = ["The capital of France is", "def fibonacci(n):", STORY, STORY * 4 + "the mayor said"]


@pytest.fixture(scope="module")
def prompts():
    return AutoTokenizer.from_pretrained(MODEL)(TEXTS).input_ids


@pytest.fixture(scope="module")
def expected(prompts):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    settings = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    return [model.generate(torch.tensor([ids]), **settings)[0, len(ids) :].tolist() for ids in prompts]


def create_engine(**options):
    return Engine(EngineConfig(model=MODEL, dtype="float32", **options))


def test_output_equals_transformers_unbatched_and_from_the_prefix_cache(prompts, expected):
    engine = create_engine()
    unbatched = [
        generate(engine, [ids], create_greedy_params(NEW_TOKENS), cache_salt=str(len(ids)))[0]
        for ids in prompts
    ]
    assert get_token_ids(unbatched) == expected
    assert [output.cached_tokens for output in unbatched] == [0] * 4

    cached = generate(engine, prompts[3:], create_greedy_params(NEW_TOKENS), cache_salt=str(len(prompts[3])))[
        0
    ]
    assert cached.cached_tokens == (len(prompts[3]) - 1) // 16 * 16
    assert cached.token_ids == expected[3]


@pytest.mark.parametrize("budget", [512, 19], ids=["in a mixed batch", "in chunks"])
def test_batched_output_equals_transformers(prompts, expected, budget):
    engine = create_engine(max_num_batched_tokens=budget, max_num_seqs=4)
    assert get_token_ids(generate(engine, prompts, create_greedy_params(NEW_TOKENS))) == expected


def test_output_equals_transformers_after_preemption(prompts, expected):
    engine = create_engine(num_gpu_blocks_override=7, enable_prefix_caching=False)
    assert (
        get_token_ids(generate(engine, prompts[:3] * 2, create_greedy_params(NEW_TOKENS))) == expected[:3] * 2
    )
    assert engine.get_stats().num_preemptions > 0
