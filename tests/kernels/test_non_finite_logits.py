"""A sequence whose logits are NaN or infinite fails alone, on every backend."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide.protocol.engine import TokenParams
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import create_greedy_params, generate

CORRUPT_TOKEN = 300
PREFIX = list(range(16))
NO_CORRUPT_TOKEN = {CORRUPT_TOKEN: -100.0}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN


def create_engine(directory, kernels, monkeypatch, tensor_name, value):
    monkeypatch.setattr(host, "get_available_memory", lambda: 2**32)
    write_checkpoint(directory, num_attention_heads=2, num_key_value_heads=1)
    weights = load_file(directory / "model.safetensors")
    weights[tensor_name][CORRUPT_TOKEN, 3] = value
    save_file(weights, directory / "model.safetensors")
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 32}
    return Engine(EngineConfig(model=str(directory), device=kernels.device.type, **limits), kernels)


@pytest.mark.parametrize("kernels", ["cpu-bfloat16", "triton-float16"], indirect=True)
def test_nan_embedding_fails_only_its_sequence_and_leaves_no_cached_blocks(tmp_path, kernels, monkeypatch):
    engine = create_engine(tmp_path, kernels, monkeypatch, "model.embed_tokens.weight", torch.nan)
    params = create_greedy_params(2, logit_bias=NO_CORRUPT_TOKEN)
    failed, neighbor = generate(engine, [[*PREFIX, CORRUPT_TOKEN], [7, 8]], params)
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert "non-finite logits" in failed.error
    assert (neighbor.finish_reason, len(neighbor.token_ids)) == ("length", 2)

    (same_prefix,) = generate(engine, [[*PREFIX, 5]], params)
    assert (same_prefix.finish_reason, same_prefix.cached_tokens) == ("length", 0)
    assert engine.get_stats().num_corrupted == 1
    assert engine.get_stats().kv_cache_usage == 0


@pytest.mark.parametrize("kernels", ["cpu-bfloat16"], indirect=True)
def test_one_nan_logit_fails_sampling_and_logprobs(tmp_path, kernels, monkeypatch):
    engine = create_engine(tmp_path, kernels, monkeypatch, "lm_head.weight", torch.nan)
    params = [TokenParams(max_tokens=2, top_p=0.5), create_greedy_params(1, logprobs=1, prompt_logprobs=1)]
    assert [output.finish_reason for output in generate(engine, [[1, 2], [3, 4]], params)] == ["error"] * 2
    assert engine.get_stats().num_corrupted == 2
