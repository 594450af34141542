"""Gumbel-max sampling without sorting the vocabulary. A task is one row."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.launcher import Launcher
from pagetide_kernels.cpu.simd import (
    LANES,
    LOG2_E,
    Vector,
    allocate_stack_array,
    exp2,
    get_lane_indices,
    jit_helper,
    jit_inline,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    select_less,
    splat,
    store,
)
from pagetide_kernels.noise import MIX_A, MIX_B
from pagetide_kernels.ops.sampling import SamplingTensors

_CHUNK_SIZE = 256  # tokens whose noise is generated together
_FLOAT32_MIN = float(np.finfo(np.float32).min)


class CpuSamplingOps:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def sample_tokens(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        out = self._launcher.allocate((len(logits),), torch.int32)
        self._launcher.launch(_sample_kernel, (logits, *sampling, out), len(out), 1)
        return out


def _sample_kernel(args: Any, row: int, _end: int, _column: int) -> None:
    logits, temperature, min_p, top_k, top_p, noise_keys, out = args[0]
    greedy_token = _find_argmax(logits, row)
    out[row] = greedy_token
    # Without a finite maximum there is no distribution, and the top-p loop would not terminate.
    if temperature[row] == 0 or not math.isfinite(logits[row, greedy_token]):
        return
    max_logit, scale = logits[row, greedy_token], np.float32(LOG2_E / temperature[row])
    threshold = np.float32(max(max_logit + temperature[row] * math.log(min_p[row]), _FLOAT32_MIN))
    if top_k[row]:
        threshold = max(threshold, _find_kth_largest(logits, row, top_k[row]))
    nucleus_mass = (
        top_p[row] * _sum_mass_from(logits, row, threshold, max_logit, scale) if top_p[row] < 1 else math.inf
    )
    # Rejection sampling for top-p: a sample that lies in the nucleus is also the nucleus's sample. Otherwise
    # no token at or below its logit is in the nucleus.
    while threshold <= max_logit:
        sampled_token = _sample_gumbel_max(
            logits, row, threshold, max_logit, scale, noise_keys[row, 0], noise_keys[row, 1], greedy_token
        )
        threshold = np.nextafter(logits[row, sampled_token], np.float32(math.inf))
        if top_p[row] >= 1 or _sum_mass_from(logits, row, threshold, max_logit, scale) < nucleus_mass:
            out[row] = sampled_token
            return


@jit_inline
def _load_logits(logits: ndarray, row: int, column: int) -> Vector:
    """Load LANES logits, with -inf past the end of the row."""
    if column + LANES <= logits.shape[1]:
        return load(logits, (row, column))
    tail = splat(-math.inf)
    for lane in range(logits.shape[1] - column):
        tail = select_less(get_lane_indices(), lane, tail, logits[row, column + lane])
    return select_less(get_lane_indices(), logits.shape[1] - column, tail, -math.inf)


@jit_helper
def _find_argmax(logits: ndarray, row: int) -> int:
    max_logit, best_chunk = -math.inf, 0
    for chunk in range(0, logits.shape[1], _CHUNK_SIZE):
        chunk_max = splat(-math.inf)
        for column in range(chunk, chunk + _CHUNK_SIZE, LANES):
            chunk_max = maximum(chunk_max, _load_logits(logits, row, column))
        if reduce_max(chunk_max) > max_logit:
            max_logit, best_chunk = reduce_max(chunk_max), chunk
    for token in range(best_chunk, logits.shape[1]):
        if logits[row, token] == max_logit:
            return token
    return 0


@jit_helper
def _find_kth_largest(logits: ndarray, row: int, k: int) -> np.float32:
    """Bisect over float32 values, ordered as integers."""
    low, high = -0x7F800000, 0x7F800000
    while low < high:
        middle = (low + high + 1) // 2
        count = splat(0)
        for column in range(0, logits.shape[1], LANES):
            count += select_less(_load_logits(logits, row, column), _convert_ordinal_to_float(middle), 0, 1)
        if reduce_sum(count) == k:
            return _convert_ordinal_to_float(middle)
        low, high = (middle, high) if reduce_sum(count) > k else (low, middle - 1)
    return _convert_ordinal_to_float(low)


@jit_inline
def _convert_ordinal_to_float(ordinal: int) -> np.float32:
    magnitude = np.int32(abs(ordinal)).view(np.float32)
    return -magnitude if ordinal < 0 else magnitude


@jit_inline
def _compute_weights(x: Vector, threshold: float, max_logit: float, scale: float) -> Vector:
    return select_less(x, threshold, 0, exp2((x - max_logit) * scale, True))


@jit_helper
def _sum_mass_from(logits: ndarray, row: int, threshold: float, max_logit: float, scale: float) -> float:
    mass = 0.0
    for chunk in range(0, logits.shape[1], _CHUNK_SIZE):
        sums = splat(0)
        for column in range(chunk, chunk + _CHUNK_SIZE, LANES):
            sums += _compute_weights(_load_logits(logits, row, column), threshold, max_logit, scale)
        mass += reduce_sum(sums)
    return mass


@jit_helper
def _sample_gumbel_max(
    logits: ndarray,
    row: int,
    threshold: float,
    max_logit: float,
    scale: float,
    key0: int,
    key1: int,
    greedy_token: int,
) -> int:
    weights = allocate_stack_array(np.float32, _CHUNK_SIZE, (_CHUNK_SIZE,))
    uniforms = allocate_stack_array(np.float32, _CHUNK_SIZE, (_CHUNK_SIZE,))
    sampled_token = greedy_token
    best_score = 1 / _compute_exponential_noise(_hash_token(greedy_token, key0, key1))
    for chunk in range(0, logits.shape[1], _CHUNK_SIZE):
        for offset in range(_CHUNK_SIZE):
            uniforms[offset] = np.float32(_hash_token(chunk + offset, key0, key1)) * np.float32(0.999 / 2**32)
        # -log(1 - u) >= u, and this bound excludes almost every token without computing a logarithm.
        margin = splat(0)
        for offset in range(0, _CHUNK_SIZE, LANES):
            weight = _compute_weights(_load_logits(logits, row, chunk + offset), threshold, max_logit, scale)
            store(weights, offset, weight)
            margin = maximum(margin, weight - load(uniforms, offset) * best_score)
        for offset in range(_CHUNK_SIZE if reduce_max(margin) > 0 else 0):
            if weights[offset] > uniforms[offset] * best_score:
                score = weights[offset] / _compute_exponential_noise(_hash_token(chunk + offset, key0, key1))
                if score > best_score:
                    sampled_token, best_score = chunk + offset, score
    return sampled_token


@jit_inline
def _compute_exponential_noise(bits: np.uint32) -> float:
    return -math.log1p(-(float(bits) + 0.5) / 2**32)


@jit_inline
def _hash_token(token: int, key0: int, key1: int) -> np.uint32:
    return _mix_bits(np.uint32(_mix_bits(np.uint32(token ^ key0)) + np.uint32(key1)))


@jit_inline
def _mix_bits(x: np.uint32) -> np.uint32:
    x = np.uint32((x ^ x >> np.uint32(16)) * np.uint32(MIX_A))
    x = np.uint32((x ^ x >> np.uint32(13)) * np.uint32(MIX_B))
    return np.uint32(x ^ x >> np.uint32(16))
