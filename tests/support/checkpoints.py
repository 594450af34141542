"""Small random checkpoints, written by transformers."""

import copy
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

VOCAB_SIZE = 301
SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "num_position_embeddings": 4,
}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
# For each multimodal wrapper, a tiny vision encoder.
VISION_CONFIGS = {
    **dict.fromkeys(
        ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _QWEN_VISION | {"out_hidden_size": 96}
    ),
    "gemma3": _VISION | {"image_size": 256},
    "gemma4": _VISION | {"num_key_value_heads": 1, "position_embedding_size": 4},
    "mistral3": _VISION,
}


def write_checkpoint(directory, family="llama", *, max_shard_size="1GB", stored_as=torch.float32, **settings):
    """Returns the model in float32, for comparison. A wrapper's `settings` go to its text model."""
    torch.manual_seed(0)
    settings = copy.deepcopy(SMALL | settings)
    if vision_config := VISION_CONFIGS.get(family):
        config = AutoConfig.for_model(family, text_config=settings, vision_config=dict(vision_config))
        model = AutoModelForImageTextToText.from_config(config).eval()
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()
    # transformers initializes norm weights to 1 and biases to 0, which would hide a loader that skipped them.
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter) * 0.15 + ("norm" in name or "scale" in name)
        if name.endswith("A_log"):  # some heads must remember a whole prompt
            noise = torch.linspace(-6, 0, len(noise))
        parameter.data = noise.to(stored_as)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += 0.15 * torch.randn_like(buffer)
    model.save_pretrained(directory, max_shard_size=max_shard_size)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    return model


def write_tuned_copy(source, directory):
    """The same model, except for one weight."""
    shutil.copytree(source, directory)
    weights = load_file(source / "model.safetensors")
    weights["model.embed_tokens.weight"][-1, 7] += 1
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
