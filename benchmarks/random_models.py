"""Writes random MoE and hybrid checkpoints of about 1B parameters, for the benchmarks' --models."""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pagetide.models.hub import locate_model

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMON_FIELDS = {
    "vocab_size": 49_152,
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 384,
    "max_position_embeddings": 8192,
}
MODELS = {
    "random-moe-1B": ("qwen3_moe", {"head_dim": 128, "norm_topk_prob": True}),
    "random-hybrid-1B": (
        "qwen3_next",
        {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "shared_expert_intermediate_size": 384},
    ),
}


def write_model(directory: Path, model_type: str, fields: dict[str, object]) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_COMMON_FIELDS | fields)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With small embeddings all hidden states converge, and every token would select the same experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(directory)
    AutoTokenizer.from_pretrained(locate_model(_TOKENIZER, weights=False)).save_pretrained(directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_models", description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    for name, (model_type, fields) in MODELS.items():
        write_model(output_directory / name, model_type, fields)
