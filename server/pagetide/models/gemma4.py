"""Gemma 4: Gemma 3's decoder, with shared KV, per-layer embeddings, and experts beside the MLP."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pagetide.distributed.shard import Shard
from pagetide.layers.attention import AttentionOptions
from pagetide.layers.context import ForwardContext
from pagetide.layers.embedding import Embedding, split_vocabulary
from pagetide.layers.loading import LoadContext, Projection
from pagetide.layers.moe import SparseMoE, read_experts, read_router_weight
from pagetide.layers.norm import RMSNorm
from pagetide.models.config import ModelConfig
from pagetide.models.gemma3 import Gemma3ForCausalLM, GemmaDecoderLayer
from pagetide.models.layer_config import AttentionConfig, LayerConfig, MoEConfig
from pagetide.models.llama import DecoderLayer
from pagetide_kernels import GELU_TANH, RouterConfig, RouterWeights
from pagetide_kernels.ops import ElementwiseOps


@dataclass(frozen=True)
class Gemma4MoELayer:
    """The dense MLP and the experts each normalize their own input and output."""

    dense: GemmaDecoderLayer
    post_dense_norm: RMSNorm
    router_norm: RMSNorm
    pre_experts_norm: RMSNorm
    moe: SparseMoE
    post_experts_norm: RMSNorm
    elementwise: ElementwiseOps

    def __call__(self, residual: Tensor, update: Tensor | None, context: ForwardContext) -> Tensor:
        dense_output = self.post_dense_norm(self.dense.run_blocks(residual, update, context))
        routed_output = self.moe(self.pre_experts_norm(residual), context, self.router_norm(residual))
        total = self.elementwise.add_and_scale(
            dense_output, self.post_experts_norm(routed_output), 1, torch.float32
        )
        return self.dense.post_feedforward_layernorm(total)


class PerLayerEmbedding:
    """A layer's own embedding of each token, gated by the residual stream."""

    def __init__(self, config: ModelConfig, context: LoadContext, index: int, table: Embedding) -> None:
        self._table, self._kernels = table, context.kernels
        name, hidden = f"model.layers.{index}", Shard.from_size(config.hidden_size)
        size, eps = config.layers[index].per_layer_input_size, config.rms_norm_eps
        own_outputs, inner = _select_layer(config, index), Shard.from_size(size)
        self._input_projection, self._gate, self._output_projection = (
            context.linear_method.load_linear([Projection(context.weights, *each)])
            for each in (
                ("model.per_layer_model_projection", own_outputs, hidden),
                (f"{name}.per_layer_input_gate", inner, hidden),
                (f"{name}.per_layer_projection", hidden, inner),
            )
        )
        # Dividing the projection by sqrt(hidden size) before its norm equals multiplying the norm's epsilon.
        self._input_norm = RMSNorm.from_checkpoint(
            context, "model.per_layer_projection_norm", size, eps * config.hidden_size
        )
        self._output_norm = RMSNorm.from_checkpoint(
            context, f"{name}.post_per_layer_input_norm", config.hidden_size, eps
        )

    def __call__(self, residual: Tensor, local_token_ids: Tensor, embeddings: Tensor) -> Tensor:
        ops, dtype = self._kernels.elementwise, self._kernels.dtype
        projected = self._input_norm(self._input_projection(embeddings))
        layer_input = ops.add_and_scale(
            self._table.look_up_rows(local_token_ids), projected, math.sqrt(0.5), dtype
        )
        gate = self._gate(ops.add_and_scale(residual, None, 1, dtype))
        return self._output_norm(
            self._output_projection(ops.apply_gated_activation(gate, layer_input, GELU_TANH))
        )


class Gemma4ForCausalLM(Gemma3ForCausalLM):
    def __init__(self, config: ModelConfig, context: LoadContext) -> None:
        # These tables are about half of a small model, so they load while there is memory to pack them.
        indices = range(config.num_layers if config.layers[0].per_layer_input_size else 0)
        tables = [_load_per_layer_table(config, context, index) for index in indices]
        self._per_layer_embeddings = [PerLayerEmbedding(config, context, *each) for each in enumerate(tables)]
        self._layer_scalars: list[float] = []
        super().__init__(config, context)

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        ops, per_layer_embeddings = self.context.kernels.elementwise, self._per_layer_embeddings
        residual = self.embed_tokens(token_ids)
        if per_layer_embeddings:
            embeddings = ops.add_and_scale(residual, None, 1, self.context.kernels.dtype)
        for index, layer in enumerate(self.layers):
            update = layer(residual, None, context)
            if per_layer_embeddings:
                residual = ops.add_and_scale(residual, update, 1, torch.float32)
                update = per_layer_embeddings[index](residual, token_ids, embeddings)
            residual = ops.add_and_scale(residual, update, self._layer_scalars[index], torch.float32)
        return self.norm(residual)

    def load_layer(self, name: str, layer: LayerConfig) -> DecoderLayer:
        weights = self.context.weights
        self._layer_scalars.append(float(weights.read_tensor(f"{name}.layer_scalar", 1)))
        if isinstance(layer.mixer, AttentionConfig) and layer.mixer.shares_kv:
            weights.skip_tensors(f"{name}.self_attn.{each}." for each in ("k_proj", "v_proj", "k_norm"))
        dense = self.load_gemma_layer(name, layer)
        return self._load_moe_layer(name, dense, layer.moe) if layer.moe else dense

    def get_attention_options(self, attention: AttentionConfig) -> AttentionOptions:
        keys_are_values = bool(self.config.hf_config["attention_k_eq_v"]) and not attention.sliding_window
        options = super().get_attention_options(attention)
        return replace(options, value_norm=True, keys_are_values=keys_are_values)

    def _load_moe_layer(self, name: str, dense: GemmaDecoderLayer, moe: MoEConfig) -> Gemma4MoELayer:
        context, hidden_size = self.context, self.config.hidden_size
        router_scale = context.load_vector(f"{name}.router.scale", Shard.from_size(hidden_size))
        router = RouterWeights(
            read_router_weight(context, f"{name}.router.proj", moe.num_experts, hidden_size),
            expert_scales=context.weights.read_tensor(f"{name}.router.per_expert_scale", moe.num_experts),
        )
        experts = read_experts(
            context, f"{name}.experts", moe.num_experts, hidden_size, moe.intermediate_size
        )
        return Gemma4MoELayer(
            dense,
            self.load_norm(f"{name}.post_feedforward_layernorm_1"),
            RMSNorm(context, router_scale / math.sqrt(hidden_size), self.config.rms_norm_eps),
            self.load_norm(f"{name}.pre_feedforward_layernorm_2"),
            SparseMoE(context, router, RouterConfig(moe.top_k), experts, GELU_TANH),
            self.load_norm(f"{name}.post_feedforward_layernorm_2"),
            context.kernels.elementwise,
        )


def _load_per_layer_table(config: ModelConfig, context: LoadContext, index: int) -> Embedding:
    columns = _select_layer(config, index)
    vocabulary = split_vocabulary(config.vocab_size, context.tp_group.rank, context.tp_group.size)
    projection = Projection(context.weights, "model.embed_tokens_per_layer", vocabulary, columns)
    return Embedding(
        context,
        context.linear_method.load_embedding(projection),
        config.vocab_size,
        math.sqrt(columns.padded_size),
    )


def _select_layer(config: ModelConfig, index: int) -> Shard:
    layer = Shard.from_split(config.num_layers, index, config.num_layers)
    return layer.repeat_indices(config.layers[index].per_layer_input_size)
