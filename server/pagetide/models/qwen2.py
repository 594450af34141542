"""Qwen2 and Qwen2.5: Llama's decoder, with biases on the query, key and value projections."""

from pagetide.layers.attention import AttentionOptions
from pagetide.models.layer_config import AttentionConfig
from pagetide.models.llama import LlamaForCausalLM


class Qwen2ForCausalLM(LlamaForCausalLM):
    def get_attention_options(self, attention: AttentionConfig) -> AttentionOptions:
        qk_norm = bool(self.config.hf_config.get("qk_norm"))
        return AttentionOptions(qkv_bias=True, qk_norm=qk_norm, norm_eps=self.config.rms_norm_eps)
