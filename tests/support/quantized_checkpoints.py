"""Small random checkpoints in the formats of `benchmarks.quantized_formats`."""

import json

import torch
from safetensors.torch import load_file, save_file

from benchmarks.quantized_models import write_quantized_model
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import compute_reference_logprobs, create_random_prompts
from tests.support.families import FAMILIES

(PROMPT,) = create_random_prompts(301, 40)
# Multiples of the group size of 64, whose shards and FP8 blocks of 128 are not.
_SIZES = {"hidden_size": 192, "intermediate_size": 320, "head_dim": 32}
_SIZES_BY_FAMILY = {
    "mixtral": {"intermediate_size": 128},
    "gpt_oss": {"intermediate_size": 160, "num_attention_heads": 12},  # five MXFP4 groups
    "qwen3_5_moe": {"shared_expert_intermediate_size": 64},
    "phi3": {"pad_token_id": 0},
    "deepseek_v3": {
        "num_key_value_heads": 6,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 64,
    },
}


def write_source(directory, family):
    """The unquantized checkpoint. Returns its model's class."""
    model_type, settings = FAMILIES.get(family, (family, {}))
    expert_size = {"moe_intermediate_size": 128} if "moe_intermediate_size" in settings else {}
    settings = settings | _SIZES | expert_size | _SIZES_BY_FAMILY.get(family, {})
    return type(write_checkpoint(directory, model_type, **settings))


def write_quantized(source, model_class, directory, config, select_format):
    """Returns transformers' logprobs of `PROMPT`, from the dequantized weights in float32."""
    dequantized = write_quantized_model(source, directory, config, select_format, dequantize=True)
    model_config = model_class.config_class.from_pretrained(source)
    model, info = model_class.from_pretrained(
        None, config=model_config, state_dict=dequantized, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return compute_reference_logprobs(model, PROMPT)


def edit_tensors(directory, edit):
    """`edit` takes the tensors by name, and returns those to save."""
    path = directory / "model.safetensors"
    tensors = edit({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}, path)


def edit_config(directory, **quantization_fields):
    path = directory / "config.json"
    fields = json.loads(path.read_text())
    fields["quantization_config"] = fields.get("quantization_config", {}) | quantization_fields
    path.write_text(json.dumps(fields))
