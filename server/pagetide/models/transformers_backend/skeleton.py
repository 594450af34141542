"""Builds transformers' model on the meta device, and classifies the modules that Pagetide replaces."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AttentionInterface, AutoModelForCausalLM, PreTrainedModel
from transformers.masking_utils import AttentionMaskInterface
from transformers.pytorch_utils import Conv1D

# transformers creates masks only for the second of these attention implementations.
_WITHOUT_MASKS, _WITH_MASKS = "pagetide", "pagetide_masks"
_attention_function: ContextVar[Callable[..., Tensor]] = ContextVar("attention_function")


class LazyMask:
    """Stands in for a mask tensor, so that the mask can be evaluated at any position."""

    def __init__(self, mask_function: Callable[..., Tensor], **_: object) -> None:
        self._mask_function = mask_function

    def compute_row(self, query_position: int, key_positions: Tensor) -> Tensor:
        zero = torch.tensor(0)
        row = self._mask_function(zero, zero, torch.tensor(query_position), key_positions)
        return row.expand(len(key_positions))


class ReplaceableEmbedding(nn.Embedding):
    """Precedes `nn.Embedding` in a module's MRO, so that a subclass's scale or offset still applies."""

    look_up_rows: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up_rows(input)


def build_skeleton(fields: dict[str, Any]) -> PreTrainedModel:
    """A float32 model in which only the buffers that no checkpoint stores have values."""
    # Without `auto_map`, no code in the model's repository can be selected.
    fields = copy.deepcopy({name: value for name, value in fields.items() if name != "auto_map"})
    if fields["model_type"] == "mistral" and "layer_types" in fields:  # as `AutoConfig` does
        fields["model_type"] = "ministral"
    config_class = CONFIG_MAPPING[fields["model_type"]]
    config = config_class.from_dict(config_class._decode_special_floats(fields))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_meta:  # a few constructors ignore the default device
            tensor = set_tensor(model, name, tensor.to("meta"))
        tensor._is_hf_initialized = True
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := getattr(module, name)) is not None:
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    for module in model.modules():
        if type(module) is nn.Embedding:
            module.__class__ = ReplaceableEmbedding
        elif isinstance(module, nn.Embedding):
            module.__class__ = type(type(module).__name__, (type(module), ReplaceableEmbedding), {})
        elif isinstance(module, PreTrainedModel):  # it would read the token ids on the host
            vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
    return model.eval().requires_grad_(False)


def set_tensor(model: nn.Module, name: str, value: Tensor) -> Tensor:
    """Replace a parameter or a buffer, and return the new one."""
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    if attribute in module._parameters:
        value = nn.Parameter(value, requires_grad=False)
    setattr(module, attribute, value)
    return value


def select_attention_implementation(model: nn.Module, *, creates_masks: bool) -> None:
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = _WITH_MASKS if creates_masks else _WITHOUT_MASKS  # type: ignore[union-attr]


@contextmanager
def redirect_attention(function: Callable[..., Tensor]) -> Iterator[None]:
    """`function(query, key, value, attention_mask, **options)` returns [batch, length, heads, head dim]."""
    token = _attention_function.set(function)
    try:
        yield
    finally:
        _attention_function.reset(token)


def is_linear(module: nn.Module) -> bool:
    """A subclass with its own forward pass is a router, except for Falcon's."""
    return (
        type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"
    )


def get_linear_shape(module: Any) -> tuple[int, int]:
    """(outputs, inputs)"""
    return (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)


def is_experts(module: nn.Module) -> bool:
    """Whether it implements transformers' experts interface."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def is_rotary_embedding(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in module._buffers) and (
        list(inspect.signature(type(module).forward).parameters)[2:3] == ["position_ids"]
    )


def evaluate_rotary_embedding(module: nn.Module, positions: Tensor, options: tuple[Any, ...]) -> list[Tensor]:
    """Its outputs, each with a row for each position. `options` are the arguments after `position_ids`."""
    outputs = type(module).forward(module, torch.zeros(1), positions[None].long(), *options)
    return [output[0] for output in (outputs if isinstance(outputs, tuple) else [outputs])]


def _dispatch_attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _attention_function.get()(*args, **kwargs), None


AttentionInterface.register(_WITHOUT_MASKS, _dispatch_attention)
AttentionInterface.register(_WITH_MASKS, _dispatch_attention)
AttentionMaskInterface.register(_WITH_MASKS, LazyMask)
