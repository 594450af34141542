"""Elementwise ops."""

import torch
from torch import Tensor

from pagetide_kernels.ops.activation import GatedActivation


class ReferenceElementwiseOps:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def add_and_scale(self, x: Tensor, y: Tensor | None, scale: float, dtype: torch.dtype) -> Tensor:
        return ((x.float() if y is None else x.float() + y) * scale).to(dtype)

    def apply_sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return (x * gate.float().sigmoid()).to(self._dtype)

    def apply_gated_activation(self, gate: Tensor, up: Tensor, activation: GatedActivation) -> Tensor:
        return compute_gated_activation(gate.float(), up.float(), activation).to(self._dtype)

    def apply_softcap(self, logits: Tensor, cap: float) -> Tensor:
        return cap * (logits.float() / cap).tanh()


def compute_gated_activation(gate: Tensor, up: Tensor, activation: GatedActivation) -> Tensor:
    linear, cubic, limit, up_offset = activation
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (gate * (linear + cubic * gate * gate)).sigmoid() * (up + up_offset)
