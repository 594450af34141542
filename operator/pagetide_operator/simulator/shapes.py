"""Synthetic traffic: Poisson arrivals of chat-sized requests, at a rate that varies over time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pagetide.protocol.traces import TraceRequest

_HOUR = 3600


class TrafficShape(NamedTuple):
    seconds: int
    rate: Callable[[np.ndarray, np.random.Generator], np.ndarray]  # requests per second, at each second


def _sample_burst_mask(
    time: np.ndarray, rng: np.random.Generator, period: int, min_seconds: int, max_seconds: int
) -> np.ndarray:
    """True during one burst in each `period`, at a uniformly random offset."""
    index, offset = np.divmod(time, period)
    durations = rng.uniform(min_seconds, max_seconds, index[-1] + 1)
    starts = rng.uniform(0, period - durations)
    return (starts[index] <= offset) & (offset < (starts + durations)[index])


SHAPES = {
    "steady": TrafficShape(_HOUR, lambda time, _: np.full(len(time), 6.0)),
    "step": TrafficShape(_HOUR, lambda time, _: np.where((time >= 900) & (time < 2400), 8.0, 1.0)),
    "spikes": TrafficShape(_HOUR, lambda time, rng: 1 + 9 * _sample_burst_mask(time, rng, 300, 15, 45)),
    # A diurnal cycle compressed into four hours, with a long trough.
    "daily": TrafficShape(4 * _HOUR, lambda time, _: 0.3 + 9.7 * np.sin(np.pi * time / len(time)) ** 4),
    "idle": TrafficShape(
        4 * _HOUR, lambda time, rng: 0.01 + 6 * _sample_burst_mask(time, rng, _HOUR, 180, 420)
    ),
}


def generate_trace(shape: TrafficShape, seed: int) -> list[TraceRequest]:
    rng, seconds = np.random.default_rng(seed), np.arange(shape.seconds)
    starts = np.repeat(seconds, rng.poisson(shape.rate(seconds, rng)))
    arrivals = np.sort(starts + rng.random(len(starts)))

    def sample_lengths(median: int, maximum: int) -> list[int]:
        return rng.lognormal(np.log(median), 0.7, len(starts)).clip(1, maximum).astype(int).tolist()

    prompt_lengths = sample_lengths(median=900, maximum=7000)
    output_lengths = sample_lengths(median=160, maximum=1000)
    return list(map(TraceRequest, arrivals.tolist(), prompt_lengths, output_lengths, strict=True))


def scale_trace(trace: Sequence[TraceRequest], factor: float, seed: int) -> list[TraceRequest]:
    """Repeats each request `factor` times on average. A copy arrives within 1 s, with its own block ids."""
    rng = np.random.default_rng(seed)
    counts = (factor + rng.random(len(trace))).astype(int).tolist()
    requests = [request for request, count in zip(trace, counts, strict=True) if count]
    for request, count in zip(trace, counts, strict=True):
        for copy_index in range(1, count):
            block_ids = tuple(hash((block_id, copy_index)) for block_id in request.block_ids)
            requests.append(request._replace(arrival=request.arrival + rng.random(), block_ids=block_ids))
    return sorted(requests)
