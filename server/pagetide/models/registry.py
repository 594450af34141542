"""The native families. Imports no torch, so that a config is checked before any weights download."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pagetide.models import config_defaults as defaults
from pagetide.models import layer_readers as readers
from pagetide.models.layer_config import LayerConfig


@dataclass(frozen=True)
class ModelEntry:
    model_class: str  # as module:name
    architectures: tuple[str, ...]  # the names of its text-only checkpoints
    config_defaults: dict[str, Any]  # what transformers assumes for fields that config.json omits
    read_layer: Callable[[dict[str, Any], int], LayerConfig] = readers.read_llama_layer
    config_overrides: dict[str, Any] = field(default_factory=dict)  # for fields that this family ignores
    # The values that it implements, for fields that `config.py` rejects by default. None allows any.
    supported_values: dict[str, tuple[object, ...] | None] = field(default_factory=dict)
    norm_offset: float = 0


_ALL_LAYERS_WINDOWED = {"max_window_layers": 0, "use_sliding_window": True}
_NO_EXPERTS = {"num_local_experts": 0}
_QWEN3_5_VALUES: dict[str, Any] = {
    "partial_rotary_factor": None,
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
}
_GEMMA_VALUES: dict[str, Any] = {
    "hidden_act": None,  # transformers reads only `hidden_activation`
    "attn_logit_softcapping": (),  # vLLM applies it and transformers does not
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": (False, "vision"),
}
_GEMMA4_VALUES = _GEMMA_VALUES | {"partial_rotary_factor": None, "per_layer_config": None}

# By the text model's `model_type`.
MODELS = {
    "llama": ModelEntry(
        "pagetide.models.llama:LlamaForCausalLM",
        ("LlamaForCausalLM",),
        defaults.LLAMA,
        config_overrides={"max_window_layers": 0},
    ),
    "mistral": ModelEntry(
        "pagetide.models.llama:LlamaForCausalLM",
        ("MistralForCausalLM",),
        defaults.MISTRAL,
        config_overrides=_ALL_LAYERS_WINDOWED,
    ),
    "ministral3": ModelEntry(
        "pagetide.models.llama:LlamaForCausalLM",
        ("Ministral3ForCausalLM",),
        defaults.MINISTRAL3,
        config_overrides=_ALL_LAYERS_WINDOWED,
    ),
    "mixtral": ModelEntry(
        "pagetide.models.mixtral:MixtralForCausalLM",
        ("MixtralForCausalLM",),
        defaults.MIXTRAL,
        readers.read_mixtral_layer,
        _ALL_LAYERS_WINDOWED,
    ),
    "qwen2": ModelEntry("pagetide.models.qwen2:Qwen2ForCausalLM", ("Qwen2ForCausalLM",), defaults.QWEN2),
    "qwen3": ModelEntry("pagetide.models.qwen3:Qwen3ForCausalLM", ("Qwen3ForCausalLM",), defaults.QWEN3),
    "qwen3_moe": ModelEntry(
        "pagetide.models.qwen3:Qwen3ForCausalLM",
        ("Qwen3MoeForCausalLM",),
        defaults.QWEN3_MOE,
        readers.read_qwen3_moe_layer,
        {"max_window_layers": 0, "shared_expert_intermediate_size": 0},
    ),
    "qwen3_vl_text": ModelEntry("pagetide.models.qwen3:Qwen3ForCausalLM", (), defaults.QWEN3_VL),
    "qwen3_vl_moe_text": ModelEntry(
        "pagetide.models.qwen3:Qwen3ForCausalLM",
        (),
        defaults.QWEN3_VL_MOE,
        readers.read_qwen3_moe_layer,
        {"norm_topk_prob": True, "shared_expert_intermediate_size": 0},
    ),
    "qwen3_next": ModelEntry(
        "pagetide.models.qwen3_5:Qwen3NextForCausalLM",
        ("Qwen3NextForCausalLM",),
        defaults.QWEN3_NEXT,
        readers.read_qwen3_5_layer,
        supported_values=_QWEN3_5_VALUES,
        norm_offset=1,
    ),
    "qwen3_5_text": ModelEntry(
        "pagetide.models.qwen3_5:Qwen3_5ForCausalLM",
        ("Qwen3_5ForCausalLM",),
        defaults.QWEN3_5,
        readers.read_qwen3_5_layer,
        _NO_EXPERTS,
        _QWEN3_5_VALUES,
        norm_offset=1,
    ),
    "qwen3_5_moe_text": ModelEntry(
        "pagetide.models.qwen3_5:Qwen3_5ForCausalLM",
        ("Qwen3_5MoeForCausalLM",),
        defaults.QWEN3_5_MOE,
        readers.read_qwen3_5_layer,
        {"norm_topk_prob": True, "mlp_only_layers": None, "decoder_sparse_step": 1},
        _QWEN3_5_VALUES,
        norm_offset=1,
    ),
    "glm4_moe": ModelEntry(
        "pagetide.models.glm4_moe:Glm4MoeForCausalLM",
        ("Glm4MoeForCausalLM",),
        defaults.GLM4_MOE,
        readers.read_glm4_moe_layer,
        supported_values={"partial_rotary_factor": None},
    ),
    "gpt_oss": ModelEntry(
        "pagetide.models.gpt_oss:GptOssForCausalLM",
        ("GptOssForCausalLM",),
        defaults.GPT_OSS,
        readers.read_gpt_oss_layer,
        {"use_sliding_window": True},
    ),
    "gemma3_text": ModelEntry(
        "pagetide.models.gemma3:Gemma3ForCausalLM",
        ("Gemma3ForCausalLM",),
        defaults.GEMMA3,
        readers.read_gemma3_layer,
        supported_values=_GEMMA_VALUES,
        norm_offset=1,
    ),
    "gemma4_text": ModelEntry(
        "pagetide.models.gemma4:Gemma4ForCausalLM",
        ("Gemma4ForCausalLM",),
        defaults.GEMMA4,
        readers.read_gemma4_layer,
        supported_values=_GEMMA4_VALUES,
    ),
    "gemma4_unified_text": ModelEntry(
        "pagetide.models.gemma4:Gemma4ForCausalLM",
        ("Gemma4UnifiedForCausalLM",),
        defaults.GEMMA4_UNIFIED,
        readers.read_gemma4_layer,
        {"hidden_size_per_layer_input": 0, "enable_moe_block": False},
        _GEMMA4_VALUES,
    ),
}


@dataclass(frozen=True)
class WrapperEntry:
    """A multimodal checkpoint, of which the text model in `text_config` is served."""

    architecture: str
    text_model_type: str  # if `text_config` names none


# By the wrapper's `model_type`.
WRAPPERS = {
    "mistral3": WrapperEntry("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_vl": WrapperEntry("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": WrapperEntry("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "qwen3_5": WrapperEntry("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": WrapperEntry("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "gemma3": WrapperEntry("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": WrapperEntry("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": WrapperEntry("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
}


def find_native_model(fields: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Return the key in `MODELS` and the text model's fields, or None if no native family fits."""
    architecture = (fields.get("architectures") or [None])[0]
    wrapper = WRAPPERS.get(fields.get("model_type", ""))
    if wrapper and "text_config" in fields:
        text_fields = fields["text_config"] or {}
        model_type = text_fields.get("model_type", wrapper.text_model_type)
        if model_type not in MODELS or architecture not in (
            None,
            wrapper.architecture,
            *MODELS[model_type].architectures,
        ):
            return None
        inherited = (
            "dtype",
            "torch_dtype",
            "quantization_config",
            "compression_config",
            "tie_word_embeddings",
        )
        return model_type, text_fields | {name: fields[name] for name in inherited if fields.get(name)}
    if architecture is None:
        return (fields["model_type"], fields) if fields["model_type"] in MODELS else None
    return next(((key, fields) for key, entry in MODELS.items() if architecture in entry.architectures), None)
