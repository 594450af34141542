"""The router's overhead with a synthetic backend. It has one core, and the other processes share another."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.context import Row
from benchmarks.processes import PinnedProcess, compare_latency, run_pinned, run_router
from pagetide.bench.workloads import LoadPattern, PromptSegment, Request
from pagetide.errors import StartupError

_RAMP_SECONDS = 2  # over which the streams open


@contextmanager
def _run_routed_backend(chunk_interval: float) -> Iterator[tuple[PinnedProcess, PinnedProcess]]:
    cores = sorted(os.sched_getaffinity(0))
    with (
        run_pinned("benchmarks.router.synthetic_backend", str(chunk_interval), cores=cores[-1:]) as backend,
        run_router([backend], cores[:1]) as router,
    ):
        os.sched_setaffinity(0, cores[-1:])
        try:
            yield backend, router
        finally:
            os.sched_setaffinity(0, cores)


def measure_latency() -> list[Row]:
    """One request at a time, each on a new connection, with a prompt of 500 token ids."""
    load = LoadPattern(
        [Request((PromptSegment(index, 500),), 1) for index in range(200)], seed=0, concurrency=1
    )
    with _run_routed_backend(0) as (backend, router):
        return compare_latency(backend, router, load)


def measure_streaming() -> list[Row]:
    return [
        _measure_open_streams(1000, 25_000, 8),
        _measure_open_streams(1000, 40_000, 8),
        _measure_open_streams(2000, 22_000, 25),
    ]


def _measure_open_streams(num_streams: int, chunks_per_second: int, seconds: int) -> Row:
    """The backend runs slightly below `chunks_per_second`. The row reports the measured rate."""
    chunk_interval = num_streams / chunks_per_second
    requests = [
        Request(
            (PromptSegment(index, 2000),),
            round(seconds / chunk_interval),
            _RAMP_SECONDS * index / num_streams,
        )
        for index in range(num_streams)
    ]
    with _run_routed_backend(chunk_interval) as (_, router):
        cpu_before = sum(router.handle.cpu_times()[:2])
        records = router.send_load(LoadPattern(requests, seed=0))
        cpu_seconds = sum(router.handle.cpu_times()[:2]) - cpu_before
        status = Path(f"/proc/{router.handle.pid}/status").read_text()
        peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    arrival_times, write_times = np.array(
        [
            (arrival_time, float(timestamp))
            for record in records
            for arrival_time, chunk in zip(record.chunk_times, record.chunks, strict=True)
            for timestamp in re.findall(rb'"text":"([\d.]+)"', chunk)
        ]
    ).T
    # Only the time when every stream is open counts.
    start = max(record.chunk_times[0] for record in records)
    end = min(record.chunk_times[-1] for record in records)
    if end <= start:
        raise StartupError(
            f"The {num_streams} streams were never all open at once: the cores are too busy or slow."
        )
    delays = (arrival_times - write_times)[(start <= arrival_times) & (arrival_times < end)] * 1000
    return {
        "open_streams": num_streams,
        "chunks_per_second": len(delays) / (end - start),
        "delay_p50_ms": float(np.median(delays)),
        "delay_p99_ms": float(np.percentile(delays, 99)),
        "cpu_us_per_chunk": cpu_seconds / len(arrival_times) * 1e6,
        "peak_memory_mb": peak_kib * 1024 / 1e6,
    }
