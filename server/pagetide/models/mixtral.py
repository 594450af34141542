"""Mixtral: Mistral's decoder, with experts in place of each MLP."""

from pagetide.layers.context import Block
from pagetide.layers.moe import SparseMoE, read_experts, read_router_weight
from pagetide.models.layer_config import LayerConfig
from pagetide.models.llama import LlamaForCausalLM
from pagetide_kernels import RouterConfig, RouterWeights


class MixtralForCausalLM(LlamaForCausalLM):
    def load_moe(self, name: str, layer: LayerConfig) -> Block:
        context, hidden_size, moe = self.context, self.config.hidden_size, layer.moe
        assert moe
        # It was published as `block_sparse_moe`, which transformers 5 can save as `mlp`.
        name += ".mlp" if context.weights.get_shape(f"{name}.mlp.gate.weight") else ".block_sparse_moe"
        return SparseMoE(
            context,
            RouterWeights(read_router_weight(context, f"{name}.gate", moe.num_experts, hidden_size)),
            RouterConfig(moe.top_k),
            read_experts(
                context,
                f"{name}.experts",
                moe.num_experts,
                hidden_size,
                moe.intermediate_size,
                ("w1", "w3", "w2"),
            ),
        )
