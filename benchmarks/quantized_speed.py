"""The sections that time each weight format beside bf16, and 4 bits beside llama.cpp. All run in process."""

import time
from dataclasses import replace
from functools import partial

from benchmarks.context import BenchmarkContext, Row, run_load
from benchmarks.llama_cpp_comparison import compare_llama_cpp_q4
from pagetide.bench.workloads import WORKLOADS, Workload
from pagetide.engine.core import Engine

# Far shorter than the standard workloads, since every format runs them.
_WORKLOADS = {
    "single": Workload(1, 1, (8, 8), (96, 96)),
    "chat": replace(WORKLOADS["chat"], num_requests=32, prompt_range=(16, 64), output_range=(8, 32)),
}
_Q4_CHECKPOINT = "ct-w4a16"


def compare_formats(context: BenchmarkContext) -> list[Row]:
    assert context.quantized_models
    engines = {
        "bf16": context.create_engine(),
        "--quantization int8": context.create_engine(quantization="int8"),
        "--quantization fp8": context.create_engine(quantization="fp8"),
    }
    for path in sorted(context.quantized_models.glob("*/config.json")):
        engines[path.parent.name] = replace(context, model_directory=path.parent).create_engine()
    rows = {name: {"name": name} for name in engines}
    for workload_name, workload in _WORKLOADS.items():
        medians = context.run_interleaved(
            {name: partial(_run_trial, engines[name], workload) for name in engines}
        )
        for name, result in medians.items():
            rate = result["tokens_per_second"]
            rows[name] |= {
                f"{workload_name}_tokens_per_second": rate,
                f"{workload_name}_to_bf16_ratio": rate / medians["bf16"]["tokens_per_second"],
            }
    return list(rows.values())


def compare_llama_cpp(context: BenchmarkContext) -> list[Row]:
    assert context.quantized_models
    return compare_llama_cpp_q4(context, context.quantized_models / _Q4_CHECKPOINT)


def _run_trial(engine: Engine, workload: Workload, seed: int) -> Row:
    load, start = workload.build_load(seed), time.perf_counter()
    run_load(engine, load, temperature=0)
    num_tokens = sum(request.output_tokens for request in load.requests)
    return {"tokens_per_second": num_tokens / (time.perf_counter() - start)}
