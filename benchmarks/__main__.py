"""`make bench`: runs the selected sections on each model."""

import argparse
import signal
import sys
from collections.abc import Callable
from datetime import date
from functools import partial
from pathlib import Path

from benchmarks import (
    cost_model,
    disaggregation,
    features,
    kernels,
    llama_cpp_comparison,
    loading_memory,
    perplexity,
    quantization,
    quantized_speed,
    resource_usage,
    results,
    speculation,
    throughput,
)
from benchmarks.context import BenchmarkContext, Row, log_progress
from pagetide.bench.workloads import WORKLOADS
from pagetide.errors import StartupError
from pagetide.models.hub import locate_model

SECTIONS: dict[str, Callable[[BenchmarkContext], list[Row]]] = {
    **{name: partial(throughput.measure_workload, name) for name in WORKLOADS},
    "static-batching": throughput.compare_static_batching,
    "sweep": throughput.sweep_concurrency,
    "prefix-cache": throughput.measure_prefix_cache_overhead,
    "transformers-backend": throughput.compare_transformers_backend,
    "cost-model": cost_model.measure_prediction_error,
    "loading-memory": loading_memory.measure_loading_memory,
    "startup": resource_usage.measure_startup,
    "saturation": resource_usage.measure_saturation,
    "memory": resource_usage.measure_memory,
    "llama-cpp": llama_cpp_comparison.compare_llama_cpp,
    "perplexity": perplexity.measure_perplexity,
    "int8-perplexity": quantization.measure_perplexity,
    "int8-footprint": quantization.measure_footprint,
    "quantized-formats": quantization.compare_formats,
    "quantized-speed": quantized_speed.compare_formats,
    "q4-llama-cpp": quantized_speed.compare_llama_cpp,
    "int8-llama-cpp": partial(llama_cpp_comparison.compare_llama_cpp, quantization="int8"),
    "speculation": speculation.measure_ngram,
    "draft-model": speculation.measure_draft_model,
    "disaggregation": disaggregation.measure_mixed_traffic,
    "disaggregation-saturated": disaggregation.measure_saturated,
    "features": features.measure_features,
    "kernels": kernels.measure_kernels,
}
GROUPS = {"workloads": list(WORKLOADS), "all": list(SECTIONS)}
_ROOT = Path(__file__).parents[1]


def parse_arguments() -> argparse.Namespace:
    def parse_path(text: str) -> Path:
        return Path(text).expanduser().absolute()

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, [*SECTIONS, *GROUPS]
    add(
        "--models",
        nargs="+",
        default=["HuggingFaceTB/SmolLM2-135M-Instruct"],
        help="Hub names or directories",
    )
    add(
        "--sections",
        nargs="+",
        choices=names,
        default=["workloads", "static-batching"],
        metavar="NAME",
        help=f"From {', '.join(names)} (default: workloads static-batching)",
    )
    add("--rounds", type=int, default=3, help="Trials for each server (default: 3)")
    add("--vllm", type=parse_path, metavar="VENV", help="A virtual environment with vLLM's CPU build")
    add(
        "--vllm-dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="Without AVX-512, vLLM is faster in float32 (default: bfloat16)",
    )
    add("--llama-cpp", type=parse_path, metavar="VENV", help="A virtual environment with llama-cpp-python")
    add(
        "--quantized-models",
        type=parse_path,
        metavar="DIRECTORY",
        help="The model's checkpoints from benchmarks.quantized_models, for the sections on formats",
    )
    add(
        "--results",
        type=parse_path,
        default=_ROOT / "benchmarks/results",
        metavar="DIRECTORY",
        help="The output directory for JSON results",
    )
    add(
        "--plot",
        type=parse_path,
        default=_ROOT / "docs/latency-throughput.png",
        help="The output file for the sweep's plot",
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    unavailable = set()
    for flag, value, sections in (
        ("--llama-cpp", args.llama_cpp, {"llama-cpp", "int8-llama-cpp", "q4-llama-cpp"}),
        ("--quantized-models", args.quantized_models, {"quantized-speed", "q4-llama-cpp"}),
    ):
        if not value:
            unavailable |= sections
            for name in sections.intersection(args.sections):
                parser.error(f"the {name} section requires {flag}")
    selected = {section for name in args.sections for section in GROUPS.get(name, [name])}
    args.sections = [name for name in SECTIONS if name in selected - unavailable]
    return args


def main(args: argparse.Namespace) -> None:
    versions = results.describe_versions(args.vllm, args.llama_cpp)
    directories = {Path(model).name: locate_model(model) for model in args.models}
    machine = results.describe_machine()
    print(results.format_markdown("This machine", [machine]), flush=True)
    metadata = {"date": str(date.today()), "machine": machine, "versions": versions, "rounds": args.rounds}
    metadata |= {"vllm_dtype": args.vllm_dtype} if args.vllm else {}
    for index, (model, directory) in enumerate(directories.items()):
        context = BenchmarkContext(
            directory, args.rounds, args.vllm, args.llama_cpp, args.vllm_dtype, args.quantized_models
        )
        with context.exit_stack:
            for section in args.sections:
                if section == "kernels" and index:  # the same for every model
                    continue
                result_name = "8B-shapes" if section == "kernels" else model
                log_progress(f"{result_name}: {section}")
                context.samples = []
                rows = SECTIONS[section](context)
                record = metadata | {"rows": rows, "samples": context.samples}
                results.store_section(args.results / f"{result_name}.json", section, record)
                print(results.format_markdown(f"{result_name}: {section}", rows), flush=True)
                if section == "sweep":
                    results.plot_sweeps(args.results, args.plot)


if __name__ == "__main__":
    for signal_number in (
        signal.SIGTERM,
        signal.SIGHUP,
    ):  # Exit through cleanup, or suspended servers would remain.
        if signal.getsignal(signal_number) is not signal.SIG_IGN:  # It is ignored under nohup.
            signal.signal(signal_number, signal.default_int_handler)
    try:
        main(parse_arguments())
    except StartupError as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
