"""The whole engine over the Triton kernels: padded to fixed sizes, with a step always in flight."""

from dataclasses import replace

import pytest
import torch

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide.protocol.engine import TokenParams
from pagetide_kernels.reference import ReferenceKernels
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

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_checkpoint(directory, "qwen3", num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=1)
    return directory


def load_triton(dtype):
    return pytest.importorskip("pagetide_kernels.triton").TritonKernels(DEVICE, dtype)


def test_output_equals_the_reference_through_stops_aborts_and_preemption(directory, monkeypatch):
    monkeypatch.setattr(host, "get_available_memory", lambda: 2**32)  # `make test-gpu` does without psutil
    prompts = create_random_prompts(VOCAB_SIZE, 12, 13, 14, 3, 5)
    sampled = TokenParams(max_tokens=9, top_p=0.9, top_k=40, seed=3, repetition_penalty=1.3, logprobs=2)
    config = EngineConfig(model=str(directory), max_num_seqs=4, max_num_batched_tokens=12)
    reference = Engine(config, ReferenceKernels(torch.device("cpu"), torch.float32))
    (unstopped,) = get_token_ids(generate(reference, prompts[3:4], create_greedy_params(9)))
    params = [
        create_greedy_params(9),
        sampled,
        create_greedy_params(9),
        create_greedy_params(9, stop_token_ids=frozenset(unstopped[2:3])),
        create_greedy_params(9),
    ]
    expected = generate(reference, prompts, params)

    engine = Engine(replace(config, num_gpu_blocks_override=5), load_triton(torch.float32))
    engine.overlaps_steps = True
    *others, aborted = (submit_prompt(engine, *request) for request in zip(prompts, params, strict=True))
    results = {}
    while aborted not in results:
        collect_outputs(engine.step(), results)
    engine.abort_sequence(aborted)
    run_until_idle(engine, results)

    assert get_token_ids(results[sequence] for sequence in others) == get_token_ids(expected[:4])
    assert [results[sequence].finish_reason for sequence in others] == ["length"] * 3 + ["stop"]
    assert results[aborted].token_ids == expected[4].token_ids[:1]
    assert [s.top_ids for s in results[others[1]].logprobs] == [s.top_ids for s in expected[1].logprobs]
    assert engine.get_stats().num_preemptions > 0
    assert engine.get_stats().kv_cache_usage == 0
