"""Token sampling."""

from typing import NamedTuple, Protocol

from torch import Tensor


class SamplingTensors(NamedTuple):
    """Sampling parameters for each row of logits. The filters apply in this order, and keep ties."""

    temperature: Tensor  # [rows] float32; 0 is greedy, where the lowest token id wins a tie
    min_p: Tensor  # [rows] float32; 0 disables it
    top_k: Tensor  # [rows] int32; 0 disables it
    top_p: Tensor  # [rows] float32; 1 disables it
    noise_keys: Tensor  # [rows, 2] int32; with a token id, they determine that token's Gumbel noise


class SamplingOps(Protocol):
    def sample_tokens(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        """Return one int32 token id for each row of `logits` [rows, vocab size]. -inf bans a token."""
