"""Mixture of experts (MoE): top-k routing, and a gated MLP for each expert."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from pagetide_kernels.ops.activation import GatedActivation


class RouterConfig(NamedTuple):
    """Experts are selected by score plus `selection_bias`, and the lowest index wins a tie.

    A selected expert's weight is its score, renormalized over the selection, times its `expert_scales`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    # Only the `top_k_groups` groups of adjacent experts with the best sum of their top two are eligible.
    num_groups: int = 1
    top_k_groups: int = 1


class RouterWeights(NamedTuple):
    """Host tensors of any float dtype."""

    weight: Tensor  # [experts, hidden]
    bias: Tensor | None = None  # [experts], added to the logits
    selection_bias: Tensor | None = None  # [experts]
    expert_scales: Tensor | None = None  # [experts]


class ExpertWeights(NamedTuple):
    """One expert's host tensors, of any float dtype and strides. It has all three biases or none.

    For `Kernels.quantized_moe` each matrix is a `QuantizedMatrix` with no input indices. All have one element
    type and the same optional fields, and `down` may have another group size than `gate` and `up`.
    """

    gate: Any  # [intermediate, hidden]
    up: Any
    down: Any  # [hidden, intermediate]
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Routing(NamedTuple):
    expert_ids: Tensor  # [tokens, top k] int32, in any order; -1 for a padding token
    weights: Tensor  # [tokens, top k] float32


class MoEOps(Protocol):
    def pack_router(self, weights: RouterWeights, config: RouterConfig) -> Any:
        """The matrix is stored in `dtype`, and the vectors in float32."""

    def pack_experts(self, experts: Iterable[ExpertWeights], num_experts: int) -> Any:
        """Consume one expert at a time, so that loading needs little memory beyond the packed weights."""

    def route_tokens(self, x: Tensor, router: Any, table_rows: Tensor) -> Routing:
        """Select experts from logits in float32. `table_rows` is the `Batch`'s, so -1 marks padding.

        A row of NaN gets valid ids and NaN weights.
        """

    def apply_experts(self, x: Tensor, routing: Routing, experts: Any, activation: GatedActivation) -> Tensor:
        """Return each token's weighted sum of its experts' outputs, in the dtype of `apply_linear`'s result.

        Only selected experts are read. The order of a token's sum does not depend on the other tokens, and
        a padding token's result is finite.
        """
