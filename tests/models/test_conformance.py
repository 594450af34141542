"""The conformance matrix: every native family, on every backend, with every engine feature.

In each cell, every generated token's logprob equals transformers' in float32. Triton's interpreter is slow,
so without a GPU or PAGETIDE_ALL_VARIANTS=1 it runs one feature on the families that cover its kernels.
"""

import json
import os
import random
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pagetide.config.engine import EngineConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.engine import structured_output
from pagetide.engine.core import Engine
from pagetide.engine.spec_decode.proposer import DraftEstimate
from pagetide.models.config import ModelConfig
from pagetide.models.registry import MODELS, find_native_model
from pagetide.protocol.engine import StepCost, StructuredOutput, TokenParams
from tests.kernels.conftest import HAS_GPU, create_kernels
from tests.layers.test_tensor_parallel import compute_sharded_logprobs
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engine import (
    compute_reference_logprobs,
    create_random_prompts,
    generate,
    get_token_ids,
    submit_prompt,
)
from tests.support.families import FAMILIES, write_family

TOLERANCE = 1e-3
RUNS_ALL_VARIANTS = HAS_GPU or os.environ.get("PAGETIDE_ALL_VARIANTS") == "1"
INTERPRETED_FAMILIES = ["qwen3_5_moe", "gemma4", "gpt_oss"]
SAMPLED = TokenParams(max_tokens=12, seed=1, logprobs=0)


@dataclass
class Cell:
    directory: Path
    reference: torch.nn.Module
    backend: str

    def create_engine(self, **options):
        options = {"max_num_seqs": 4, "max_num_batched_tokens": 40, "kv_cache_memory_bytes": 2**23} | options
        engine = Engine(EngineConfig(model=str(self.directory), **options), create_kernels(self.backend))
        engine.overlaps_steps = self.backend != "cpu-float32"
        return engine

    def generate_and_compare(self, engine, prompts, params=SAMPLED, **fields):
        outputs = generate(engine, prompts, params, **fields)
        for prompt, output in zip(prompts, outputs, strict=True):
            token_ids = [*prompt, *fields.get("output_token_ids", ()), *output.token_ids]
            entries = (output.prompt_logprobs or []) + output.logprobs
            expected = compute_reference_logprobs(self.reference, token_ids)[
                range(len(token_ids) - 1), token_ids[1:]
            ]
            actual = torch.tensor([entry.logprob for entry in entries])
            torch.testing.assert_close(actual, expected[-len(actual) :], atol=TOLERANCE, rtol=0)
        assert engine.get_stats().kv_cache_usage == 0
        return outputs


class NoisyProposer:
    """Drafts a known output, with some wrong tokens."""

    relative_cost = 0.0

    def __init__(self, token_ids):
        self._token_ids, self._random = token_ids, random.Random(0)

    def reset_sequence(self, sequence):
        pass

    def estimate_draft(self, sequence):
        return DraftEstimate([0.9] * 4)

    def propose_drafts(self, draft_lengths):
        return {
            sequence: [
                abs(each - (self._random.random() < 0.3))
                for each in self._token_ids[len(sequence.token_ids) :][:length]
            ]
            for sequence, length in draft_lengths.items()
        }


def check_chunked_prefill(cell, monkeypatch):
    params = replace(SAMPLED, max_tokens=3, prompt_logprobs=0)
    cell.generate_and_compare(cell.create_engine(), create_random_prompts(VOCAB_SIZE, 57, 5), params)


def check_prefix_caching(cell, monkeypatch):
    engine, (first_turn, question) = cell.create_engine(), create_random_prompts(VOCAB_SIZE, 90, 9)
    (answer,) = get_token_ids(cell.generate_and_compare(engine, [first_turn]))
    # Chat templates may rewrite the last tokens of the earlier turn.
    prompts = [first_turn + answer + question, first_turn[:-3] + question]
    assert all(output.cached_tokens >= 64 for output in cell.generate_and_compare(engine, prompts))


def check_parallel_sampling(cell, monkeypatch):
    prompts = create_random_prompts(VOCAB_SIZE, 50) * 3
    outputs = cell.generate_and_compare(
        cell.create_engine(), prompts, [replace(SAMPLED, seed=n) for n in range(3)]
    )
    assert len({tuple(output.token_ids) for output in outputs}) == 3
    assert [output.cached_tokens > 0 for output in outputs] == [False, True, True]


