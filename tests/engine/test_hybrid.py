"""Recurrent states and mixed block sizes, through the whole engine on the reference kernels."""

import gc
import itertools

import pytest
import torch

from pagetide.config.engine import EngineConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.engine.core import Engine
from pagetide.engine.spec_decode.draft_model import DraftModelProposer
from pagetide.errors import StartupError
from pagetide.protocol.engine import StepCost, TokenParams
from pagetide_kernels.reference import ReferenceKernels
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engine import (
    compute_reference_logprobs,
    create_greedy_params,
    create_random_prompts,
    generate,
    get_token_ids,
)
from tests.support.families import write_family

PROMPTS = create_random_prompts(VOCAB_SIZE, 1, 32, 45, 24)
PARAMS = [
    create_greedy_params(36, logprobs=0),
    TokenParams(max_tokens=34, seed=1, logprobs=0, prompt_logprobs=0),
    create_greedy_params(30, logprobs=0, logit_bias=dict.fromkeys(range(2), 30.0)),
    TokenParams(max_tokens=30, seed=2, logprobs=0),
]


class Checkpoint:
    def __init__(self, directory, family, **settings):
        self.directory, self.model = str(directory), write_family(directory, family, **settings)

    def create_engine(self, overlaps=False, **options):
        options = {"num_gpu_blocks_override": 128} | options
        config = EngineConfig(model=self.directory, device="cpu", dtype="float32", **options)
        # Other ranks select their own kernels.
        is_sharded = config.tensor_parallel_size > 1
        engine = Engine(config, None if is_sharded else ReferenceKernels(torch.device("cpu"), torch.float32))
        engine.overlaps_steps = overlaps
        # Extra tokens cost almost nothing, so drafts always pay.
        engine.cost_model.cost, engine.cost_model.record_step = StepCost(1, 1e-4), lambda *_: None
        return engine

    def generate(self, engine, prompts=PROMPTS, params=PARAMS, **fields):
        """Also checks every logprob against transformers."""
        outputs = generate(engine, prompts, params, **fields)
        for prompt, output in zip(prompts, outputs, strict=True):
            token_ids = prompt + fields.get("output_token_ids", []) + output.token_ids
            logprobs = compute_reference_logprobs(self.model, token_ids)
            expected = logprobs[range(len(token_ids) - 1), token_ids[1:]].tolist()
            actual = [each.logprob for each in (output.prompt_logprobs or []) + output.logprobs]
            assert actual == pytest.approx(expected[-len(actual) :], abs=1e-3)
        assert engine.get_stats().kv_cache_usage == 0
        return outputs


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


@pytest.fixture(scope="module")
def expected_tokens(hybrid):
    return get_token_ids(hybrid.generate(hybrid.create_engine(enable_prefix_caching=False)))


@pytest.mark.parametrize("overlaps", [False, True], ids=["sequential", "overlapped"])
def test_state_survives_chunked_prefill_and_preemption(hybrid, overlaps):
    engine = hybrid.create_engine(overlaps, num_gpu_blocks_override=7, max_num_batched_tokens=13)
    hybrid.generate(engine, create_random_prompts(VOCAB_SIZE, 15, 16), create_greedy_params(55, logprobs=0))
    assert engine.get_stats().num_preemptions


@pytest.mark.parametrize("overlaps", [False, True], ids=["sequential", "overlapped"])
def test_later_turns_choices_and_resumed_streams_hit_snapshots(hybrid, overlaps):
    engine, prompt, params = hybrid.create_engine(overlaps), PROMPTS[2], PARAMS[3]
    first, second = hybrid.generate(engine, [prompt] * 2, params)
    next_turns = [prompt + first.token_ids + [5] * 9, prompt[:-4] + [6] * 9]
    outputs = hybrid.generate(engine, next_turns, create_greedy_params(2, logprobs=0))
    (resumed,) = hybrid.generate(engine, [prompt], params, output_token_ids=first.token_ids[:25])
    assert [each.cached_tokens for each in (first, second, *outputs, resumed)] == [0, 32, 64, 32, 64]
    assert resumed.token_ids == first.token_ids[25:]


