"""Elementwise ops on [tokens, width] tensors, which may be float32 or `dtype`. Each returns a new tensor."""

from typing import Protocol

import torch
from torch import Tensor

from pagetide_kernels.ops.activation import GatedActivation


class ElementwiseOps(Protocol):
    def add_and_scale(self, x: Tensor, y: Tensor | None, scale: float, dtype: torch.dtype) -> Tensor:
        """(x + y) * scale, as `dtype`. Only the backend's `dtype` is a valid input of a linear layer."""

    def apply_sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), in the backend's `dtype`. `gate` has the width of `x`, or 1."""

    def apply_gated_activation(self, gate: Tensor, up: Tensor, activation: GatedActivation) -> Tensor:
        """In the backend's `dtype`."""

    def apply_softcap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap), in float32. The width may be any number. NaN propagates."""
