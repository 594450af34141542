"""Speculation never changes a result, and drafts only where that pays. Step costs are fixed, not timed."""

import json
import random
import shutil
import threading
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from pagetide.config.engine import EngineConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.engine import structured_output
from pagetide.engine.core import Engine
from pagetide.engine.spec_decode.draft_model import DraftModelProposer
from pagetide.engine.spec_decode.proposer import DraftEstimate
from pagetide.errors import StartupError
from pagetide.models.hub import locate_model
from pagetide.protocol.engine import StepCost, StructuredOutput, TokenParams
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.engine import (
    collect_outputs,
    create_greedy_params,
    create_random_prompts,
    generate,
    get_token_ids,
    run_until_idle,
    submit_prompt,
)
from tests.support.servers import MODEL

NGRAM = SpeculativeConfig(method="ngram", prompt_lookup_min=1)
MEMORY_BOUND = StepCost(per_step=1, per_token=1e-4)  # extra tokens cost almost nothing
PROMPTS = create_random_prompts(VOCAB_SIZE, 1, 15, 16, 33, 47, 20, 9)
FEW_TOKENS = dict.fromkeys(range(5), 8.0)  # a random model repeats itself only if it is made to
PARAMS = [
    create_greedy_params(60, logprobs=3),
    TokenParams(max_tokens=50, seed=1, temperature=0.8, top_p=0.9, logprobs=0, prompt_logprobs=1),
    TokenParams(max_tokens=45, seed=2, top_k=4, repetition_penalty=1.4, logit_bias=FEW_TOKENS),
    create_greedy_params(40, frequency_penalty=0.4, presence_penalty=0.5, logit_bias=FEW_TOKENS),
    create_greedy_params(40, min_tokens=11, stop_token_ids=frozenset([7]), logit_bias={7: 100.0}),
    TokenParams(max_tokens=70, seed=3, stop_token_ids=frozenset(range(0, VOCAB_SIZE, 20))),
    create_greedy_params(2),
]


class FakeProposer:
    """Drafts each prompt's known output, with random errors."""

    relative_cost = 0.0

    def __init__(self, prompts, outputs, error_rate=0.15):
        self.known = {tuple(p): p + output for p, output in zip(prompts, outputs, strict=True)}
        self.error_rate, self.random = error_rate, random.Random(0)

    def reset_sequence(self, sequence):
        pass

    def estimate_draft(self, sequence):
        return DraftEstimate([0.9] * 7)

    def propose_drafts(self, lengths):
        drafts = {}
        for sequence, length in lengths.items():
            known = self.known[tuple(sequence.token_ids[: sequence.num_prompt_tokens])] + [0] * length
            correct = known[len(sequence.token_ids) :][:length]
            drafts[sequence] = [abs(t - (self.random.random() < self.error_rate)) for t in correct]
        return drafts


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_checkpoint(directory)
    return directory


@pytest.fixture(scope="module")
def plain_engine(directory):
    return Engine(EngineConfig(model=str(directory), dtype="float32", num_gpu_blocks_override=256))


@pytest.fixture(scope="module")
def expected(plain_engine):
    return generate(plain_engine, PROMPTS, PARAMS)


@pytest.fixture
def create_engine(directory, monkeypatch):
    monkeypatch.setattr(DraftModelProposer, "relative_cost", 0.01)

    def create_engine(source, *, cost=MEMORY_BOUND, overlaps=False, **settings):
        is_config = isinstance(source, SpeculativeConfig)
        settings = {"model": str(directory), "dtype": "float32", "num_gpu_blocks_override": 256} | settings
        engine = Engine(EngineConfig(speculative_config=source if is_config else NGRAM, **settings))
        if not is_config:
            engine._speculator.proposer = source
        engine.overlaps_steps = overlaps
        engine.cost_model.cost, engine.cost_model.record_step = cost, lambda *_: None
        return engine

    return create_engine


def assert_same_outputs(outputs, expected):
    assert get_token_ids(outputs) == get_token_ids(expected)
    for actual, reference in zip(outputs, expected, strict=True):
        assert actual.finish_reason == reference.finish_reason
        for kind in "logprobs", "prompt_logprobs":
            for one, other in zip(getattr(actual, kind) or [], getattr(reference, kind) or [], strict=True):
                assert (one.rank, one.top_ids) == (other.rank, other.top_ids)
                assert one.logprob == pytest.approx(other.logprob, abs=1e-3)


