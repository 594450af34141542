"""Compares `--quantization` and quantized checkpoints with bf16: perplexity, startup time and memory."""

import argparse
import dataclasses
import difflib
import inspect
import tarfile
from collections.abc import Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any, Literal

from torch import Tensor

from benchmarks import servers
from benchmarks.context import BenchmarkContext, Row, log_progress
from benchmarks.loading_memory import call_in_new_process, measure_loading
from benchmarks.perplexity import compute_logprobs, tokenize_passages
from pagetide.config.engine import EngineConfig
from pagetide.distributed.group import TensorParallelGroup
from pagetide.engine.core import Engine
from pagetide.models.loader import load_model
from pagetide.worker.device import select_kernels

_QUANTIZATIONS: dict[str, Literal["int8"] | None] = {"bf16": None, "int8": "int8"}


def measure_perplexity(context: BenchmarkContext) -> list[Row]:
    articles = [topics[name] for name in sorted(topics)]
    modules = [inspect.getsource(module) for module in (argparse, dataclasses, difflib, inspect, tarfile)]
    texts = {
        "documentation": tokenize_passages(context, articles, 16, 512),
        "source code": tokenize_passages(context, modules, 4, 2048),
        # The first token's outlier activations have the most effect on the tokens just after it.
        "short passages": tokenize_passages(context, articles, 64, 64),
    }
    sizes = {"max_model_len": 2049, "num_gpu_blocks_override": 1024}  # Two engines are in memory at once.
    engines = [
        context.create_engine(quantization=quantization, **sizes) for quantization in _QUANTIZATIONS.values()
    ]
    rows = []
    for name, passages in texts.items():
        bf16_logprobs, int8_logprobs = (compute_logprobs(engine, passages).double() for engine in engines)
        rows.append(
            {
                "name": name,
                "tokens": bf16_logprobs.numel(),
                "bf16_perplexity": (-bf16_logprobs.mean()).exp().item(),
                "int8_perplexity": (-int8_logprobs.mean()).exp().item(),
                "change_percent": 100 * (bf16_logprobs - int8_logprobs).mean().expm1().item(),
                "mean_logprob_error": (bf16_logprobs - int8_logprobs).abs().mean().item(),
            }
        )
    return rows


def measure_footprint(context: BenchmarkContext) -> list[Row]:
    def measure_launch(quantization: str | None, _seed: int) -> Row:
        flags = ["--quantization", quantization] if quantization else []
        with servers.run_server(servers.build_pagetide_command(context.model_directory, *flags)) as server:
            resident = sum(process.memory_info().rss for process in server.list_processes())
            return {"resident_mb": resident / 1e6, "seconds_to_first_token": server.startup_seconds}

    trials = {name: partial(measure_launch, quantization) for name, quantization in _QUANTIZATIONS.items()}
    for trial in trials.values():
        trial(0)  # fills the kernel cache and the page cache
    sizes = {
        name: _count_weight_bytes(context, quantization) for name, quantization in _QUANTIZATIONS.items()
    }
    return [
        {"name": name, "weights_mb": sizes[name] / 1e6, "share_of_bf16": sizes[name] / sizes["bf16"], **row}
        for name, row in context.run_interleaved(trials).items()
    ]


def compare_formats(context: BenchmarkContext) -> list[Row]:
    """The model in bf16, with each option, and as each checkpoint from `benchmarks.quantized_models`."""
    passages = tokenize_passages(context, [topics[name] for name in sorted(topics)], 4, 512)
    cases: dict[str, dict[str, Any]] = {
        "bf16": {},
        "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
        "--quantization int8": {"quantization": "int8"},
        "--quantization fp8": {"quantization": "fp8"},
    }
    if context.quantized_models:
        configs = sorted(context.quantized_models.glob("*/config.json"))
        cases |= {path.parent.name: {"model": str(path.parent)} for path in configs}
    defaults = {
        "model": str(context.model_directory),
        "device": "cpu",
        "max_model_len": 513,
        "num_gpu_blocks_override": 256,
    }
    rows: list[Row] = []
    for name, options in cases.items():
        row = {"name": name} | call_in_new_process(
            _measure_format, EngineConfig(**defaults | options), passages
        )
        rows.append(
            row | {"change_percent": 100 * (row["perplexity"] / (rows or [row])[0]["perplexity"] - 1)}
        )
        log_progress(f"  {rows[-1]}")
    return rows


def _measure_format(config: EngineConfig, passages: list[list[int]]) -> Row:
    memory = measure_loading(config)
    return {"perplexity": (-compute_logprobs(Engine(config), passages).double().mean()).exp().item()} | memory


def _count_weight_bytes(context: BenchmarkContext, quantization: Literal["int8"] | None) -> int:
    """Counts every tensor that the loaded model holds, scales and padding included."""
    config = EngineConfig(model=str(context.model_directory), device="cpu", quantization=quantization)
    model = load_model(
        config, context.model_config, select_kernels(config, context.model_config), TensorParallelGroup()
    )
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in _find_tensors(model)}.values())


def _find_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, partial):
        yield from _find_tensors(list(value.keywords.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_tensors(item)
    elif type(value).__module__.startswith(("pagetide.layers", "pagetide.models")):
        yield from _find_tensors(list(vars(value).values()))
