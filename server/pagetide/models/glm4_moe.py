"""GLM-4.5 to 4.7: partial RoPE, and experts with sigmoid scores, group routing and a shared expert."""

import torch

from pagetide.layers.attention import AttentionOptions
from pagetide.layers.context import Block
from pagetide.layers.mlp import GatedMLP
from pagetide.layers.moe import SparseMoE, read_experts, read_router_weight
from pagetide.models.layer_config import AttentionConfig, LayerConfig
from pagetide.models.llama import LlamaForCausalLM
from pagetide_kernels import RouterConfig, RouterWeights


class Glm4MoeForCausalLM(LlamaForCausalLM):
    def get_attention_options(self, attention: AttentionConfig) -> AttentionOptions:
        fields = self.config.hf_config
        return AttentionOptions(
            qkv_bias=bool(fields.get("attention_bias")),
            qk_norm=bool(fields.get("use_qk_norm")),
            norm_eps=self.config.rms_norm_eps,
        )

    def load_moe(self, name: str, layer: LayerConfig) -> Block:
        context, hidden_size, fields, moe = (
            self.context,
            self.config.hidden_size,
            self.config.hf_config,
            layer.moe,
        )
        assert moe
        router = RouterWeights(
            read_router_weight(context, f"{name}.mlp.gate", moe.num_experts, hidden_size),
            selection_bias=context.weights.read_tensor(
                f"{name}.mlp.gate.e_score_correction_bias", moe.num_experts
            ),
            expert_scales=torch.full((moe.num_experts,), float(fields["routed_scaling_factor"])),
        )
        num_groups = fields["n_group"] if moe.top_k < moe.num_experts else 1
        shared_expert = None
        if layer.intermediate_size:
            mlp = GatedMLP(context, f"{name}.mlp.shared_experts", hidden_size, layer.intermediate_size)
            shared_expert = mlp.compute_partial_sum
        return SparseMoE(
            context,
            router,
            RouterConfig(
                moe.top_k,
                "sigmoid",
                bool(fields["norm_topk_prob"]),
                num_groups,
                min(num_groups, fields["topk_group"]),
            ),
            read_experts(context, f"{name}.mlp.experts", moe.num_experts, hidden_size, moe.intermediate_size),
            shared_expert=shared_expert,
        )
