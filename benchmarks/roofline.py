"""The roofline: this machine's peak FLOP/s and memory bandwidth, and a load's minimum time at those."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pagetide.bench.workloads import LoadPattern
from pagetide.config.host import count_usable_cores
from pagetide.models.config import ModelConfig
from pagetide.protocol.engine import estimate_active_experts
from pagetide_kernels.cpu import CpuKernels

BF16_BYTES = 2
STREAMED_BYTES = 2**29  # far larger than the CPU caches


class Roofline(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def compute_seconds(self, flops: float, bytes_read: float) -> float:
        return max(flops / self.flops_per_second, bytes_read / self.bytes_per_second)


def create_bf16_kernels() -> CpuKernels:
    torch.set_num_threads(min(torch.get_num_threads(), count_usable_cores()))
    return CpuKernels(torch.device("cpu"), torch.bfloat16)


def measure_min_seconds(run: Callable[[], object], min_total_seconds: float = 0.5) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < min_total_seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def build_linear_timer(
    in_features: int, out_features: int, max_rows: int, total_bytes: int
) -> Callable[[int], float]:
    """Returns a function from a row count to one layer's seconds, over weight copies of `total_bytes`."""
    kernels = create_bf16_kernels()
    matrix, x = (
        torch.randn(out_features, in_features).bfloat16(),
        torch.randn(max_rows, in_features).bfloat16(),
    )
    weights = [kernels.linear.pack_weight(matrix) for _ in range(-(-total_bytes // matrix.nbytes))]

    def run_layers(num_rows: int) -> Tensor:
        for weight in weights:
            out = kernels.linear.apply_linear(x[:num_rows], weight)
        return out

    replay = kernels.capture.capture_forward(run_layers, max_rows)
    return lambda num_rows: measure_min_seconds(lambda: replay(num_rows)) / len(weights)


@cache
def measure_roofline() -> Roofline:
    flops, bandwidths = [], []
    for in_features, out_features in (576, 3072), (2048, 2048):
        size = in_features * out_features
        time_cached = build_linear_timer(in_features, out_features, 384, 2**24)
        flops += [2 * num_rows * size / time_cached(num_rows) for num_rows in (96, 192, 384)]
        time_streamed = build_linear_timer(in_features, out_features, 2, STREAMED_BYTES)
        bandwidths += [BF16_BYTES * size / time_streamed(num_rows) for num_rows in (1, 2)]
    return Roofline(max(flops), max(bandwidths))


def count_layer_parameters(model: ModelConfig) -> int:
    return model.hidden_size * sum(layer.active_width for layer in model.layers)


def count_parameters_read(model: ModelConfig, batch_size: float) -> float:
    """By a decode step, if its tokens select experts independently."""
    num_parameters = float(model.num_active_parameters)
    for layer in model.layers:
        if layer.moe:  # each token after the first may select experts that it did not
            ratio = layer.moe.top_k / layer.moe.num_experts
            num_parameters += (
                model.hidden_size * layer.inactive_width * estimate_active_experts(batch_size - 1, ratio)
            )
    return num_parameters


def compute_min_seconds(load: LoadPattern, model: ModelConfig, roofline: Roofline) -> float:
    """Prefill at the peak rate, and then decoding in full batches, each of which reads the weights once."""
    layer_parameters, lm_head_parameters = count_layer_parameters(model), model.vocab_size * model.hidden_size
    pair_flops = 4 * sum(layer.num_heads * layer.head_dim for layer in model.attention_layers)

    def count_flops(start: int, length: int) -> float:
        return length * (2 * layer_parameters + pair_flops * (start + (length + 1) / 2))

    prefill_flops, decode_flops, num_decoded = {}, 0.0, 0
    for request in load.requests:
        position = 0
        for segment in request.segments:
            prefill_flops[segment] = count_flops(position, segment.length)  # Shared segments count once.
            position += segment.length
        decode_flops += (
            count_flops(position, request.output_tokens - 1) + 2 * lm_head_parameters * request.output_tokens
        )
        num_decoded += request.output_tokens - 1
    batch_size = load.concurrency or len(load.requests)
    decode_bytes = num_decoded / batch_size * BF16_BYTES * count_parameters_read(model, batch_size)
    prefill = roofline.compute_seconds(sum(prefill_flops.values()), 0)
    return prefill + roofline.compute_seconds(decode_flops, decode_bytes)
