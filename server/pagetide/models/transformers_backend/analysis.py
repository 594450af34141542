"""Decides from `config.json` alone whether the backend reproduces a model, and derives its attention layers.

In serving, each token is a batch row with its own position, and only attention sees other tokens. So the
model is traced that way and as one sequence, and every stub must receive the same inputs in both.
"""

import math
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pagetide.models.rope_config import derive_context_length
from pagetide.models.transformers_backend.allowlist import UnsupportedModelError
from pagetide.models.transformers_backend.patterns import ExpertsPattern, match_experts
from pagetide.models.transformers_backend.skeleton import LazyMask, build_skeleton
from pagetide.models.transformers_backend.tracing import (
    RECURRENT_LAYERS_CAUSE,
    TOKEN_SCALES,
    Call,
    CallKind,
    ParameterName,
    Trace,
    TraceError,
    is_close,
    trace_model,
)
from pagetide.models.weights import strip_wrapper_prefix
from pagetide_kernels import AttentionShape

ALIGNMENT = 16  # of the head dimension, and of a linear layer's inputs
FORWARD_FAILURE_CAUSE = "transformers fails to run it, with"
_SEQUENCE_LENGTH = 7
_STUB_KINDS: tuple[CallKind, ...] = "linear", "embedding", "experts", "attention", "rotary"
_SINK_OPTIONS = "s_aux", "sinks"
# The mask decides causality and the window, as in transformers' eager attention.
_KNOWN_OPTIONS = {"attention_mask", "scaling", "softcap", "sliding_window", "is_causal", "position_ids"}
_MAX_HEAD_DIM = 512
_RECURRENT_LAYER_TYPES = {"conv", "hybrid", "linear_attention", "mamba", "recurrent"}


class AttentionSpec(NamedTuple):
    shape: AttentionShape  # with the head dimension padded for the kernels
    scale: float
    window: int | None
    softcap: float | None
    sinks_name: str | None
    module_name: str  # as in a text-only checkpoint


class HeadSpec(NamedTuple):
    """logits = softcap * tanh(scale * lm_head(x) / softcap)"""

    embedding_name: str
    lm_head_name: str
    scale: float
    softcap: float | None


@dataclass(frozen=True)
class Analysis:
    model: PreTrainedModel
    trace: Trace  # with a batch row for each token
    context_length: int
    attention_specs: dict[Call, AttentionSpec]  # in the order that they run
    experts: dict[str, ExpertsPattern]
    head: HeadSpec


def analyze_model(fields: dict[str, Any]) -> Analysis:
    """Raises UnsupportedModelError, with the cause."""
    name = (fields.get("architectures") or [fields["model_type"]])[0]
    try:
        return _analyze_skeleton(build_skeleton(fields))
    except TraceError as error:
        raise UnsupportedModelError(name, str(error)) from None
    except Exception as error:  # a model's own code may raise anything
        message = " ".join(str(error).split())[:200]
        cause = f"{FORWARD_FAILURE_CAUSE} {type(error).__name__}: {message}"
        if LazyMask.__name__ in message:
            cause = "it computes on its attention mask, as ALiBi and sparse attention do"
        raise UnsupportedModelError(name, cause) from error


def pad_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _analyze_skeleton(model: PreTrainedModel) -> Analysis:
    source_modules = {sys.modules[type(module).__module__] for module in model.modules()}
    source_modules = {each for each in source_modules if each.__name__.startswith("transformers.models.")}
    if not any(hasattr(each, "ALL_ATTENTION_FUNCTIONS") for each in source_modules):
        raise TraceError("it does not use transformers' attention interface")
    text_config = model.config.get_text_config()
    for name in "layer_types", "layers_block_type":
        if _RECURRENT_LAYER_TYPES.intersection(getattr(text_config, name, None) or ()):
            raise TraceError(RECURRENT_LAYERS_CAUSE)
    context_length = _get_context_length(text_config)
    sequence = trace_model(model, context_length, _SEQUENCE_LENGTH, None)
    # The sequence's tokens, in a batch with others from all over the context.
    far_positions = torch.linspace(_SEQUENCE_LENGTH, context_length - 1, len(TOKEN_SCALES) - _SEQUENCE_LENGTH)
    positions = torch.cat([torch.arange(_SEQUENCE_LENGTH), far_positions]).int().clamp(max=context_length - 1)
    trace = trace_model(model, context_length, len(positions), positions)
    if not trace.list_calls("attention"):
        raise TraceError("it does not use transformers' attention interface")
    _check_token_independence(sequence, trace)

    find_window = cache(lambda mask: _find_window(mask, context_length))
    attention_specs = {
        call: _create_attention_spec(call, find_window(masked_call.options["attention_mask"]))
        for call, masked_call in zip(
            trace.list_calls("attention"), sequence.list_calls("attention"), strict=True
        )
    }
    experts = {call.name: match_experts(model, call) for call in trace.list_calls("experts")}
    return Analysis(model, trace, context_length, attention_specs, experts, _create_head_spec(model, trace))


