"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from functools import partial

from pagetide.layers.attention import AttentionOptions
from pagetide.layers.context import Block
from pagetide.layers.moe import SparseMoE, read_router_weight, split_fused_expert
from pagetide.models.layer_config import AttentionConfig, LayerConfig
from pagetide.models.llama import LlamaForCausalLM
from pagetide_kernels import GatedActivation, RouterConfig, RouterWeights


class GptOssForCausalLM(LlamaForCausalLM):
    def get_attention_options(self, attention: AttentionConfig) -> AttentionOptions:
        has_bias = bool(self.config.hf_config["attention_bias"])
        return AttentionOptions(qkv_bias=has_bias, output_bias=has_bias, has_sinks=True)

    def load_moe(self, name: str, layer: LayerConfig) -> Block:
        hidden_size, fields, moe = self.config.hidden_size, self.config.hf_config, layer.moe
        assert moe
        context, weights, num_experts = self.context, self.context.weights, moe.num_experts
        gate_up, down = f"{name}.mlp.experts.gate_up_proj", f"{name}.mlp.experts.down_proj"
        # The matrices are transposed, and the outputs of `gate` and `up` alternate.
        open_stack = partial(context.linear_method.open_stack, weights, is_transposed=True)
        experts = map(
            partial(split_fused_expert, is_interleaved=True),
            open_stack(gate_up, (num_experts, 2 * moe.intermediate_size, hidden_size)),
            open_stack(down, (num_experts, hidden_size, moe.intermediate_size)),
            weights.read_tensor(f"{gate_up}_bias", num_experts, 2 * moe.intermediate_size),
            weights.read_tensor(f"{down}_bias", num_experts, hidden_size),
        )
        return SparseMoE(
            context,
            RouterWeights(
                read_router_weight(context, f"{name}.mlp.router", num_experts, hidden_size),
                weights.read_tensor(f"{name}.mlp.router.bias", num_experts),
            ),
            RouterConfig(moe.top_k),
            experts,
            GatedActivation(
                linear=float(fields["swiglu_alpha"]), limit=float(fields["swiglu_limit"]), up_offset=1.0
            ),
        )
