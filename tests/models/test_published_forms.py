"""Checkpoints as they were published, where that differs from what transformers writes today."""

import json
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide.errors import StartupError
from pagetide.models.config import ModelConfig
from pagetide.models.registry import MODELS
from tests.models.test_families import add_tensors, assert_same_logits, edit_config
from tests.support.checkpoints import write_checkpoint
from tests.support.families import FAMILIES, write_family

# Defaults that transformers turns into other fields.
DERIVED_FIELDS = "rope_parameters", "sliding_window", "partial_rotary_factor"


def save_tensors(directory, tensors):
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()}, directory / "model.safetensors"
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe", "glm4_moe"])
def test_experts_may_be_fused(tmp_path, family):
    reference = write_family(tmp_path, family)
    assert any(".experts.0." in name for name in load_file(tmp_path / "model.safetensors"))
    save_tensors(tmp_path, reference.state_dict())
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize(
    "intermediate_size", [32, 48, 96], ids=["neither square", "square gate_up", "square down"]
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_qwen3_vl_experts_may_be_transposed(tmp_path, intermediate_size, is_transposed):
    reference = write_family(tmp_path, "qwen3_vl_moe", moe_intermediate_size=intermediate_size)
    tensors = reference.state_dict()
    save_tensors(
        tmp_path, {name: x.mT if is_transposed and ".experts." in name else x for name, x in tensors.items()}
    )
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize("is_nested_in_model", [False, True])
@pytest.mark.parametrize(
    ("wrapper", "family"),
    [("gemma3", "gemma3"), ("gemma4", "gemma4"), ("mistral3", "mistral"), ("mistral3", "ministral3")],
)
def test_multimodal_checkpoint_loads_as_its_text_model(tmp_path, wrapper, family, is_nested_in_model):
    model_type, settings = FAMILIES[family]
    reference = write_checkpoint(tmp_path, wrapper, model_type=model_type, **settings)
    if is_nested_in_model:
        save_tensors(tmp_path, reference.state_dict())
    assert_same_logits(tmp_path, reference)


def test_gemma3_config_of_transformers_4(tmp_path):
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    }
    reference = write_family(tmp_path, "gemma3", rope_parameters=rope)
    scaling = {"rope_type": "linear", "factor": 8.0}
    edit_config(tmp_path, rope_parameters=None, rope_scaling=scaling, rope_local_base_freq=100.0)
    edit_config(tmp_path, layer_types=None, sliding_window_pattern=2)
    assert_same_logits(tmp_path, reference)
    assert ModelConfig.from_directory(tmp_path).max_positions == 512  # it already includes the scaling


def test_gemma4_config_with_global_fields(tmp_path):
    reference = write_family(tmp_path, "gemma4_moe")
    fields = json.loads((tmp_path / "config.json").read_text())
    del fields["per_layer_config"]
    (tmp_path / "config.json").write_text(
        json.dumps(fields | {"global_head_dim": 32, "num_global_key_value_heads": 1})
    )
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize(
    ("family", "name", "is_unused"),
    [
        ("gemma4", "model.layers.3.self_attn.k_proj.weight", True),  # of a layer that shares another's KV
        ("gemma4_moe", "model.layers.3.self_attn.v_proj.weight", False),
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight", True),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.conv1d.bias", False),
        ("glm4_moe", "model.layers.2.eh_proj.weight", True),  # its multi-token prediction layer
        ("glm4_moe", "model.layers.1.mlp.experts.12.up_proj.weight", False),
        ("llama", "model.embed_positions.weight", False),
    ],
)
def test_unread_tensor_is_an_error_unless_it_is_known_to_be_unused(tmp_path, family, name, is_unused):
    reference = write_family(tmp_path, family)
    add_tensors(tmp_path, {name: reference.lm_head.weight[0].detach().clone()})
    if is_unused:
        assert_same_logits(tmp_path, reference)
        return
    with pytest.raises(StartupError, match=f"include {name.replace('language_model.', '')},"):
        Engine(EngineConfig(model=str(tmp_path)))


@pytest.mark.parametrize("model_type", MODELS)
def test_omitted_fields_take_transformers_defaults(model_type):
    fields = AutoConfig.for_model(model_type).to_dict()
    expected, actual = ModelConfig.from_dict(fields), ModelConfig.from_dict({"model_type": model_type})
    for config in expected, actual:
        for attention in config.attention_layers:  # transformers spells out some defaults of YaRN
            for name in "type", "max_position_embeddings", "beta_fast", "beta_slow":
                attention.rope_parameters.pop(name, None)
    # Qwen3-VL MoE's text config ties its embeddings by default, but its wrapper decides.
    assert actual == replace(
        expected, tie_word_embeddings=expected.tie_word_embeddings and "vl" not in model_type
    )
    assert all(
        fields[name] == value
        for name, value in actual.hf_config.items()
        if name in fields and name not in DERIVED_FIELDS
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"model_type": "gemma3_text", "use_bidirectional_attention": True},
            "use_bidirectional_attention=True",
        ),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ({"model_type": "gemma4_text", "hidden_activation": "silu"}, "hidden_activation=silu"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"5": {"sliding_window": 8}}},
            "per_layer_config sets",
        ),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 29}, "leaves no full_attention layer"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type=sigmoid"),
        ({"model_type": "qwen3_5_text", "linear_value_head_dim": 96}, "linear_value_head_dim=96"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "num_experts_per_tok=8 exceeds num_experts=4"),
        ({"model_type": "glm4_moe", "n_group": 3}, "n_group and topk_group"),
        (
            {"model_type": "qwen3_5", "text_config": {}, "quantization_config": {"quant_method": "quark"}},
            "quant_method=quark",
        ),
    ],
)
def test_config_that_cannot_be_honored_is_rejected_by_name(tmp_path, fields, message):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(StartupError, match=message):
        ModelConfig.from_directory(tmp_path)
