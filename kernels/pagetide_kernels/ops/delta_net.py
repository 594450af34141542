"""Gated DeltaNet: a causal convolution, then linear attention whose state follows the gated delta rule."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from pagetide_kernels.ops.attention import Batch

NO_STATE = -1


class DeltaNetShape(NamedTuple):
    num_key_heads: int
    num_value_heads: int  # a multiple of `num_key_heads`
    key_dim: int  # this and `value_dim` are powers of two from 16 to 256
    value_dim: int
    conv_size: int

    @property
    def num_conv_channels(self) -> int:
        """The width of the queries, keys and values together."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def state_bytes(self) -> int:
        """In float32: a matrix for each value head, and the convolution's last `conv_size` inputs."""
        matrices_size = self.num_value_heads * self.key_dim * self.value_dim
        return 4 * (matrices_size + self.conv_size * self.num_conv_channels)


class DeltaNetWeights(NamedTuple):
    """float32 tensors on the device."""

    shape: DeltaNetShape
    conv_weight: Tensor  # [conv size, conv channels], oldest input first
    decay_rates: Tensor  # [value heads]: exp(A_log)
    dt_bias: Tensor  # [value heads]
    norm_weight: Tensor  # [value dim]
    eps: float


class StateBatch(NamedTuple):
    """Where each sequence's recurrent state comes from and goes to. Each tensor is [tokens] int32.

    A state is paged over n = ceil(state bytes / block bytes) blocks, in a layout that the backend chooses.
    State `index` of a sequence is in the blocks `block_tables[table_row, index * n : (index + 1) * n]`.
    Several sequences may load the same blocks, and a sequence may store to blocks that only it loads.
    """

    # Read at a sequence's first token: the state to start from, or NO_STATE for zeros.
    load_indices: Tensor
    # Read at a sequence's first token: 1 if the loaded state already includes it, so it updates nothing.
    is_repeated: Tensor
    # Where to store the state after this token, or NO_STATE. Tokens after the last store are drafts.
    store_indices: Tensor

    def slice_tokens(self, count: int) -> "StateBatch":
        return StateBatch(*(tensor[:count] for tensor in self))


class DeltaNetOps(Protocol):
    def plan_delta_net(self, batch: Batch, state_batch: StateBatch) -> Any:
        """Find the batch's sequences, once for all layers that use its block tables."""

    def apply_delta_net(
        self, projected: Tensor, weights: DeltaNetWeights, memory: Tensor, plan: Any
    ) -> Tensor:
        """Return the heads' normalized and gated outputs [tokens, value heads * value dim], in `dtype`.

        `projected` is a result of `apply_linear`. Its columns are the queries, keys and values, the output
        gate z, and then one update strength b and one decay input a for each value head. `memory` is from
        `MemoryOps.allocate_blocks`. A padding token's result is finite.
        """
