"""Linear layers and embedding lookup. A packed weight is valid only with the ops that packed it."""

from typing import Any, Protocol

from torch import Tensor

from pagetide_kernels.ops.activation import GatedActivation


class LinearOps(Protocol):
    def pack_weight(self, weight: Tensor, bias: Tensor | None = None) -> Any:
        """Pack a host matrix [outputs, inputs] of any float dtype, for `apply_linear` and `embed_tokens`."""

    def pack_gated_weight(self, gate: Tensor, up: Tensor) -> Any:
        """Pack two host matrices [outputs, inputs], for `apply_gated_linear`."""

    def embed_tokens(self, token_ids: Tensor, table: Any) -> Tensor:
        """Return the rows `token_ids` of `table` as [tokens, inputs]: the initial residual stream."""

    def apply_linear(self, x: Tensor, weight: Any) -> Tensor:
        """x @ weight.T + bias"""

    def apply_gated_linear(self, x: Tensor, weight: Any, activation: GatedActivation) -> Tensor:
        """activation(x @ gate.T, x @ up.T)"""
