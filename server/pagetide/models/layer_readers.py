"""Reads each family's `LayerConfig` from `config.json`, whose omitted fields have their defaults by now."""

from dataclasses import replace
from typing import Any

from pagetide.errors import StartupError
from pagetide.models.layer_config import AttentionConfig, DeltaNetConfig, LayerConfig, MoEConfig
from pagetide.models.rope_config import parse_rope_parameters

type Fields = dict[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_DELTA_NET_HEAD_DIMS = (16, 32, 64, 128, 256)


def read_llama_layer(fields: Fields, index: int) -> LayerConfig:
    return LayerConfig(_read_windowed_attention(fields, index), read_size(fields, "intermediate_size"))


def read_mixtral_layer(fields: Fields, index: int) -> LayerConfig:
    moe = _read_moe(fields, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    return LayerConfig(_read_windowed_attention(fields, index), 0, moe)


def read_gpt_oss_layer(fields: Fields, index: int) -> LayerConfig:
    layer_types = _get_layer_types(fields, SLIDING, interval=2)
    return read_mixtral_layer(fields | {"layer_types": layer_types}, index)


def read_glm4_moe_layer(fields: Fields, index: int) -> LayerConfig:
    attention = _read_attention(fields, None)
    if index < fields["first_k_dense_replace"]:
        return LayerConfig(attention, read_size(fields, "intermediate_size"))
    moe = _read_moe(fields, "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
    group_size, remainder = divmod(moe.num_experts, read_size(fields, "n_group"))
    if remainder or group_size < 2 or read_size(fields, "topk_group") * group_size < moe.top_k:
        raise ValueError(
            "n_group and topk_group must select equal groups of at least num_experts_per_tok experts"
        )
    return LayerConfig(attention, moe.intermediate_size * (fields["n_shared_experts"] or 0), moe)


def read_qwen3_moe_layer(fields: Fields, index: int) -> LayerConfig:
    return _add_qwen_mlp(fields, index, _read_windowed_attention(fields, index))


def read_qwen3_5_layer(fields: Fields, index: int) -> LayerConfig:
    """Also Qwen3-Next's. Linear attention takes three layers of four."""
    if _get_layer_types(fields, LINEAR, fields["full_attention_interval"])[index] == FULL:
        return _add_qwen_mlp(fields, index, replace(_read_attention(fields, None), has_output_gate=True))
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    delta_net = DeltaNetConfig(*(read_size(fields, f"linear_{name}") for name in names))
    if delta_net.num_value_heads % delta_net.num_key_heads:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
    if not {delta_net.key_dim, delta_net.value_dim} <= set(_DELTA_NET_HEAD_DIMS):
        raise StartupError(
            f"linear_key_head_dim={delta_net.key_dim} and linear_value_head_dim={delta_net.value_dim} "
            f"are not supported: use a model with each in {_DELTA_NET_HEAD_DIMS}."
        )
    return _add_qwen_mlp(fields, index, delta_net)


def read_gemma3_layer(fields: Fields, index: int) -> LayerConfig:
    layer_type = _get_layer_types(fields, SLIDING, fields["sliding_window_pattern"])[index]
    # In transformers 4, `rope_theta` and `rope_scaling` are the full attention layers'.
    rope = {"rope_theta": fields["rope_local_base_freq" if layer_type == SLIDING else "rope_theta"]}
    rope |= (fields.get("rope_parameters") or {}).get(layer_type) or {}
    rope |= (layer_type == FULL and fields.get("rope_scaling")) or {}
    attention, scale = (
        _read_gemma_attention(fields, layer_type, rope),
        fields["query_pre_attn_scalar"] ** -0.5,
    )
    return LayerConfig(replace(attention, scale=scale), read_size(fields, "intermediate_size"))


def read_gemma4_layer(fields: Fields, index: int) -> LayerConfig:
    layer_types = [*_get_layer_types(fields, SLIDING, interval=6)[: fields["num_hidden_layers"] - 1], FULL]
    layer_type, num_cached_layers = layer_types[index], len(layer_types) - fields["num_kv_shared_layers"]
    shares_kv = index >= num_cached_layers
    if shares_kv and layer_type not in layer_types[: max(0, num_cached_layers)]:
        raise ValueError(
            f"num_kv_shared_layers leaves no {layer_type} layer whose cache layer {index} can read"
        )
    attention = _read_gemma_attention(
        fields | _get_gemma4_head_sizes(fields, index, layer_type),
        layer_type,
        fields["rope_parameters"][layer_type],
    )
    per_layer_input_size = fields["hidden_size_per_layer_input"] or 0
    if per_layer_input_size and fields["vocab_size_per_layer_input"] != fields["vocab_size"]:
        raise StartupError(
            "vocab_size_per_layer_input differs from vocab_size: use a model where they are equal."
        )
    return LayerConfig(
        replace(attention, scale=1.0, shares_kv=shares_kv),
        read_size(fields, "intermediate_size") * (2 if shares_kv and fields["use_double_wide_mlp"] else 1),
        _read_moe(fields, "num_experts", "top_k_experts", "moe_intermediate_size")
        if fields["enable_moe_block"]
        else None,
        per_layer_input_size,
    )


def read_size(fields: Fields, name: str) -> int:
    if type(value := fields[name]) is not int or value < 1:
        raise ValueError(f"{name}={value!r} must be a positive integer")
    return value


def _read_attention(fields: Fields, sliding_window: int | None) -> AttentionConfig:
    num_heads = read_size(fields, "num_attention_heads")
    num_kv_heads = fields.get("num_key_value_heads") or num_heads
    if num_kv_heads < 0 or num_heads % num_kv_heads:
        raise ValueError(f"num_key_value_heads={num_kv_heads} must divide num_attention_heads={num_heads}")
    head_dim = read_size(fields, "head_dim") if fields.get("head_dim") else fields["hidden_size"] // num_heads
    return AttentionConfig(num_heads, num_kv_heads, head_dim, parse_rope_parameters(fields), sliding_window)


def _read_windowed_attention(fields: Fields, index: int) -> AttentionConfig:
    # A `sliding_window` of 0 disables it, as in vLLM.
    has_window = fields.get("use_sliding_window") and fields.get("sliding_window")
    window = read_size(fields, "sliding_window") if has_window else None
    if fields.get("layer_types"):
        is_sliding = _get_layer_types(fields, SLIDING, interval=1)[index] == SLIDING
    else:
        is_sliding = window is not None and index >= fields.get("max_window_layers", 0)
    return _read_attention(fields, window if is_sliding else None)


def _read_gemma_attention(fields: Fields, layer_type: str, rope: Fields) -> AttentionConfig:
    window = read_size(fields, "sliding_window") if layer_type == SLIDING else None
    return _read_attention(fields | {"rope_scaling": rope}, window)


def _get_gemma4_head_sizes(fields: Fields, index: int, layer_type: str) -> Fields:
    """Checkpoints were published with `global_` fields, which transformers saves as `per_layer_config`."""
    if "per_layer_config" in fields:
        sizes = {int(key): value for key, value in (fields["per_layer_config"] or {}).items()}.get(index, {})
        if unsupported := sorted(sizes.keys() - {"head_dim", "num_key_value_heads"}):
            raise StartupError(
                f"per_layer_config sets {unsupported}: use a model where it sets only head sizes."
            )
        return sizes
    if layer_type == SLIDING:
        return {}
    num_kv_heads = fields["attention_k_eq_v"] and fields.get("num_global_key_value_heads")
    return {
        "head_dim": fields["global_head_dim"],
        "num_key_value_heads": num_kv_heads or fields["num_key_value_heads"],
    }


def _add_qwen_mlp(fields: Fields, index: int, mixer: AttentionConfig | DeltaNetConfig) -> LayerConfig:
    experts_field = "num_local_experts" if "num_local_experts" in fields else "num_experts"
    is_dense = index in (fields.get("mlp_only_layers") or ()) or (index + 1) % fields.get(
        "decoder_sparse_step", 1
    )
    if is_dense or not fields.get(experts_field):
        return LayerConfig(mixer, read_size(fields, "intermediate_size"))
    moe = _read_moe(fields, experts_field, "num_experts_per_tok", "moe_intermediate_size")
    return LayerConfig(mixer, fields.get("shared_expert_intermediate_size") or 0, moe)


def _read_moe(fields: Fields, *names: str) -> MoEConfig:
    moe = MoEConfig(*(read_size(fields, name) for name in names))
    if moe.top_k > moe.num_experts:
        raise ValueError(f"{names[1]}={moe.top_k} exceeds {names[0]}={moe.num_experts}")
    return moe


def _get_layer_types(fields: Fields, other_type: str, interval: int) -> list[str]:
    """Without `layer_types`, each `interval` layers end in full attention, and the rest are `other_type`."""
    if not (layer_types := fields.get("layer_types")):
        return [
            other_type if (index + 1) % interval else FULL for index in range(fields["num_hidden_layers"])
        ]
    layer_types = [FULL if each == "attention" else each for each in layer_types]
    if unsupported := sorted(set(layer_types) - {FULL, other_type}):
        raise StartupError(
            f"layer_types {unsupported} in config.json are not supported: "
            f"use a model with {FULL} and {other_type}."
        )
    return layer_types
