"""A new family is one registry entry and one class, and its layers may use plain torch on every backend."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide.models.llama import LlamaForCausalLM
from pagetide.models.registry import MODELS, ModelEntry
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import create_greedy_params, generate, get_token_ids

EMBEDDING_SCALE = 4


class ScaledEmbeddingForCausalLM(LlamaForCausalLM):
    def __init__(self, config, context):
        super().__init__(config, context)
        embed_tokens = self.embed_tokens
        self.embed_tokens = lambda token_ids: embed_tokens(token_ids).mul_(EMBEDDING_SCALE)


@pytest.mark.parametrize(
    ("kernels", "enforce_eager"),
    [("cpu-float32", False), ("cpu-float32", True), ("triton-float32", False)],
    indirect=["kernels"],
)
def test_torch_op_in_a_layer_equals_scaling_the_weights(tmp_path, monkeypatch, kernels, enforce_eager):
    monkeypatch.setattr(host, "get_available_memory", lambda: 2**32)
    monkeypatch.setitem(
        MODELS,
        "scaled",
        ModelEntry(f"{__name__}:ScaledEmbeddingForCausalLM", ("ScaledEmbeddingForCausalLM",), {}),
    )
    custom, scaled = tmp_path / "custom", tmp_path / "scaled"
    for directory in custom, scaled:
        write_checkpoint(directory, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    config = json.loads((custom / "config.json").read_text())
    (custom / "config.json").write_text(
        json.dumps(config | {"architectures": ["ScaledEmbeddingForCausalLM"]})
    )
    weights = {name: tensor.clone() for name, tensor in load_file(scaled / "model.safetensors").items()}
    weights["model.embed_tokens.weight"] *= EMBEDDING_SCALE
    save_file(weights, scaled / "model.safetensors")

    options = {
        "max_num_seqs": 2,
        "max_num_batched_tokens": 8,
        "num_gpu_blocks_override": 32,
        "enforce_eager": enforce_eager,
    }
    actual, expected = (
        generate(
            Engine(EngineConfig(model=str(directory), **options), kernels),
            [[5, 6, 7]],
            create_greedy_params(2, logprobs=0),
        )
        for directory in (custom, scaled)
    )
    assert get_token_ids(actual) == get_token_ids(expected)
    torch.testing.assert_close(
        *([each.logprob for each in outputs[0].logprobs] for outputs in (actual, expected)), atol=1e-4, rtol=0
    )