def check_preemption(cell, monkeypatch):
    engine = cell.create_engine(max_num_seqs=1, scheduling_policy="priority")
    prompt, urgent_prompt = create_random_prompts(VOCAB_SIZE, 45, 20)
    step, submissions = engine.step, iter([None] * 5 + [urgent_prompt])

    def step_with_arrivals():
        if arrival := next(submissions, None):
            submit_prompt(engine, arrival, SAMPLED, priority=-1)
        return step()

    engine.step = step_with_arrivals
    cell.generate_and_compare(engine, [prompt])
    assert engine.get_stats().num_preemptions == 1


def check_speculation(cell, monkeypatch):
    engine, prompts = (
        cell.create_engine(speculative_config=SpeculativeConfig(method="ngram")),
        create_random_prompts(VOCAB_SIZE, 25),
    )
    params = replace(SAMPLED, max_tokens=24)
    engine.cost_model.record_step = lambda *_: None
    engine.cost_model.cost = StepCost(per_token=1)  # no draft pays
    (expected,) = get_token_ids(generate(engine, prompts, params))
    engine.cost_model.cost, engine._speculator.proposer = (
        StepCost(per_step=1),
        NoisyProposer(prompts[0] + expected),
    )
    assert get_token_ids(cell.generate_and_compare(engine, prompts, params)) == [expected]
    assert 0 < engine.get_stats().num_accepted_tokens < engine.get_stats().num_draft_tokens


def check_structured_output(cell, monkeypatch):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(path := str(cell.directory / "grammar_tokenizer.json"))
    grammar = StructuredOutput(
        LLMatcher.grammar_from_regex("[0-9]{4}-[0-9]{2}"), path, (end := len(alphabet),)
    )
    params = replace(SAMPLED, structured_output=grammar, stop_token_ids=frozenset([end]))
    monkeypatch.setattr(structured_output, "MASK_TIMEOUT", 0)  # a late mask makes a step repeat its token
    (output,) = cell.generate_and_compare(cell.create_engine(), create_random_prompts(VOCAB_SIZE, 32), params)
    assert re.fullmatch("[0-9]{4}-[0-9]{2}", tokenizer.decode(output.token_ids))


def check_stream_resumption(cell, monkeypatch):
    prompts = create_random_prompts(VOCAB_SIZE, 30)
    (expected,) = get_token_ids(generate(cell.create_engine(), prompts, SAMPLED))
    resumed = cell.generate_and_compare(cell.create_engine(), prompts, output_token_ids=expected[:5])
    assert get_token_ids(resumed) == [expected[5:]]


FEATURES = {
    name.removeprefix("check_"): check for name, check in list(globals().items()) if name.startswith("check_")
}
CELLS = [
    (family, backend, feature)
    for family in FAMILIES
    for backend in ("cpu-float32", "triton-float32")
    for feature in FEATURES
    if backend == "cpu-float32"
    or RUNS_ALL_VARIANTS
    or (family in INTERPRETED_FAMILIES and feature == "chunked_prefill")
]


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    @cache
    def get_checkpoint(family):
        directory = tmp_path_factory.mktemp(family)
        return directory, write_family(directory, family)

    return get_checkpoint


@pytest.mark.parametrize(("family", "backend", "feature"), CELLS)
def test_feature_gives_transformers_logprobs(get_checkpoint, monkeypatch, family, backend, feature):
    FEATURES[feature](Cell(*get_checkpoint(family), backend), monkeypatch)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_cpu_ranks_give_transformers_logprobs(get_checkpoint, family):
    directory, reference = get_checkpoint(family)
    expected = compute_reference_logprobs(reference, list(range(VOCAB_SIZE)))
    torch.testing.assert_close(compute_sharded_logprobs(directory, 2), expected, atol=TOLERANCE, rtol=0)


def test_matrix_covers_the_registry(get_checkpoint):
    configs = (json.loads((get_checkpoint(family)[0] / "config.json").read_text()) for family in FAMILIES)
    assert {find_native_model(config)[0] for config in configs} == MODELS.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_parameter_count_is_close_to_the_text_models(get_checkpoint, family):
    directory, reference = get_checkpoint(family)
    parameters = {*reference.get_decoder().parameters(), reference.lm_head.weight}
    assert ModelConfig.from_directory(directory).num_parameters == pytest.approx(
        sum(map(torch.numel, parameters)), rel=0.02
    )