@pytest.mark.parametrize("overlaps", [False, True], ids=["sequential", "overlapped"])
@pytest.mark.parametrize("scarce_blocks", [False, True], ids=["ample blocks", "scarce blocks"])
@pytest.mark.parametrize("source", ["fake", "ngram", "draft_model"])
def test_outputs_equal_plain_decoding(create_engine, expected, tmp_path, source, scarce_blocks, overlaps):
    if source == "draft_model":
        write_checkpoint(tmp_path, rms_norm_eps=0.01, max_position_embeddings=64)  # similar, not equal
    proposer = {
        "fake": lambda: FakeProposer(PROMPTS, get_token_ids(expected)),
        "ngram": lambda: NGRAM,
        "draft_model": lambda: SpeculativeConfig(model=str(tmp_path)),
    }[source]()
    limits = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 12} if scarce_blocks else {}
    engine = create_engine(proposer, overlaps=overlaps, **limits)
    for _ in "computed", "from the prefix cache":
        assert_same_outputs(generate(engine, PROMPTS, PARAMS), expected)
    stats = engine.get_stats()
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert stats.kv_cache_usage == 0
    assert (stats.num_preemptions > 0) == scarce_blocks


def test_model_accepts_all_its_own_drafts_through_preemption_and_cache_hits(
    create_engine, directory, expected
):
    """So the draft model's cache, noise and penalties are right, which no output would show."""
    engine = create_engine(SpeculativeConfig(model=str(directory)), num_gpu_blocks_override=12)
    for _ in range(3):
        assert_same_outputs(generate(engine, PROMPTS, PARAMS), expected)
    stats = engine.get_stats()
    assert stats.num_preemptions and stats.prefix_cache_hits
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 300


def test_draft_model_computes_a_shared_prefix_once(create_engine, directory, monkeypatch):
    engine = create_engine(SpeculativeConfig(model=str(directory)))
    (prompt,) = create_random_prompts(VOCAB_SIZE, 100)
    generate(engine, [prompt], create_greedy_params(10))
    executor, batches = engine._speculator.proposer.executor, []
    execute_model = executor.execute_model
    monkeypatch.setattr(
        executor, "execute_model", lambda batch: batches.append(batch) or execute_model(batch)
    )
    generate(engine, [[*prompt, 5]], create_greedy_params(10))
    assert min(batch.sequences[0].start for batch in batches) == 96


def test_prefix_cache_gets_only_accepted_tokens(create_engine, plain_engine):
    prompt = PROMPTS[1]
    (output,) = get_token_ids(generate(plain_engine, [prompt], create_greedy_params(66)))
    next_prompts = [prompt + output[:length] + [1] for length in (65, 40, 17)]
    expected = generate(plain_engine, next_prompts, create_greedy_params(1, logprobs=2))
    engine = create_engine(FakeProposer([prompt], [output], error_rate=0.3))
    generate(engine, [prompt], create_greedy_params(66))
    outputs = generate(engine, next_prompts, create_greedy_params(1, logprobs=2))
    assert_same_outputs(outputs, expected)
    assert [output.cached_tokens for output in outputs] == [80, 48, 32]


def test_outputs_are_unchanged_for_choices_resumed_sequences_and_a_full_context(create_engine, plain_engine):
    prompt, params = PROMPTS[3], TokenParams(max_tokens=64 - 33, seed=4, frequency_penalty=0.3)
    (output,) = get_token_ids(generate(plain_engine, [prompt], params, choice=1))
    engine = create_engine(FakeProposer([prompt], [output], error_rate=0), max_model_len=64)
    assert get_token_ids(generate(engine, [prompt], params, choice=1)) == [output]
    (rest,) = generate(engine, [prompt], params, choice=1, output_token_ids=output[:16])
    assert (rest.token_ids, rest.cached_tokens) == (output[16:], 48)
    assert engine.get_stats().num_accepted_tokens > 35


def test_abort_during_verification_frees_all_blocks(create_engine, expected):
    engine = create_engine(FakeProposer(PROMPTS, get_token_ids(expected)), overlaps=True)
    aborted, kept = (submit_prompt(engine, PROMPTS[n], PARAMS[n]) for n in (0, 1))
    results = {}
    while not engine.get_stats().num_draft_tokens:
        collect_outputs(engine.step(), results)
    engine.abort_sequence(aborted)
    assert_same_outputs([run_until_idle(engine, results)[kept]], expected[1:2])
    assert engine.get_stats().kv_cache_usage == 0


