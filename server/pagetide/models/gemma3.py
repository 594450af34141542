"""Gemma 3: a norm before and after each block, GeGLU, scaled embeddings, and a window in most layers."""

import math
from dataclasses import dataclass

from torch import Tensor

from pagetide.layers.attention import AttentionOptions
from pagetide.layers.context import Block, ForwardContext
from pagetide.layers.mlp import GatedMLP
from pagetide.layers.norm import RMSNorm
from pagetide.models.layer_config import AttentionConfig, LayerConfig
from pagetide.models.llama import DecoderLayer, LlamaForCausalLM
from pagetide_kernels import GELU_TANH


@dataclass(frozen=True)
class GemmaDecoderLayer:
    input_layernorm: RMSNorm
    self_attn: Block
    post_attention_layernorm: RMSNorm
    pre_feedforward_layernorm: RMSNorm
    mlp: Block
    post_feedforward_layernorm: RMSNorm

    def __call__(self, residual: Tensor, update: Tensor | None, context: ForwardContext) -> Tensor:
        return self.post_feedforward_layernorm(self.run_blocks(residual, update, context))

    def run_blocks(self, residual: Tensor, update: Tensor | None, context: ForwardContext) -> Tensor:
        """Return the MLP's output before its norm."""
        update = self.post_attention_layernorm(
            self.self_attn(self.input_layernorm(residual, update), context)
        )
        return self.mlp(self.pre_feedforward_layernorm(residual, update), context)


class Gemma3ForCausalLM(LlamaForCausalLM):
    def load_embeddings(self, scale: float = 1, logit_softcap: float | None = None) -> None:
        super().load_embeddings(
            math.sqrt(self.config.hidden_size), self.config.hf_config.get("final_logit_softcapping")
        )

    def load_layer(self, name: str, layer: LayerConfig) -> DecoderLayer:
        return self.load_gemma_layer(name, layer)

    def load_gemma_layer(self, name: str, layer: LayerConfig) -> GemmaDecoderLayer:
        attention_norm = self.load_norm(f"{name}.input_layernorm")
        mlp_norm = self.load_norm(f"{name}.pre_feedforward_layernorm")
        return GemmaDecoderLayer(
            attention_norm,
            self.load_mixer(name, layer, attention_norm),
            self.load_norm(f"{name}.post_attention_layernorm"),
            mlp_norm,
            GatedMLP(
                self.context,
                f"{name}.mlp",
                self.config.hidden_size,
                layer.intermediate_size,
                mlp_norm,
                GELU_TANH,
            ),
            self.load_norm(f"{name}.post_feedforward_layernorm"),
        )

    def get_attention_options(self, attention: AttentionConfig) -> AttentionOptions:
        has_bias = bool(self.config.hf_config.get("attention_bias"))
        return AttentionOptions(
            qkv_bias=has_bias,
            output_bias=has_bias,
            scale=attention.scale,
            qk_norm=True,
            norm_eps=self.config.rms_norm_eps,
            norm_offset=self.config.norm_offset,
        )
