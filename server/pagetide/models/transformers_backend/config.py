"""Describes a traced model as a `ModelConfig`, for memory estimates, sharding and the self-check."""

import math
from typing import Any

from pagetide.layers.quantization.config import read_quantization_config
from pagetide.models.config import ModelConfig
from pagetide.models.layer_config import AttentionConfig, LayerConfig, MoEConfig
from pagetide.models.transformers_backend.analysis import analyze_model, pad_size
from pagetide.models.transformers_backend.skeleton import get_linear_shape

MODEL_CLASS = "pagetide.models.transformers_backend.model:TransformersForCausalLM"


def create_model_config(fields: dict[str, Any]) -> ModelConfig:
    """Raises UnsupportedModelError if the backend cannot reproduce this config."""
    analysis = analyze_model(fields)
    model, head = analysis.model, analysis.head
    text_config = model.config.get_text_config()
    hidden_size = text_config.hidden_size

    # The model's own code computes the rotation, so these parameters serve only the self-check.
    rope_parameters = {"rope_type": "default", "rope_theta": 1e4}
    mixers: list[AttentionConfig] = []
    experts_by_layer: dict[int, MoEConfig] = {}
    for call in analysis.trace.list_calls("attention", "experts"):
        if spec := analysis.attention_specs.get(call):
            mixers.append(AttentionConfig(*spec.shape, rope_parameters, spec.window))
        else:
            experts = analysis.experts[call.name]
            moe = MoEConfig(experts.num_experts, experts.top_k, experts.intermediate_size)
            experts_by_layer[len(mixers) - 1] = moe

    # Each layer gets a gated MLP of the size that accounts for the remaining matrices.
    linear_names = {call.name for call in analysis.trace.list_calls("linear")} - {head.lm_head_name}
    width = (
        sum(math.prod(get_linear_shape(model.get_submodule(name))) for name in linear_names) // hidden_size
    )
    width -= sum(mixer.projection_width for mixer in mixers)
    intermediate_size = pad_size(max(0, width) // (3 * len(mixers)))
    return ModelConfig(
        model_class=MODEL_CLASS,
        vocab_size=analysis.trace.logits.shape[1],
        hidden_size=hidden_size,
        layers=tuple(
            LayerConfig(mixer, intermediate_size, experts_by_layer.get(index))
            for index, mixer in enumerate(mixers)
        ),
        max_positions=analysis.context_length,
        rms_norm_eps=getattr(text_config, "rms_norm_eps", None) or 1e-6,
        tie_word_embeddings=f"{head.lm_head_name}.weight" in model.all_tied_weights_keys,
        dtype=fields.get("dtype") or fields.get("torch_dtype") or "float32",
        hf_config=fields,
        self_check_class="pagetide.models.mixtral:MixtralForCausalLM",
        supports_cuda_graphs=not analysis.trace.host_functions,
        quantization=read_quantization_config(fields),
    )