def _get_context_length(config: Any) -> int:
    fields = config.to_dict()
    length = getattr(config, "max_position_embeddings", None) or fields.get("max_target_positions")
    if not length or length < 0:
        raise TraceError("its config declares no context length")
    fields["max_position_embeddings"] = length
    rope = fields.get("rope_parameters") or {}
    defaults = {"rope_type": "default", "factor": 1, "original_max_position_embeddings": length}
    return min(
        derive_context_length(fields, defaults | {key: value for key, value in each.items() if value})
        for each in [value for value in rope.values() if isinstance(value, dict)] or [rope]
    )


def _check_token_independence(sequence: Trace, batch: Trace) -> None:
    expected_calls, calls = sequence.list_calls(*_STUB_KINDS), batch.list_calls(*_STUB_KINDS)
    if [call.name for call in calls] != [call.name for call in expected_calls]:
        raise TraceError("the layers that it runs depend on the batch")
    for call, expected_call in zip(calls, expected_calls, strict=True):
        for actual, expected in zip(call.inputs, expected_call.inputs, strict=True):
            is_finite = expected.flatten(1).isfinite().all(1)  # products of the largest stubs may overflow
            if not is_finite.any():
                raise TraceError("its activations overflow in the trace")
            if is_close(actual[:_SEQUENCE_LENGTH][is_finite], expected[is_finite]):
                continue
            if call.kind in ("embedding", "rotary"):
                raise TraceError("its positions are offset, or do not come from position_ids")
            raise TraceError("a token's output depends on its batch or on other tokens outside attention")


def _find_window(mask: object, context_length: int) -> int | None:
    if not isinstance(mask, LazyMask):
        raise TraceError("it builds its own attention mask, as sparse attention does")
    key_positions = torch.arange(context_length)
    window = int(mask.compute_row(context_length - 1, key_positions).sum())
    for position in {0, 1, window - 1, window, context_length // 3, context_length - 2, context_length - 1}:
        expected = (key_positions <= position) & (key_positions > position - window)
        if position < context_length and not torch.equal(mask.compute_row(position, key_positions), expected):
            raise TraceError("its attention mask is neither causal nor a sliding window")
    return window if window < context_length else None


def _create_attention_spec(call: Call, window: int | None) -> AttentionSpec:
    (_, num_heads, key_dim), (_, num_kv_heads, _), (_, num_value_heads, value_dim) = (
        each.shape for each in call.inputs
    )
    head_dim = pad_size(max(key_dim, value_dim))
    if num_value_heads != num_kv_heads or num_heads % num_kv_heads or head_dim > _MAX_HEAD_DIM:
        raise TraceError(
            f"its attention has {num_heads} heads and {num_kv_heads} KV heads of size {head_dim}"
        )
    options, sinks_name = call.options, None
    for name, value in options.items():
        if name in _SINK_OPTIONS and isinstance(value, ParameterName):
            sinks_name = str(value)
        elif name not in _KNOWN_OPTIONS and isinstance(value, Tensor | ParameterName):
            raise TraceError(f"its attention takes {name}, which paged attention does not implement")
    scale = key_dim**-0.5 if options.get("scaling") is None else float(options["scaling"])
    softcap = float(options["softcap"]) if options.get("softcap") else None
    return AttentionSpec(
        AttentionShape(num_heads, num_kv_heads, head_dim),
        scale,
        window,
        softcap,
        sinks_name,
        strip_wrapper_prefix(call.name),
    )


def _create_head_spec(model: PreTrainedModel, trace: Trace) -> HeadSpec:
    embedding, lm_head = model.get_input_embeddings(), trace.list_calls(*_STUB_KINDS)[-1]
    names = [
        call.name for call in trace.list_calls("embedding") if model.get_submodule(call.name) is embedding
    ]
    if not names or lm_head.kind != "linear" or lm_head.outputs[0].shape != trace.logits.shape:
        raise TraceError("it has no single token embedding and LM head")
    # The smallest value gives the scale, and the largest the cap.
    raw_logits, logits = lm_head.outputs[0], trace.logits
    smallest = raw_logits.abs().masked_fill(raw_logits == 0, math.inf).argmin()
    scale = float(logits.flatten()[smallest] / raw_logits.flatten()[smallest])
    scale, softcap = 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, float(logits.max())
    if scale > 0 and is_close(logits, scale * raw_logits):
        return HeadSpec(names[0], lm_head.name, scale, None)
    if scale > 0 and is_close(logits, softcap * torch.tanh(scale * raw_logits / softcap)):
        return HeadSpec(names[0], lm_head.name, scale, softcap)
    raise TraceError("it transforms its logits by something other than a scale or a softcap")