@pytest.mark.parametrize("overlaps", [False, True], ids=["sequential", "overlapped"])
def test_grammar_applies_at_every_draft_position(create_engine, tmp_path, monkeypatch, overlaps):
    write_checkpoint(tmp_path, vocab_size=49_152, tie_word_embeddings=True, num_hidden_layers=1)
    grammar = LLMatcher.grammar_from_regex(r"(\d{4}-[a-f]\d;){4}")
    grammar_spec = StructuredOutput(grammar, str(locate_model(MODEL, weights=False) / "tokenizer.json"), (2,))
    params = TokenParams(max_tokens=60, seed=1, stop_token_ids=frozenset([2]), structured_output=grammar_spec)
    expected = generate(create_engine(NGRAM, model=str(tmp_path), cost=StepCost()), PROMPTS[:2], params)
    engine = create_engine(
        FakeProposer(PROMPTS[:2], get_token_ids(expected)), model=str(tmp_path), overlaps=overlaps
    )
    with monkeypatch.context() as patch:
        patch.setattr(structured_output, "MASK_TIMEOUT", 60)
        assert_same_outputs(generate(engine, PROMPTS[:2], params), expected)
    assert (accepted := engine.get_stats().num_accepted_tokens) > 20

    # Masks that come late cost the draft, and nothing else.
    released = threading.Event()
    monkeypatch.setattr(
        structured_output.GrammarState, "compute_draft_masks", lambda *_: released.wait(60) and []
    )
    assert_same_outputs(generate(engine, PROMPTS[:2], params), expected)
    released.set()
    assert engine.get_stats().num_accepted_tokens == accepted
    (failed,) = generate(
        engine, PROMPTS[:1], replace(params, structured_output=replace(grammar_spec, grammar="x"))
    )
    assert failed.finish_reason == "error"


def test_draft_length_falls_to_zero_as_the_batch_grows(create_engine, plain_engine):
    (output,) = get_token_ids(generate(plain_engine, PROMPTS[:1], create_greedy_params(30)))
    lengths = []
    for count in 1, 8, 32:
        engine = create_engine(FakeProposer(PROMPTS[:1], [output], error_rate=0), cost=StepCost(1, 0.2))
        for _ in range(count):
            submit_prompt(engine, PROMPTS[0], create_greedy_params(30))
        lengths.append(max(len(output.token_ids) for output in engine.step().outputs) - 1)
    assert lengths[0] > lengths[1] > lengths[2] == 0


def test_drafting_stops_if_acceptance_is_low(create_engine, tmp_path):
    write_checkpoint(tmp_path, num_hidden_layers=1, hidden_size=48)
    engine = create_engine(SpeculativeConfig(model=str(tmp_path)), cost=StepCost(1, 0.3))
    generate(engine, PROMPTS[:1], create_greedy_params(400))
    assert 0 < engine.get_stats().num_draft_tokens < 60  # of 1,600 if it never gave up


def test_steps_overlap_while_nothing_is_drafted(create_engine):
    engine = create_engine(NGRAM, overlaps=True)
    submit_prompt(engine, PROMPTS[0], TokenParams(max_tokens=10, seed=1, repetition_penalty=100))
    steps = [engine.step() for _ in range(10)]
    assert [(step.num_batched_tokens, len(step.outputs)) for step in steps[1:]] == [(1, 1)] * 9


def test_draft_model_with_a_different_vocabulary_is_rejected(create_engine, directory, tmp_path):
    write_checkpoint(tmp_path / "wider", vocab_size=VOCAB_SIZE + 1)
    with pytest.raises(
        StartupError, match=r"wider' has a different vocabulary \(vocab_size=302, expected 301\)"
    ):
        create_engine(SpeculativeConfig(model=str(tmp_path / "wider")))
    for name in "model", "draft":
        shutil.copytree(directory, tmp_path / name)
        (tmp_path / name / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {name: 0}}}))
    with pytest.raises(StartupError, match="maps tokens to other ids"):
        create_engine(SpeculativeConfig(model=str(tmp_path / "draft")), model=str(tmp_path / "model"))


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_sliding_window_model_keeps_its_outputs_and_kv_layout(create_engine, tmp_path, method):
    write_checkpoint(tmp_path, "qwen3", use_sliding_window=True, sliding_window=20, max_window_layers=1)
    plain_engine = Engine(EngineConfig(model=str(tmp_path), dtype="float32", num_gpu_blocks_override=256))
    config = NGRAM if method == "ngram" else SpeculativeConfig(model=str(tmp_path))
    engine = create_engine(config, model=str(tmp_path), num_gpu_blocks_override=12)
    assert_same_outputs(generate(engine, PROMPTS, PARAMS), generate(plain_engine, PROMPTS, PARAMS))
    stats = engine.get_stats()
    assert stats.num_accepted_tokens > 0
    assert method == "ngram" or stats.num_accepted_tokens == stats.num_draft_tokens
    assert engine.block_transfer.layout == plain_engine.block_transfer.layout  # or KV transfers are rejected


def test_sliding_window_frees_blocks_beside_a_draft_model(create_engine, tmp_path):
    write_checkpoint(tmp_path, "mistral", sliding_window=20)
    config = SpeculativeConfig(model=str(tmp_path))
    engine = create_engine(config, model=str(tmp_path), num_gpu_blocks_override=6, max_num_batched_tokens=16)
    (output,) = generate(engine, PROMPTS[:1], create_greedy_params(200))
    stats = engine.get_stats()
    assert len(output.token_ids) == 200
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 150
