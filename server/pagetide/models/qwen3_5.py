"""Qwen3.5 to 3.8 and Qwen3-Next: Qwen3's decoder, with Gated DeltaNet in most layers and gated attention."""

from dataclasses import astuple
from typing import ClassVar

from pagetide.layers.context import Block
from pagetide.layers.gated_delta_net import GatedDeltaNet
from pagetide.layers.norm import RMSNorm
from pagetide.models.layer_config import DeltaNetConfig, LayerConfig
from pagetide.models.qwen3 import Qwen3ForCausalLM
from pagetide_kernels import DeltaNetShape


class Qwen3_5ForCausalLM(Qwen3ForCausalLM):
    interleaves_projections: ClassVar[bool] = False

    def load_mixer(self, name: str, layer: LayerConfig, input_norm: RMSNorm) -> Block:
        if not isinstance(layer.mixer, DeltaNetConfig):
            return super().load_mixer(name, layer, input_norm)
        delta_net = GatedDeltaNet(
            self.context,
            f"{name}.linear_attn",
            self.config.hidden_size,
            DeltaNetShape(*astuple(layer.mixer)),
            self.config.rms_norm_eps,
            input_norm,
            is_interleaved=self.interleaves_projections,
        )
        self.cached_layers.append(delta_net)
        return delta_net


class Qwen3NextForCausalLM(Qwen3_5ForCausalLM):
    interleaves_projections = True
