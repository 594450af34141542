"""Logprobs of output and prompt tokens."""

import math

import torch
from torch import Tensor

from pagetide.protocol.engine import TokenLogprobs
from pagetide.worker.copies import AsyncHostCopy

_TOP_K_GROUP_SIZE = 128  # vocabularies are padded to a multiple of this


class PendingLogprobs:
    """Each row's logprob, rank and top tokens, being copied to the host."""

    def __init__(self, logprobs: Tensor, token_ids: Tensor, num_top: int) -> None:
        """Overwrites `logprobs`, which is float32 [tokens, vocabulary]."""
        selected = logprobs.gather(1, token_ids[:, None].long())
        top_ids, top_logprobs = _find_top_k(logprobs, num_top)
        ranks = logprobs.gt_(selected).sum(1).long() + 1  # a sum of booleans would widen each to 64 bits
        self._host_copy = AsyncHostCopy(logprobs.device, selected[:, 0], ranks, top_ids, top_logprobs)

    def wait_for_logprobs(self) -> list[TokenLogprobs]:
        return [TokenLogprobs(*row) for row in zip(*self._host_copy.wait_for_values(), strict=True)]


def compute_logprobs(logits: Tensor) -> Tensor:
    """May overwrite `logits`: allocating that much costs more than the arithmetic."""
    logits = logits.float()
    return torch.log_softmax(logits, 1, out=logits)


def _find_top_k(logprobs: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` is slow over a whole vocabulary, and the top tokens are in the groups with the top maxima."""
    num_rows, vocab_size = logprobs.shape
    group_size = math.gcd(vocab_size, _TOP_K_GROUP_SIZE)
    maxima = logprobs.view(num_rows, -1, group_size).amax(2)
    groups = maxima.topk(min(k, maxima.shape[1])).indices
    candidates = (groups[:, :, None] * group_size + torch.arange(group_size, device=groups.device)).flatten(1)
    top = logprobs.gather(1, candidates).topk(min(k, vocab_size))
    return candidates.gather(1, top.indices), top.values
