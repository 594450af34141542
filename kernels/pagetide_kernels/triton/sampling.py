"""Gumbel-max sampling without a sort. Each filter is a threshold on the logits, found in a few passes.

Top-p uses rejection sampling. A token's noise is independent of the candidate set, so a sample from a
superset of the nucleus that lies in the nucleus is also the nucleus's sample. Otherwise no token at or below
its logit is in the nucleus, and the threshold rises.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.noise import MIX_A, MIX_B
from pagetide_kernels.ops.sampling import SamplingTensors

_MIX_A, _MIX_B = tl.constexpr(MIX_A), tl.constexpr(MIX_B)
_INFINITY = tl.constexpr(float("inf"))
_CHUNK_SIZE = tl.constexpr(4096)


class TritonSamplingOps:
    def sample_tokens(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        rows, vocab_size = logits.shape
        token_ids = logits.new_empty(rows, dtype=torch.int32)
        _sample_kernel[(rows,)](logits, *sampling, token_ids, vocab_size, num_warps=16, maxnreg=128)
        return token_ids


@triton.jit
def _sample_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    noise_keys: tl.tensor,
    token_ids: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB_SIZE
    max_logit, token_id = _find_argmax(logits, VOCAB_SIZE)
    temperature = tl.load(temperatures + row)
    # A row without a finite maximum has no distribution, but must still produce a valid token id.
    if (temperature > 0) & (tl.abs(max_logit) < _INFINITY):
        min_p, top_k, top_p = tl.load(min_ps + row), tl.load(top_ks + row), tl.load(top_ps + row)
        row_noise_keys = noise_keys + 2 * row
        inverse_temperature = 1 / tl.maximum(temperature, 1e-30)
        threshold = tl.full([], -_INFINITY, tl.float32)
        if (top_k > 0) & (top_k < VOCAB_SIZE):
            threshold = _find_kth_largest(logits, max_logit, top_k, VOCAB_SIZE)
        if min_p > 0:
            threshold = tl.maximum(threshold, max_logit + temperature * tl.log(min_p))

        token_id, mass = _sample_gumbel_max(
            logits, threshold, max_logit, inverse_temperature, row_noise_keys, VOCAB_SIZE
        )
        needs_top_p_check = top_p < 1
        while needs_top_p_check:
            sampled_logit = tl.load(logits + token_id).to(tl.float32)
            count_above, mass_above, threshold, _max_below = _partition_logits(
                logits, sampled_logit, max_logit, inverse_temperature, VOCAB_SIZE
            )
            needs_top_p_check = (count_above > 0) & (mass_above >= top_p * mass)
            if needs_top_p_check:
                token_id, _mass = _sample_gumbel_max(
                    logits, threshold, max_logit, inverse_temperature, row_noise_keys, VOCAB_SIZE
                )
    tl.store(token_ids + row, token_id)


@triton.jit
def _find_argmax(logits: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tuple:
    best = tl.full([_CHUNK_SIZE], -_INFINITY, tl.float32)
    best_chunk = tl.full([_CHUNK_SIZE], 0, tl.int32)
    for chunk in tl.range(0, VOCAB_SIZE, _CHUNK_SIZE, num_stages=3):
        x = _load_chunk(logits, chunk, VOCAB_SIZE)
        best_chunk = tl.where(x > best, chunk, best_chunk)
        best = tl.where(x > best, x, best)
    return _reduce_argmax(best, best_chunk, VOCAB_SIZE)


@triton.jit
def _find_kth_largest(
    logits: tl.tensor, max_logit: tl.tensor, k: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the kth largest logit, by a bisection whose bounds snap to logits that occur."""
    low, high = tl.full([], -_INFINITY, tl.float32), max_logit
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((low < middle) & (middle < high), middle, low)  # so that rounding cannot stall
        count, _mass, min_above, max_below = _partition_logits(logits, middle, max_logit, 1.0, VOCAB_SIZE)
        low = tl.where(count >= k, min_above, low)
        high = tl.where(count > k, high, tl.where(count == k, min_above, max_below))
    return low


@triton.jit
def _partition_logits(
    logits: tl.tensor,
    pivot: tl.tensor,
    max_logit: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tuple:
    """Return the count, mass and minimum of the logits above `pivot`, and the maximum of the others."""
    count = tl.full([_CHUNK_SIZE], 0, tl.int32)
    mass = tl.full([_CHUNK_SIZE], 0, tl.float32)
    min_above = tl.full([_CHUNK_SIZE], _INFINITY, tl.float32)
    max_below = tl.full([_CHUNK_SIZE], -_INFINITY, tl.float32)
    for chunk in tl.range(0, VOCAB_SIZE, _CHUNK_SIZE, num_stages=3):
        x = _load_chunk(logits, chunk, VOCAB_SIZE)
        count += (x > pivot).to(tl.int32)
        mass += tl.where(x > pivot, tl.exp((x - max_logit) * inverse_temperature), 0.0)
        min_above = tl.where(x > pivot, tl.minimum(min_above, x), min_above)
        max_below = tl.where(x <= pivot, tl.maximum(max_below, x), max_below)
    return tl.sum(count), tl.sum(mass), tl.min(min_above), tl.max(max_below)


@triton.jit
def _sample_gumbel_max(
    logits: tl.tensor,
    threshold: tl.tensor,
    max_logit: tl.tensor,
    inverse_temperature: tl.tensor,
    row_noise_keys: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tuple:
    """Return the sample among the logits at or above `threshold`, and their total mass."""
    key0, key1 = tl.load(row_noise_keys).to(tl.uint32), tl.load(row_noise_keys + 1).to(tl.uint32)
    mass = tl.full([_CHUNK_SIZE], 0, tl.float32)
    best = tl.full([_CHUNK_SIZE], 0, tl.float32)
    best_chunk = tl.full([_CHUNK_SIZE], 0, tl.int32)
    for chunk in tl.range(0, VOCAB_SIZE, _CHUNK_SIZE, num_stages=3):
        x = _load_chunk(logits, chunk, VOCAB_SIZE)
        weight = tl.where(x >= threshold, tl.exp((x - max_logit) * inverse_temperature), 0.0)
        token = (chunk + tl.arange(0, _CHUNK_SIZE)).to(tl.uint32)
        score = weight / _compute_exponential_noise(_mix_bits(_mix_bits(token ^ key0) + key1))
        mass += weight
        best_chunk = tl.where(score > best, chunk, best_chunk)
        best = tl.maximum(best, score)
    _, token_id = _reduce_argmax(best, best_chunk, VOCAB_SIZE)
    return token_id, tl.sum(mass)


@triton.jit
def _compute_exponential_noise(bits: tl.tensor) -> tl.tensor:
    """Return -log(1 - u). Sampled tokens have a tiny u, which 1 - u would lose, so small u uses a series."""
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    complement = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 16, series, -tl.log(complement))


@triton.jit
def _mix_bits(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * _MIX_A
    x = (x ^ x >> 13) * _MIX_B
    return x ^ x >> 16


@triton.jit
def _load_chunk(logits: tl.tensor, chunk: int, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    token = chunk + tl.arange(0, _CHUNK_SIZE)
    return tl.load(logits + token, token < VOCAB_SIZE, other=-_INFINITY).to(tl.float32)


@triton.jit
def _reduce_argmax(best: tl.tensor, best_chunk: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tuple:
    """Return the maximum value, and the lowest token id that has it."""
    max_value = tl.max(best)
    return max_value, tl.min(
        tl.where(best == max_value, best_chunk + tl.arange(0, _CHUNK_SIZE), VOCAB_SIZE - 1)
    )
