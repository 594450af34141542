"""Published models' shapes, as `config.json` fields. A dry run makes them tiny."""

import os
from typing import Any

from benchmarks.gpu.harness import IS_DRY_RUN, select_by_mode

_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": select_by_mode(8192, dry_run=128),
    },
} | select_by_mode({}, dry_run=_TINY)
QWEN_06B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": True,
} | select_by_mode({}, dry_run=_TINY)

_TINY_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 3, "num_experts_per_tok": 2}
# MoE and hybrid models. The fields that are omitted have their family's defaults.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
    }
    | select_by_mode({}, dry_run=_TINY | _TINY_EXPERTS),
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text"}
    | select_by_mode(
        {},
        dry_run=_TINY
        | _TINY_EXPERTS
        | {"num_hidden_layers": 2, "full_attention_interval": 2, "shared_expert_intermediate_size": 16}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    ),
    "gemma4-26b-a4b": {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": select_by_mode(2, dry_run=1),
        "attention_k_eq_v": True,
        "sliding_window": select_by_mode(1024, dry_run=8),
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": select_by_mode(8, dry_run=2),
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
    }
    | select_by_mode({}, dry_run=_TINY | _TINY_EXPERTS | {"global_head_dim": 32}),
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": select_by_mode(32, dry_run=4),
    }
    | select_by_mode({}, dry_run=_TINY),
}
if IS_DRY_RUN and not os.environ.get("PAGETIDE_ALL_VARIANTS"):  # one has both MoE and DeltaNet layers
    FAMILIES = {"qwen3.5-35b-a3b": FAMILIES["qwen3.5-35b-a3b"]}
# Makes a family two layers deep, with one layer of each kind that it has.
TWO_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2}
# The tests and the benchmarks use the same limit, so that they share compiled kernels.
FAMILY_MAX_MODEL_LEN = select_by_mode(8192, dry_run=64)
