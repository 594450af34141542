"""Seeds, logits processors and logprobs, on a small random model."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide.protocol.engine import TokenParams
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.engine import (
    collect_outputs,
    compute_reference_logprobs,
    create_greedy_params,
    create_random_prompts,
    generate,
    get_token_ids,
    run_until_idle,
    submit_prompt,
)

PROMPTS = create_random_prompts(VOCAB_SIZE, 5, 17, 32, 70)
SEEDED = TokenParams(max_tokens=40, temperature=0.9, top_k=50, top_p=0.9, seed=7, frequency_penalty=0.5)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def reference(directory):
    return write_checkpoint(directory)


@pytest.fixture(params=[False, True], ids=["sequential", "overlapped"])
def create_engine(request, directory, reference):
    def create_engine(**options):
        engine = Engine(EngineConfig(model=str(directory), dtype="float32", **options))
        engine.overlaps_steps = request.param
        return engine

    return create_engine


def test_seeded_output_is_the_same_unbatched_batched_and_after_preemption(create_engine):
    unbatched = [generate(create_engine(), [prompt], SEEDED)[0].token_ids for prompt in PROMPTS]
    assert get_token_ids(generate(create_engine(), PROMPTS, SEEDED)) == unbatched
    small_engine = create_engine(num_gpu_blocks_override=9, max_num_batched_tokens=13, max_num_seqs=4)
    assert get_token_ids(generate(small_engine, PROMPTS, SEEDED)) == unbatched
    assert small_engine.get_stats().num_preemptions > 0


def test_sequence_resumes_on_another_engine_from_its_tokens(create_engine):
    params = replace(SEEDED, frequency_penalty=0)
    (full,) = get_token_ids(generate(create_engine(), PROMPTS[:1], params))
    (rest,) = get_token_ids(
        generate(create_engine(), [PROMPTS[0] + full[:15]], replace(params, max_tokens=25))
    )
    assert rest == full[15:]


def test_seeds_and_choices_give_different_outputs(create_engine):
    engine = create_engine()
    for seed, choice in (7, 0), (7, 1), (8, 0), (None, 0), (None, 0):
        submit_prompt(engine, PROMPTS[0], replace(SEEDED, seed=seed), choice=choice)
    assert len({tuple(output.token_ids) for output in run_until_idle(engine).values()}) == 5


def test_engine_seed_makes_unseeded_requests_repeatable(create_engine):
    first, second, other = (
        generate(create_engine(seed=n), PROMPTS, TokenParams(max_tokens=8)) for n in (1, 1, 2)
    )
    assert get_token_ids(first) == get_token_ids(second) != get_token_ids(other)


def test_penalties_and_bias_follow_their_definitions(create_engine, reference):
    bias = {3: 2.5, 200: -100.0}
    params = create_greedy_params(
        30, repetition_penalty=1.4, frequency_penalty=-0.3, presence_penalty=0.6, logit_bias=bias
    )
    plain, adjusted = generate(create_engine(), [PROMPTS[2]] * 2, [create_greedy_params(30), params])
    expected = []
    for _ in range(30):
        logits = reference(torch.tensor([PROMPTS[2] + expected])).logits[0, -1].detach()
        for token, amount in bias.items():
            logits[token] += amount
        for token in {*PROMPTS[2], *expected}:
            logits[token] *= 1 / 1.4 if logits[token] > 0 else 1.4
        for token, count in Counter(expected).items():
            logits[token] -= -0.3 * count + 0.6
        expected.append(int(logits.argmax()))
    assert adjusted.token_ids == expected != plain.token_ids


def test_stop_token_is_suppressed_until_min_tokens(create_engine):
    stopping = create_greedy_params(20, stop_token_ids=frozenset([9]), logit_bias={9: 100.0})
    immediate, delayed = generate(create_engine(), PROMPTS[:2], [stopping, replace(stopping, min_tokens=5)])
    assert (immediate.token_ids, immediate.finish_reason) == ([9], "stop")
    assert (delayed.token_ids.index(9), len(delayed.token_ids)) == (5, 6)


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-45},
        {"top_p": 1e-300},
        {"top_k": 1},
        {"min_p": 1.0},
        {"temperature": 0, "top_k": 10**12},
    ],
)
def test_extreme_filters_equal_greedy_sampling(create_engine, extreme):
    limited, plain = generate(
        create_engine(), [PROMPTS[1]] * 2, [TokenParams(max_tokens=9, **extreme), create_greedy_params(9)]
    )
    assert limited.token_ids == plain.token_ids


def test_logprobs_equal_transformers_through_chunks_preemption_and_cache_hits(create_engine, reference):
    engine = create_engine(num_gpu_blocks_override=9, max_num_batched_tokens=13, max_num_seqs=4)
    generate(engine, PROMPTS[3:], create_greedy_params(1))
    all_params = [replace(SEEDED, logprobs=count, prompt_logprobs=count) for count in (0, 3, 5, 1)]
    for prompt, params, output in zip(
        PROMPTS[::-1], all_params, generate(engine, PROMPTS[::-1], all_params), strict=True
    ):
        token_ids = prompt + output.token_ids
        expected = compute_reference_logprobs(reference, token_ids)[:-1]
        for entry, row, token in zip(
            output.prompt_logprobs + output.logprobs, expected, token_ids[1:], strict=True
        ):
            assert entry.logprob == pytest.approx(float(row[token]), abs=1e-4)
            assert entry.rank == (row > row[token]).sum() + 1
            assert entry.top_ids == row.topk(params.logprobs).indices.tolist()
    assert engine.get_stats().num_preemptions > 0


def test_abort_frees_its_blocks_and_changes_no_other_output(create_engine):
    engine, results = create_engine(), {}
    aborted, other = (submit_prompt(engine, prompt, SEEDED) for prompt in PROMPTS[:2])
    for _ in range(5):
        collect_outputs(engine.step(), results)
    engine.abort_sequence(aborted)
    sent = len(results[aborted].token_ids)
    run_until_idle(engine, results)
    assert len(results[aborted].token_ids) == sent
    assert [results[other].token_ids] == get_token_ids(generate(create_engine(), PROMPTS[1:2], SEEDED))
    assert engine.get_stats().kv_cache_usage == 0
