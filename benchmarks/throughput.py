"""Sections that compare throughput and latency over HTTP."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks import servers
from benchmarks.context import PAGETIDE, BenchmarkContext, Row, Trial
from benchmarks.roofline import compute_min_seconds, measure_roofline
from benchmarks.servers import Server
from pagetide.bench.command import format_client_count
from pagetide.bench.workloads import WORKLOADS, LoadPattern, Workload

STATIC_BATCH_SIZE = 32
_CHAT = WORKLOADS["chat"]
_THROUGHPUT_KEY = "output_tokens_per_second"
_LATENCY_KEYS = "ttft_p50", "ttft_p99", "itl_p50", "itl_p99"


def measure_workload(name: str, context: BenchmarkContext) -> list[Row]:
    min_seconds = compute_min_seconds(WORKLOADS[name].build_load(0), context.model_config, measure_roofline())
    medians = context.run_interleaved(_build_trials(context.servers, WORKLOADS[name]))
    return [
        row
        | {key: result[key] for key in ("prompt_tokens_per_second", *_LATENCY_KEYS)}
        | {
            "our_itl_p99_ratio": medians[PAGETIDE]["itl_p99"] / result["itl_p99"],
            "share_of_ceiling": min_seconds / result["duration"],
        }
        for row, result in zip(_compute_speedups(medians), medians.values(), strict=True)
    ]


def compare_static_batching(context: BenchmarkContext) -> list[Row]:
    model = AutoModelForCausalLM.from_pretrained(context.model_directory, dtype=torch.bfloat16)
    _generate_in_batches(model, replace(_CHAT, prompt_range=(16, 16), output_range=(4, 4)).build_load(0))
    static = {"transformers": lambda seed: _generate_in_batches(model, _CHAT.build_load(seed))}
    return _compute_speedups(
        context.run_interleaved(_build_trials({PAGETIDE: context.pagetide_server}, _CHAT) | static)
    )


def measure_prefix_cache_overhead(context: BenchmarkContext) -> list[Row]:
    return _compare_with_flags(context, "without a prefix cache", "--no-enable-prefix-caching")


def compare_transformers_backend(context: BenchmarkContext) -> list[Row]:
    return _compare_with_flags(context, "transformers backend", "--model-impl", "transformers")


def _compare_with_flags(context: BenchmarkContext, name: str, *flags: str) -> list[Row]:
    """On chat. Both servers are new, so that `flags` are their only difference."""
    pair = {
        each: context.start_server(each, servers.build_pagetide_command(context.model_directory, *own_flags))
        for each, own_flags in {PAGETIDE: (), name: flags}.items()
    }
    return _compute_speedups(context.run_interleaved(_build_trials(pair, _CHAT)))


def sweep_concurrency(context: BenchmarkContext) -> list[Row]:
    rows = []
    for num_clients in 1, 4, 16, 32:
        workload = replace(_CHAT, num_clients=num_clients, num_requests=2 * num_clients)
        for name, result in context.run_interleaved(_build_trials(context.servers, workload)).items():
            columns = {key: result[key] for key in (_THROUGHPUT_KEY, *_LATENCY_KEYS, "failed")}
            rows.append({"name": name, "load": format_client_count(num_clients), **columns})
    return rows


def _build_trials(named_servers: Mapping[str, Server], workload: Workload) -> dict[str, Trial]:
    def run_trial(server: Server, seed: int) -> Row:
        return asdict(server.measure_load(workload.build_load(seed)))

    return {name: partial(run_trial, server) for name, server in named_servers.items()}


def _compute_speedups(medians: Mapping[str, Row]) -> list[Row]:
    return [
        {
            "name": name,
            _THROUGHPUT_KEY: result[_THROUGHPUT_KEY],
            "our_speedup": medians[PAGETIDE][_THROUGHPUT_KEY] / result[_THROUGHPUT_KEY],
        }
        for name, result in medians.items()
    ]


def _generate_in_batches(model: PreTrainedModel, load: LoadPattern) -> Row:
    """A batch is padded to its longest prompt and runs to its longest output. Only requested tokens count."""
    start = time.perf_counter()
    for offset in range(0, len(load.requests), STATIC_BATCH_SIZE):
        batch = load.requests[offset : offset + STATIC_BATCH_SIZE]
        prompts = [torch.tensor(load.build_prompt(request)) for request in batch]
        input_ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
        max_new_tokens = max(request.output_tokens for request in batch)
        output_ids = model.generate(  # type: ignore[operator]
            input_ids,
            attention_mask=input_ids != 0,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
        assert output_ids.shape[1] == input_ids.shape[1] + max_new_tokens
    seconds = time.perf_counter() - start
    return {_THROUGHPUT_KEY: sum(request.output_tokens for request in load.requests) / seconds}
