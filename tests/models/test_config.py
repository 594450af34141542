"""RoPE, the context length and attention are read from config.json as transformers and vLLM read them."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from pagetide.errors import StartupError
from pagetide.layers.rotary import compute_cos_sin_cache
from pagetide.models.config import ModelConfig
from pagetide.models.registry import MODELS
from tests.models.configs import SMALL_CONFIG

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE_FORMS = {
    "absent": {},
    "null scaling": {"rope_scaling": None, "rope_theta": 500_000},
    "nested theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "nested theta and no type": {"rope_parameters": {"rope_theta": 1e6}},
    "theta in both": {"rope_parameters": {"rope_theta": 1e6}, "rope_theta": 5e5},
    "theta outside the parameters": {
        "rope_parameters": {"rope_type": "linear", "factor": 2.0},
        "rope_theta": 5e5,
    },
    "theta inside the scaling": {"rope_scaling": YARN | {"rope_theta": 1e6}, "rope_theta": 5e5},
    "scaling and parameters": {
        "rope_scaling": YARN,
        "rope_parameters": {"rope_theta": 1e6},
        "rope_theta": 1e6,
    },
    "legacy type": {"rope_scaling": {"type": "linear", "factor": 4}},
    "both types": {"rope_scaling": LLAMA3 | {"type": "linear", ORIGINAL: 512}},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "llama3, top-level original": {"rope_scaling": LLAMA3, ORIGINAL: 512},
    "yarn, top-level original": {"rope_scaling": YARN, ORIGINAL: 1024},
    "yarn, original in both": {"rope_scaling": YARN | {ORIGINAL: 256}, ORIGINAL: 1024},
    "yarn, null factor": {"rope_scaling": YARN | {"factor": None, ORIGINAL: 1024}},
    "yarn, attention_factor": {"rope_scaling": YARN | {"attention_factor": 1.5, "attn_factor": 0.5}},
    "yarn, betas": {"rope_scaling": YARN | {"beta_fast": 16.0, "beta_slow": None, "truncate": False}},
}


def parse_config(**fields):
    return ModelConfig.from_dict(SMALL_CONFIG | fields)


def compute_rope_table(**fields):
    attention = parse_config(**fields).attention_layers[0]
    return compute_cos_sin_cache(attention.rope_parameters, attention.head_dim, 256)


@pytest.mark.parametrize("form", ROPE_FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_rope_equals_transformers(family, form):
    fields = SMALL_CONFIG | ROPE_FORMS[form] | {"model_type": family}
    embedding = LlamaRotaryEmbedding(AutoConfig.for_model(**copy.deepcopy(fields)))
    halves = [table[0].chunk(2, dim=1)[0] for table in embedding(torch.zeros(1), torch.arange(256)[None])]
    torch.testing.assert_close(compute_rope_table(**fields), torch.cat(halves, dim=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "parameters, expected_amplitude",
    [
        ({}, 1.138629),
        ({"attn_factor": 0.878}, 0.999717),
        ({"apply_yarn_scaling": False}, 1),
        ({"apply_yarn_scaling": False, "attn_factor": 0.878}, 0.878),
    ],
)
def test_yarn_attn_factor_scales_the_amplitude(parameters, expected_amplitude):
    assert compute_rope_table(rope_scaling=YARN | parameters)[0, 0] == pytest.approx(expected_amplitude)


@pytest.mark.parametrize(
    "parameters, ratio", [({"alpha": 1000}, 1000), ({"factor": 2, "max_trained_positions": 1024}, 7)]
)
def test_dynamic_ntk_scaling_raises_theta_as_in_vllm(parameters, ratio):
    actual = compute_rope_table(rope_scaling={"type": "dynamic"} | parameters)
    expected = compute_rope_table(rope_theta=10_000 * ratio ** (16 / 14))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "fields, expected_length",
    [
        ({"rope_scaling": {"type": "linear", "factor": 4}}, 16_384),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0}, "max_sequence_length": 16_384}, 16_384),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 4096),
        ({"rope_scaling": LLAMA3 | {ORIGINAL: 1024}}, 4096),
        ({"rope_scaling": YARN, ORIGINAL: 32_768, "max_position_embeddings": 131_072}, 131_072),
        ({"rope_scaling": YARN | {ORIGINAL: 32_768}, "max_position_embeddings": 131_072}, 131_072),
        ({"rope_scaling": YARN | {ORIGINAL: 32_768}, "max_position_embeddings": 40_960}, 131_072),
        ({"max_seq_len": 2048}, 2048),
        ({"max_sequence_length": 2048, "seq_length": 1024, "n_positions": None}, 1024),
        ({"max_seq_len": 8192}, 4096),
        ({"model_max_length": 8192, "max_seq_len": 2048}, 8192),
        ({"model_max_length": 2048}, 2048),
        ({"model_type": "mistral", "sliding_window": 1024}, 4096),
    ],
)
def test_context_length(fields, expected_length):
    assert parse_config(**fields).max_positions == expected_length


@pytest.mark.parametrize("family", FAMILIES)
def test_head_sizes_follow_the_head_count_as_in_transformers(family):
    fields = {"num_attention_heads": 64}
    expected = ModelConfig.from_dict(AutoConfig.for_model(family, **fields).to_dict())
    assert ModelConfig.from_dict({"model_type": family} | fields) == expected


@pytest.mark.parametrize(
    "family, fields, expected_windows",
    [
        ("llama", {}, (None, None)),
        ("llama", {"sliding_window": 8}, (8, 8)),
        ("llama", {"sliding_window": 8, "use_sliding_window": False}, (None, None)),
        ("llama", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}, (8, None)),
        ("mistral", {}, (4096, 4096)),
        ("mistral", {"sliding_window": None}, (None, None)),
        ("mistral", {"sliding_window": 0}, (None, None)),
        ("mistral", {"sliding_window": 8, "use_sliding_window": False}, (8, 8)),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0}, (None, None)),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True}, (None, None)),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, (None, 4096)),
    ],
)
def test_sliding_windows(family, fields, expected_windows):
    layers = parse_config(model_type=family, **fields).attention_layers
    assert tuple(layer.sliding_window for layer in layers) == expected_windows


def test_null_num_key_value_heads_means_one_for_each_head():
    assert (
        parse_config(model_type="qwen2", num_attention_heads=64, num_key_value_heads=None)
        .attention_layers[0]
        .num_kv_heads
        == 64
    )


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"is_causal": False}, "is_causal=False"),
        ({"dual_chunk_attention_config": {"chunk_size": 262_144}}, "dual_chunk_attention_config in"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ({"logit_scale": 0.25}, "logit_scale=0.25"),
        ({"ada_rms_norm_t_cond": True}, "ada_rms_norm_t_cond"),
        ({"attention_chunk_size": 64}, "attention_chunk_size"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config"),
        ({"compression_config": {"format": "int-quantized"}}, "compression_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rotary_pct": 0.25}, "rotary_pct"),
        ({"rope_scaling": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ({"rope_parameters": {"rope_dim": 8}}, "rope_dim"),
        ({"rope_parameters": {"use_fope": True}}, "use_fope"),
        ({"rope_parameters": {"full_attention": YARN}}, "rope_parameters for each layer type"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor=0.0 must be positive"),
        ({"rope_scaling": {"type": "yarn"}}, "lacks 'factor'"),
        ({"sliding_window": [8, None]}, "sliding_window=.* must be a positive integer"),
        ({"num_attention_heads": 0}, "num_attention_heads=0 must be a positive integer"),
        ({"num_key_value_heads": 5}, "num_key_value_heads=5 must divide"),
    ],
)
def test_field_that_cannot_be_honored_is_rejected_by_name(tmp_path, fields, message):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_CONFIG | fields))
    with pytest.raises(StartupError, match=message):
        ModelConfig.from_directory(tmp_path)


def test_neutral_values_are_accepted():
    neutral = {
        "is_causal": True,
        "dual_chunk_attention_config": None,
        "logit_scale": 1.0,
        "hidden_act": "swish",
    }
    assert parse_config(**neutral) == parse_config()


def test_value_that_one_family_supports_is_still_rejected_for_the_others(monkeypatch):
    entry = replace(MODELS["qwen3"], supported_values={"hidden_act": ("gelu",)})
    monkeypatch.setitem(MODELS, "qwen3", entry)
    assert parse_config(model_type="qwen3", hidden_act="gelu").hf_config["hidden_act"] == "gelu"
    with pytest.raises(StartupError, match="hidden_act=gelu"):
        parse_config(hidden_act="gelu")
