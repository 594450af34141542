"""Sections that measure one server's startup time, batch utilization, queue time and memory."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import mean

from benchmarks import servers
from benchmarks.context import PAGETIDE, BenchmarkContext, Row
from benchmarks.roofline import BF16_BYTES
from benchmarks.servers import Server, ServerCommand
from pagetide.bench.summary import summarize_run
from pagetide.bench.workloads import WORKLOADS, LoadPattern, generate_seed
from pagetide.config.engine import EngineConfig

_CHAT = WORKLOADS["chat"]
_MAX_NUM_SEQS = 32


def measure_startup(context: BenchmarkContext) -> list[Row]:
    def time_launch(command: ServerCommand) -> Row:
        with servers.run_server(command) as server:
            return {"seconds_to_first_token": server.startup_seconds}

    def time_cold_cache_launch(_seed: int) -> Row:
        with tempfile.TemporaryDirectory() as empty_directory:
            return time_launch(
                servers.build_pagetide_command(
                    context.model_directory,
                    PAGETIDE_KERNEL_CACHE=empty_directory,
                    PAGETIDE_PREBUILT_KERNELS="",
                )
            )

    warm = servers.build_pagetide_command(context.model_directory)
    time_launch(warm)  # fills the kernel cache and the page cache
    trials = {
        PAGETIDE: lambda _seed: time_launch(warm),
        f"{PAGETIDE}, empty kernel cache": time_cold_cache_launch,
    }
    if context.vllm_venv:
        eager = servers.build_vllm_command(
            context.vllm_venv, context.model_directory, context.vllm_dtype, "--enforce-eager"
        )
        trials["vLLM --enforce-eager"] = lambda _seed: time_launch(eager)
    seconds = {name: row["seconds_to_first_token"] for name, row in context.run_interleaved(trials).items()}
    return [
        {"name": name, "seconds_to_first_token": duration, "our_speedup": duration / seconds[PAGETIDE]}
        for name, duration in seconds.items()
    ]


def measure_saturation(context: BenchmarkContext) -> list[Row]:
    server = context.start_server(
        PAGETIDE,
        servers.build_pagetide_command(context.model_directory, "--max-num-seqs", str(_MAX_NUM_SEQS)),
    )

    def run_trial(seed: int) -> Row:
        with server.resume_temporarily():
            overload = replace(_CHAT, num_clients=_MAX_NUM_SEQS * 3 // 2, num_requests=3 * _MAX_NUM_SEQS)
            utilization, capacity = _measure_batch_utilization(server, overload.build_load(seed))
            load = replace(_CHAT, num_requests=32).build_load(seed + 1)
            queue_seconds = _measure_mean_queue_time(server, load.with_poisson_arrivals(capacity / 2))
        return {
            "batch_utilization": utilization,
            "requests_per_second": capacity,
            "queue_seconds_at_half": queue_seconds,
        }

    return [{"name": PAGETIDE, **context.run_interleaved({PAGETIDE: run_trial})[PAGETIDE]}]


def measure_memory(context: BenchmarkContext) -> list[Row]:
    model, load = context.model_config, _CHAT.build_load(generate_seed())
    with servers.run_server(servers.build_pagetide_command(context.model_directory)) as server:
        server.measure_load(load)
        resident = sum(process.memory_info().rss for process in server.list_processes())
    weights = BF16_BYTES * model.num_parameters
    # Full blocks stay cached, so at least these were touched. Any others count as overhead.
    block_size = EngineConfig.block_size
    tokens = sum(
        (request.prompt_tokens + request.output_tokens - 1) // block_size * block_size
        for request in load.requests
    )
    token_bytes = (
        2 * BF16_BYTES * sum(layer.num_kv_heads * layer.head_dim for layer in model.attention_layers)
    )
    kv = min(tokens * token_bytes, servers.KV_CACHE_GIB * 2**30)
    sizes = {"resident": resident, "weights": weights, "kv_touched": kv, "overhead": resident - weights - kv}
    return [{"name": PAGETIDE} | {f"{name}_mb": size / 1e6 for name, size in sizes.items()}]


def _measure_batch_utilization(server: Server, load: LoadPattern) -> tuple[float, float]:
    """Returns the mean batch utilization while every client has a request open, and requests per second."""
    running = {}
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(server.send_load, load)
        while not future.done():
            time.sleep(0.1)
            running[time.perf_counter()] = server.get_metric("vllm:num_requests_running")
    records = future.result()
    saturated = [count for sample_time, count in running.items() if sample_time <= records[-1].send_time]
    return mean(saturated) / _MAX_NUM_SEQS, summarize_run(records).requests_per_second


def _measure_mean_queue_time(server: Server, load: LoadPattern) -> float:
    before = server.get_metric("vllm:request_queue_time_seconds_sum")
    server.measure_load(load)
    return (server.get_metric("vllm:request_queue_time_seconds_sum") - before) / len(load.requests)
