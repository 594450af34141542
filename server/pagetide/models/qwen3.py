"""Qwen3, Qwen3 MoE and Qwen3-VL's text model: Llama's decoder, with RMSNorm on each query and key head."""

from torch import Tensor

from pagetide.distributed.shard import Shard
from pagetide.layers.attention import AttentionOptions
from pagetide.layers.context import Block
from pagetide.layers.linear import LinearFunction
from pagetide.layers.loading import Projection
from pagetide.layers.mlp import GatedMLP
from pagetide.layers.moe import SparseMoE, read_experts, read_router_weight
from pagetide.models.layer_config import AttentionConfig, LayerConfig
from pagetide.models.llama import LlamaForCausalLM
from pagetide_kernels import RouterConfig, RouterWeights


class Qwen3ForCausalLM(LlamaForCausalLM):
    def get_attention_options(self, attention: AttentionConfig) -> AttentionOptions:
        has_bias = bool(self.config.hf_config.get("attention_bias"))
        return AttentionOptions(
            qkv_bias=has_bias,
            output_bias=has_bias,
            has_output_gate=attention.has_output_gate,
            qk_norm=True,
            norm_eps=self.config.rms_norm_eps,
            norm_offset=self.config.norm_offset,
        )

    def load_moe(self, name: str, layer: LayerConfig) -> Block:
        context, hidden_size, moe = self.context, self.config.hidden_size, layer.moe
        assert moe
        return SparseMoE(
            context,
            RouterWeights(read_router_weight(context, f"{name}.mlp.gate", moe.num_experts, hidden_size)),
            RouterConfig(moe.top_k, renormalize=bool(self.config.hf_config["norm_topk_prob"])),
            read_experts(context, f"{name}.mlp.experts", moe.num_experts, hidden_size, moe.intermediate_size),
            shared_expert=self._load_shared_expert(name, layer.intermediate_size)
            if layer.intermediate_size
            else None,
        )

    def _load_shared_expert(self, name: str, intermediate_size: int) -> LinearFunction:
        context, hidden_size = self.context, self.config.hidden_size
        mlp = GatedMLP(context, f"{name}.mlp.shared_expert", hidden_size, intermediate_size)
        axes = Shard.from_size(1), Shard.from_size(hidden_size)
        gate = context.linear_method.load_linear(
            [Projection(context.weights, f"{name}.mlp.shared_expert_gate", *axes)]
        )

        def compute_partial_sum(x: Tensor) -> Tensor:
            return context.kernels.elementwise.apply_sigmoid_gate(mlp.compute_partial_sum(x), gate(x))

        return compute_partial_sum
