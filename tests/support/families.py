"""A small random checkpoint for each native family, with every optional part of its layers turned on."""

from tests.support.checkpoints import write_checkpoint

_WINDOWED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 24,
    "layer_types": 2 * _WINDOWED["layer_types"],
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 301,
}
_GLOBAL_KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}

# Each name's `model_type`, and its differences from `SMALL`.
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "ministral3": ("ministral3", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 48}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3_vl": ("qwen3_vl", {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _EXPERTS | {"tie_word_embeddings": False}),
    "qwen3_next": ("qwen3_next", _HYBRID | _SHARED_EXPERT),
    "qwen3_5": ("qwen3_5", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe", _HYBRID | _SHARED_EXPERT),
    "glm4_moe": (
        "glm4_moe",
        {
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 48,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
            "attention_bias": True,
            "use_qk_norm": True,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        _WINDOWED
        | {"num_local_experts": 6, "intermediate_size": 48, "swiglu_limit": 2.0, "rope_parameters": _YARN},
    ),
    "gemma3": ("gemma3_text", _WINDOWED | {"query_pre_attn_scalar": 24}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4 | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | _GLOBAL_KEYS_ARE_VALUES
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48},
    ),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4 | _GLOBAL_KEYS_ARE_VALUES),
}


def write_family(directory, name, **settings):
    """Returns transformers' model in float32, for comparison."""
    model_type, family_settings = FAMILIES[name]
    return write_checkpoint(directory, model_type, **family_settings | settings)