@pytest.mark.parametrize("overlaps", [False, True], ids=["sequential", "overlapped"])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_keeps_outputs(hybrid, expected_tokens, method, overlaps, monkeypatch):
    monkeypatch.setattr(DraftModelProposer, "relative_cost", 0.01)
    ngram = SpeculativeConfig(method="ngram", prompt_lookup_min=1)
    config = ngram if method == "ngram" else SpeculativeConfig(model=hybrid.directory)
    engine = hybrid.create_engine(overlaps, speculative_config=config, num_gpu_blocks_override=16)
    assert get_token_ids(hybrid.generate(engine)) == expected_tokens
    stats = engine.get_stats()
    assert stats.num_accepted_tokens > 10
    # The model accepts all its own drafts only if the draft model's states are right.
    assert (stats.num_accepted_tokens == stats.num_draft_tokens) == (method == "draft_model")


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_late_grammar_masks_do_not_advance_the_state_twice(
    hybrid, expected_tokens, has_draft_model, monkeypatch
):
    monkeypatch.setattr(DraftModelProposer, "relative_cost", 0.01)
    config = SpeculativeConfig(model=hybrid.directory) if has_draft_model else None
    engine, step_counter = hybrid.create_engine(overlaps=True, speculative_config=config), itertools.count()

    def defer_two_steps_in_three(batch, sequences):
        sampling = [sequences.get(each.sequence_id) for each in batch.sequences if each.do_sample]
        deferred = list(filter(None, sampling)) if next(step_counter) % 3 else []
        for sequence in deferred:
            sequence.defer_sampling(until=None)
        return {sequence: [] for sequence in deferred}

    monkeypatch.setattr(engine._structured_output, "collect_masks", defer_two_steps_in_three)
    assert get_token_ids(hybrid.generate(engine)) == expected_tokens


def test_every_rank_loads_and_stores_its_shard_of_the_state(hybrid, expected_tokens, monkeypatch):
    monkeypatch.setattr(DraftModelProposer, "relative_cost", 0.01)
    config = SpeculativeConfig(model=hybrid.directory)
    engine = hybrid.create_engine(overlaps=True, tensor_parallel_size=2, speculative_config=config)
    for _ in "computed", "from the prefix cache":
        assert get_token_ids(hybrid.generate(engine)) == expected_tokens
    stats = engine.get_stats()
    assert stats.prefix_cache_hits > 0
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 0
    del engine
    gc.collect()  # stops the other rank


@pytest.mark.parametrize(
    ("family", "global_head_dim", "block_sizes"), [("gemma4", 32, [32, 16]), ("gemma4_unified", 16, [16, 32])]
)
def test_groups_with_different_block_sizes_share_the_pool(tmp_path, global_head_dim, family, block_sizes):
    checkpoint = Checkpoint(tmp_path, family, global_head_dim=global_head_dim)
    engine = checkpoint.create_engine(max_num_batched_tokens=13)
    layout = engine.executor.kv_cache_layout
    assert [spec.get_block_size(layout.block_bytes) for spec in layout.group_specs] == block_sizes
    checkpoint.generate(engine)
    assert checkpoint.generate(engine, PROMPTS[2:3], PARAMS[0])[0].cached_tokens == 32


@pytest.mark.parametrize(
    ("family", "num_blocks", "context_length"), [("gemma3", 14, 160), ("qwen3_5", 14, 96)]
)
def test_longest_sequence_runs_in_a_cache_sized_for_windows_and_states(
    tmp_path, family, num_blocks, context_length
):
    checkpoint = Checkpoint(tmp_path, family)
    block_bytes = checkpoint.create_engine().executor.kv_cache_layout.total_block_bytes
    engine = checkpoint.create_engine(
        num_gpu_blocks_override=None,
        kv_cache_memory_bytes=num_blocks * block_bytes,
        max_num_batched_tokens=16,
    )
    assert engine.info.max_model_len == context_length <= engine.info.kv_capacity_tokens
    prompts = create_random_prompts(VOCAB_SIZE, context_length - 20) * 2
    checkpoint.generate(engine, prompts, create_greedy_params(20, logprobs=0))


def test_cache_too_small_for_one_state_is_rejected(hybrid):
    with pytest.raises(StartupError, match="with a sequence's recurrent states: raise --kv-cache-memory"):
        hybrid.create_engine(num_gpu_blocks_override=None, kv_cache_memory_bytes=40_000)
