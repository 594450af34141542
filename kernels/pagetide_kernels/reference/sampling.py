"""Gumbel-max sampling in its exponential form: argmax(probability / noise), with noise ~ Exp(1).

The sample is exact, and depends only on the row's own logits and noise keys.
"""

import torch
from torch import Tensor

from pagetide_kernels.noise import MIX_A, MIX_B
from pagetide_kernels.ops.sampling import SamplingTensors

_LOW_32_BITS = 0xFFFFFFFF


class ReferenceSamplingOps:
    def sample_tokens(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        is_greedy = sampling.temperature == 0
        weights = _compute_filtered_weights(
            logits, sampling._replace(temperature=sampling.temperature.masked_fill(is_greedy, 1))
        )
        sampled = (weights / _compute_exponential_noise(sampling.noise_keys, logits.shape[1])).argmax(1)
        return torch.where(is_greedy, logits.argmax(1), sampled).int()


def _compute_filtered_weights(logits: Tensor, sampling: SamplingTensors) -> Tensor:
    """Return unnormalized probabilities, with 0 for the tokens that min_p, top_k and top_p exclude."""
    weights = ((logits.double() - logits.amax(1, keepdim=True)) / sampling.temperature[:, None]).exp()
    sorted_weights = weights.sort(descending=True).values
    rank = torch.arange(logits.shape[1], device=logits.device)
    kth_index = (
        torch.where(sampling.top_k == 0, len(rank), sampling.top_k).clamp(max=len(rank)).long()[:, None] - 1
    )
    sorted_weights = (
        sorted_weights
        * (sorted_weights >= sampling.min_p[:, None])
        * (sorted_weights >= sorted_weights.gather(1, kth_index))
    )
    mass_before = sorted_weights.cumsum(1) - sorted_weights
    is_kept = (sorted_weights > 0) & (
        mass_before < sampling.top_p[:, None] * sorted_weights.sum(1, keepdim=True)
    )
    min_kept_weight = sorted_weights.masked_fill(~is_kept, torch.inf).amin(1, keepdim=True)
    return weights * (weights >= min_kept_weight)


def _compute_exponential_noise(noise_keys: Tensor, vocab_size: int) -> Tensor:
    key0, key1 = (noise_keys.long() & _LOW_32_BITS).split(1, dim=1)
    bits = _mix_bits(_mix_bits(torch.arange(vocab_size, device=noise_keys.device) ^ key0) + key1)
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def _mix_bits(x: Tensor) -> Tensor:
    x = x & _LOW_32_BITS
    x = (x ^ x >> 16) * MIX_A & _LOW_32_BITS
    x = (x ^ x >> 13) * MIX_B & _LOW_32_BITS
    return x ^ x >> 16
