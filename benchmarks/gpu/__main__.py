"""`make bench-gpu`: each benchmark has its own process, since a CUDA fault corrupts the context."""

import argparse
import json
import multiprocessing
import operator
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from benchmarks.gpu import attention, delta_net, families, linear, moe, serving, startup
from benchmarks.gpu.harness import IS_DRY_RUN, Metrics
from benchmarks.gpu.models import FAMILIES
from benchmarks.gpu.quantized_weights import GROUP_SIZES

RESULTS = Path(__file__).parents[1] / "results/gpu.json"
TOTAL_SECONDS = 720
_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}

# Given a temporary directory, yields metrics as it measures them, so that a failure keeps earlier ones.
Benchmark = Callable[[Path], Iterator[Metrics]]


class Row(NamedTuple):
    title: str
    measure: Benchmark
    targets: list[tuple[str, str, float]]  # a figure, a comparison and a bound
    timeout: float


ROWS = {
    "decode-attention": Row(
        "Decode attention, large batch", attention.measure_decode, [("share_of_bandwidth", ">=", 0.85)], 60
    ),
    "prefill-attention": Row(
        "Prefill attention, 2k to 16k", attention.measure_prefill, [("min_times_flash", ">=", 1)], 60
    ),
    "one-stream": Row("8B, one stream", serving.measure_single_stream, [("share_of_ceiling", ">=", 0.8)], 90),
    "shared-prefix": Row(
        "128 requests sharing an 8k prefix", serving.measure_shared_prefix, [("times_plain", ">=", 2)], 90
    ),
    "startup": Row(
        "8B ready, weights in the page cache", startup.measure_startup, [("seconds", "<=", 15)], 150
    ),
    "chat": Row(
        "8B, 256 concurrent chat requests",
        serving.measure_chat,
        [("times_transformers", ">=", 2), ("idle_share", "<", 0.03)],
        240,
    ),
    "int8-linear": Row(
        "Linear layers in int8, 1 to 8k rows", linear.measure_int8, [("min_times_cublas", ">=", 1)], 60
    ),
    "int8-one-stream": Row(
        "8B in int8, one stream",
        partial(serving.measure_single_stream, quantization="int8"),
        [("share_of_ceiling", ">=", 0.65)],
        90,
    ),
    **{
        name: Row(
            f"{name}, one stream and chat",
            partial(families.measure_family, name),
            [("share_of_ceiling", ">=", 0.5)],
            90,
        )
        for name in FAMILIES
    },
    "moe": Row(
        "MoE layers, 1 to 8k tokens",
        moe.measure_experts,
        [("min_share_of_bandwidth", ">=", 0.7), ("min_times_dense", ">=", 0.5)],
        90,
    ),
    "delta-net": Row(
        "Gated DeltaNet layer", delta_net.measure_layer, [("share_of_bandwidth", ">=", 0.7)], 60
    ),
    **{
        f"{element_type}-linear": Row(
            f"Linear layers with {element_type} weights, 1 to 8k rows",
            partial(linear.measure_quantized, element_type),
            [
                ("share_of_bandwidth_at_1", ">=", 0.7),
                ("min_times_cublas", ">=", 1 if element_type == "e4m3" else 0.7),
            ],
            60,
        )
        for element_type in GROUP_SIZES
    },
    "quantized-moe": Row(
        "Quantized MoE layers, 1 to 8k tokens",
        partial(moe.measure_experts, is_quantized=True),
        [("min_share_of_bandwidth", ">=", 0.5), ("min_times_dense", ">=", 0.5)],
        120,
    ),
    "fp8-attention": Row(
        "Attention with an FP8 KV cache",
        attention.measure_fp8,
        [("share_of_bandwidth", ">=", 0.7), ("min_times_flash", ">=", 0.8)],
        60,
    ),
    "fp8-one-stream": Row(
        "8B in FP8, one stream",
        partial(serving.measure_single_stream, quantization="fp8"),
        [("share_of_ceiling", ">=", 0.65)],
        120,
    ),
    "fp8-kv-one-stream": Row(
        "8B with an FP8 KV cache, one stream",
        partial(serving.measure_single_stream, kv_cache_dtype="fp8"),
        [("share_of_ceiling", ">=", 0.8)],
        90,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=")
    parser.add_argument("rows", nargs="*", help=f"in the order to run them. Default: {' '.join(ROWS)}")
    parser.add_argument("--output", type=Path, default=RESULTS, help="rewritten after each row")
    arguments = parser.parse_args()
    names = arguments.rows or list(ROWS)
    if unknown_names := [name for name in names if name not in ROWS]:
        parser.error(f"no row is named {unknown_names[0]}: use any of {' '.join(ROWS)}")

    deadline = time.monotonic() + TOTAL_SECONDS
    machine = run_isolated(_describe_machine, 60)
    if "error" in machine:
        sys.exit(f"No GPU can be used: {machine['error']}")
    print("A dry run in the interpreter: the figures mean nothing." if IS_DRY_RUN else machine["card"])
    if len(family_names := [name for name in names if name in FAMILIES]) > 1:
        # After a failure here, each row compiles its own kernels and reports its own error.
        run_isolated(partial(families.compile_kernels, family_names), 90)
    results = []
    for row in map(ROWS.__getitem__, names):
        figures = run_isolated(row.measure, min(row.timeout, deadline - time.monotonic()))
        results.append(result := evaluate_targets(row, figures))
        formatted = (f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in figures.items())
        print(
            f"{row.title}: {result['verdict']} ({result['target']})\n    {', '.join(formatted)}", flush=True
        )
        if not IS_DRY_RUN:
            arguments.output.parent.mkdir(parents=True, exist_ok=True)
            arguments.output.write_text(json.dumps(machine | {"rows": results}, indent=1) + "\n")
    sys.exit(any(result["verdict"] == "failed" for result in results))


def evaluate_targets(row: Row, figures: Metrics) -> Metrics:
    if "error" in figures:
        verdict = "failed"
    else:
        met = all(_COMPARISONS[sign](figures[name], bound) for name, sign, bound in row.targets)
        verdict = "met" if met else "missed"
    target = " and ".join(f"{name} {sign} {bound}" for name, sign, bound in row.targets)
    return {"measure": row.title, "target": target, "verdict": verdict, "figures": figures}


def run_isolated(measure: Benchmark, seconds: float) -> Metrics:
    """What `measure` yields, with an `error` if it raises, dies or runs out of time."""
    deadline = time.monotonic() + seconds
    figures: Metrics = {}
    context = multiprocessing.get_context("fork")  # safe, since this process never starts CUDA
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as directory:
        process = context.Process(target=_send_metrics, args=(measure, Path(directory), sender))
        process.start()
        sender.close()
        try:
            while receiver.poll(max(0, deadline - time.monotonic())):
                if (received := receiver.recv()) is None:
                    return figures
                figures |= received
            return figures | {"error": f"not done in {max(0, seconds):.0f} s"}
        except EOFError:
            return figures | {"error": "its process died"}
        finally:
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # whatever it started
            process.join()


def _send_metrics(measure: Benchmark, directory: Path, sender: Connection) -> None:
    os.setsid()
    try:
        for figures in measure(directory):
            sender.send(figures)
    except Exception as error:
        traceback.print_exc()
        sender.send({"error": f"{type(error).__name__}: {error}"})
    sender.send(None)


def _describe_machine(_: Path) -> Iterator[Metrics]:
    if not IS_DRY_RUN:
        yield {"card": torch.cuda.get_device_name(), "cuda": torch.version.cuda, "date": str(date.today())}
    yield {"torch": str(torch.__version__), "triton": triton.__version__}


if __name__ == "__main__":
    main()
