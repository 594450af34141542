"""Builds the registered model class for a config, from a checkpoint or from random weights."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol

from torch import Tensor

from pagetide.config.engine import EngineConfig
from pagetide.distributed.group import TensorParallelGroup
from pagetide.layers.context import CachedLayer, ForwardContext
from pagetide.layers.loading import LoadContext, Weights
from pagetide.layers.quantization.registry import create_linear_method
from pagetide.models.config import ModelConfig
from pagetide.models.weights import Checkpoint, RandomWeights
from pagetide_kernels import Kernels


class CausalLM(Protocol):
    """A model class is constructed from a `ModelConfig` and a `LoadContext`."""

    context: LoadContext
    cached_layers: list[CachedLayer]  # in the order that they run

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        """Returns hidden states [tokens, hidden], of which the first `context.num_output_rows` are valid."""

    def compute_logits(self, hidden_states: Tensor) -> Tensor: ...


def load_model(
    config: EngineConfig, model_config: ModelConfig, kernels: Kernels, group: TensorParallelGroup
) -> CausalLM:
    """This rank's shard. `config.model` must be a local directory."""
    weights = RandomWeights(model_config) if config.load_format == "dummy" else Checkpoint(Path(config.model))
    model = create_model(model_config, weights, kernels, config.quantization, group, config.kv_cache_dtype)
    if isinstance(weights, Checkpoint):
        weights.reject_unread_tensors(model_config.num_layers)
    return model


def create_model(
    config: ModelConfig,
    weights: Weights,
    kernels: Kernels,
    quantization: str | None = None,
    group: TensorParallelGroup | None = None,
    kv_cache_dtype: str = "auto",
) -> CausalLM:
    is_random = isinstance(weights, RandomWeights)
    linear_method = create_linear_method(kernels, quantization, config.quantization, is_random=is_random)
    return resolve_name(config.model_class)(
        config, LoadContext(weights, kernels, linear_method, group or TensorParallelGroup(), kv_cache_dtype)
    )
