"""Llama and Mistral, and the pre-norm decoder whose methods the other families override."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from pagetide.errors import StartupError
from pagetide.layers.attention import Attention, AttentionOptions, PagedAttention
from pagetide.layers.context import Block, CachedLayer, ForwardContext
from pagetide.layers.embedding import load_embedding_and_lm_head
from pagetide.layers.loading import LoadContext
from pagetide.layers.mlp import GatedMLP
from pagetide.layers.norm import RMSNorm
from pagetide.layers.rotary import RotaryEmbedding
from pagetide.models.config import ModelConfig
from pagetide.models.layer_config import AttentionConfig, LayerConfig
from pagetide_kernels import AttentionShape


class DecoderLayer(Protocol):
    def __call__(self, residual: Tensor, update: Tensor | None, context: ForwardContext, /) -> Tensor:
        """Add `update` to `residual` in place, and return the next update."""


@dataclass(frozen=True)
class LlamaDecoderLayer:
    input_layernorm: RMSNorm
    mixer: Block
    post_attention_layernorm: RMSNorm
    mlp: Block

    def __call__(self, residual: Tensor, update: Tensor | None, context: ForwardContext) -> Tensor:
        update = self.mixer(self.input_layernorm(residual, update), context)
        return self.mlp(self.post_attention_layernorm(residual, update), context)


class LlamaForCausalLM:
    def __init__(self, config: ModelConfig, context: LoadContext) -> None:
        self.config, self.context = config, context
        self.cached_layers: list[CachedLayer] = []
        self._rotary_embeddings: dict[str, RotaryEmbedding] = {}
        self._last_attention_by_window: dict[int | None, PagedAttention] = {}
        self.load_embeddings()
        self.layers = [
            self.load_layer(f"model.layers.{index}", layer) for index, layer in enumerate(config.layers)
        ]
        self.norm = self.load_norm("model.norm")
        if not self.norm.weight.is_meta and not self.norm.weight.any():  # then so is every logit
            raise StartupError(
                "model.norm.weight is all zeros, so the checkpoint is corrupt: download it again."
            )

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        residual, update = self.embed_tokens(token_ids), None
        for layer in self.layers:
            update = layer(residual, update, context)
        return self.norm(residual, update)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head(hidden_states)

    def load_embeddings(self, scale: float = 1, logit_softcap: float | None = None) -> None:
        config = self.config
        self.embed_tokens, self.lm_head = load_embedding_and_lm_head(
            self.context,
            "model.embed_tokens",
            "lm_head",
            config.vocab_size,
            config.hidden_size,
            tied=config.tie_word_embeddings,
            scale=scale,
            logit_softcap=logit_softcap,
        )

    def load_layer(self, name: str, layer: LayerConfig) -> DecoderLayer:
        mixer_norm = self.load_norm(f"{name}.input_layernorm")
        mlp_norm = self.load_norm(f"{name}.post_attention_layernorm")
        mixer = self.load_mixer(name, layer, mixer_norm)
        if layer.moe:
            return LlamaDecoderLayer(mixer_norm, mixer, mlp_norm, self.load_moe(name, layer))
        mlp = GatedMLP(
            self.context, f"{name}.mlp", self.config.hidden_size, layer.intermediate_size, mlp_norm
        )
        return LlamaDecoderLayer(mixer_norm, mixer, mlp_norm, mlp)

    def load_norm(self, name: str) -> RMSNorm:
        config = self.config
        return RMSNorm.from_checkpoint(
            self.context, name, config.hidden_size, config.rms_norm_eps, config.norm_offset
        )

    def load_mixer(self, name: str, layer: LayerConfig, input_norm: RMSNorm) -> Block:
        """`name` is the decoder layer's, here and in `load_moe`."""
        mixer = layer.mixer
        assert isinstance(mixer, AttentionConfig)
        attention = Attention(
            self.context,
            f"{name}.self_attn",
            self.config.hidden_size,
            AttentionShape(mixer.num_heads, mixer.num_kv_heads, mixer.head_dim),
            self._rotary_embeddings.setdefault(
                repr((mixer.rope_parameters, mixer.head_dim)),
                RotaryEmbedding(mixer.rope_parameters, mixer.head_dim, self.context.kernels.device),
            ),
            self.get_attention_options(mixer),
            mixer.sliding_window,
            self._last_attention_by_window[mixer.sliding_window] if mixer.shares_kv else None,
            input_norm,
        )
        if not mixer.shares_kv:
            self.cached_layers.append(attention.paged_attention)
            self._last_attention_by_window[mixer.sliding_window] = attention.paged_attention
        return attention

    def get_attention_options(self, attention: AttentionConfig) -> AttentionOptions:
        fields = self.config.hf_config
        # vLLM also reads `bias` and `qkv_bias`.
        has_bias = bool(fields.get("attention_bias") or fields.get("bias"))
        return AttentionOptions(qkv_bias=bool(fields.get("qkv_bias", has_bias)), output_bias=has_bias)

    def load_moe(self, name: str, layer: LayerConfig) -> Block:
        raise NotImplementedError(f"{type(self).__name__} has no MoE layers")
