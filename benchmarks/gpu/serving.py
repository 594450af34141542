"""The whole engine in Llama-3.1-8B's shape, with no HTTP or tokenizer. Every load is greedy."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu import harness
from benchmarks.gpu.harness import DEVICE, DTYPE, Metrics, select_by_mode
from benchmarks.gpu.models import LLAMA_8B
from pagetide.engine.core import Engine
from pagetide.models.config import ModelConfig
from pagetide.models.layer_config import AttentionConfig, DeltaNetConfig
from pagetide.protocol.engine import NewSequence, TokenParams
from pagetide_kernels import DeltaNetShape
from pagetide_kernels.triton import TritonKernels

OUTPUT_TOKENS = select_by_mode(128, dry_run=2)
MODEL = ModelConfig.from_dict(LLAMA_8B)

Prompts = list[list[int]]

_random = random.Random(0)
_ids = itertools.count()


def measure_single_stream(
    directory: Path, quantization: str | None = None, kv_cache_dtype: str = "auto"
) -> Iterator[Metrics]:
    bandwidth = harness.measure_memory_bandwidth()
    engine = harness.create_engine(
        harness.write_config(directory, LLAMA_8B), quantization=quantization, kv_cache_dtype=kv_cache_dtype
    )
    bytes_per_weight: float = 1 if quantization else DTYPE.itemsize
    if quantization == "fp8":  # the LM head stays in 16 bits
        bytes_per_weight += MODEL.vocab_size * MODEL.hidden_size / MODEL.num_active_parameters
    kv_itemsize = 1 if kv_cache_dtype == "fp8" else DTYPE.itemsize
    yield compare_stream_with_ceiling(engine, MODEL, bandwidth, bytes_per_weight, kv_itemsize)


def compare_stream_with_ceiling(
    engine: Engine,
    model: ModelConfig,
    bandwidth: float,
    bytes_per_weight: float,
    kv_itemsize: int = DTYPE.itemsize,
) -> Metrics:
    prompt_tokens = select_by_mode(128, dry_run=4)
    for _ in range(select_by_mode(2, dry_run=1)):  # the first run warms up
        arrivals = _generate(engine, [_create_prompt(prompt_tokens)])
    speed = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
    context_length = prompt_tokens + OUTPUT_TOKENS // 2
    cache_bytes = sum(_count_cache_bytes(layer.mixer, context_length, kv_itemsize) for layer in model.layers)
    ceiling = bandwidth / (model.num_active_parameters * bytes_per_weight + cache_bytes)
    return {
        "tokens_per_second": speed,
        "ceiling_tokens_per_second": ceiling,
        "share_of_ceiling": speed / ceiling,
    }


def _count_cache_bytes(mixer: AttentionConfig | DeltaNetConfig, context_length: int, kv_itemsize: int) -> int:
    """A token reads the keys and values in its window, or reads and writes a recurrent state."""
    if isinstance(mixer, DeltaNetConfig):
        return 2 * DeltaNetShape(*astuple(mixer)).state_bytes
    num_keys = min(context_length, mixer.sliding_window or context_length)
    return num_keys * 2 * mixer.num_kv_heads * mixer.head_dim * kv_itemsize


def create_chat_prompts(count: int) -> Prompts:
    """The lengths are the same at every call, and the tokens differ."""
    lengths = random.Random(0).choices(select_by_mode(range(64, 513), dry_run=range(4, 6)), k=count)
    return [_create_prompt(length) for length in lengths]


def measure_chat(directory: Path) -> Iterator[Metrics]:
    warmup, timed, profiled = (create_chat_prompts(select_by_mode(256, dry_run=2)) for _ in range(3))
    engine = harness.create_engine(harness.write_config(directory, LLAMA_8B))
    _generate(engine, warmup[: select_by_mode(32, dry_run=0)])
    speed = measure_throughput(engine, timed)
    yield {"tokens_per_second": speed}
    yield {"idle_share": _measure_idle_share(lambda: _generate(engine, profiled))}  # noqa: F821
    del engine  # transformers needs its memory
    harness.release_memory()
    peer_metrics = _measure_transformers(warmup[: select_by_mode(32, dry_run=0)], timed)
    yield peer_metrics | {"times_transformers": speed / peer_metrics["transformers_tokens_per_second"]}


def measure_shared_prefix(directory: Path) -> Iterator[Metrics]:
    """Both paths find the prefix in the cache. The plain one reads it once for each sequence."""
    requests, prefix_tokens, suffix_tokens = select_by_mode((128, 8192, 32), dry_run=(2, 16, 1))
    prefix = _create_prompt(prefix_tokens)
    prompts = [prefix + _create_prompt(suffix_tokens) for _ in range(requests)]

    def measure_speed(shares_prefixes: bool) -> float:
        kernels = TritonKernels(DEVICE, DTYPE, shares_prefixes=shares_prefixes)
        engine = harness.create_engine(harness.write_config(directory, LLAMA_8B), kernels)
        _generate(engine, [prefix], output_tokens=1)
        return measure_throughput(engine, prompts)

    yield {"tokens_per_second": (shared := measure_speed(True))}
    yield {"plain_tokens_per_second": (plain := measure_speed(False)), "times_plain": shared / plain}


def _create_prompt(count: int) -> list[int]:
    # Every other model's vocabulary is at least as large.
    return _random.choices(range(MODEL.vocab_size), k=count)


def _generate(engine: Engine, prompts: Prompts, output_tokens: int = OUTPUT_TOKENS) -> list[float]:
    """When each token arrived."""
    for prompt in prompts:
        engine.add_sequence(
            NewSequence(next(_ids), prompt, TokenParams(max_tokens=output_tokens, temperature=0))
        )
    arrivals: list[float] = []
    while engine.has_work:
        arrivals += len(engine.step().outputs) * [time.perf_counter()]
    return arrivals


def measure_throughput(engine: Engine, prompts: Prompts) -> float:
    started_at = time.perf_counter()
    arrivals = _generate(engine, prompts)
    return len(arrivals) / (arrivals[-1] - started_at)


def _measure_idle_share(run: Callable[[], object]) -> float:
    """Of the time from the first kernel to the last, the share in which no kernel or copy ran."""
    with profile(
        activities=[select_by_mode(ProfilerActivity.CUDA, dry_run=ProfilerActivity.CPU)]
    ) as profiler:
        run()
    device = select_by_mode(DeviceType.CUDA, dry_run=DeviceType.CPU)
    spans = sorted(
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        if event.device_type == device
    )
    idle, busy_until = 0.0, spans[0][0]
    for start, end in spans:
        idle += max(0, start - busy_until)
        busy_until = max(busy_until, end)
    return idle / (busy_until - spans[0][0])


def _measure_transformers(warmup: Prompts, timed: Prompts) -> Metrics:
    """Its continuous batching at its defaults, which take a flash attention if one is installed."""
    import transformers

    config = transformers.AutoConfig.for_model(**LLAMA_8B)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=select_by_mode(DTYPE, dry_run=torch.float32)
        )
    with model.eval().continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            max_requests_per_batch=len(timed),
            **select_by_mode({}, dry_run={"num_blocks": 8, "max_batch_tokens": 32}),
        ),
    ) as manager:
        for prompts in (warmup, timed):
            started_at = time.perf_counter()
            for _ in manager.add_requests(prompts, max_new_tokens=OUTPUT_TOKENS):
                while (result := manager.get_result(timeout=1)) is None:
                    if not manager.is_running():
                        raise RuntimeError("transformers stopped generating")
                if len(result.generated_tokens) != OUTPUT_TOKENS:
                    raise RuntimeError(f"transformers stopped a response early: {result.error}")
        seconds = time.perf_counter() - started_at
        return {
            "transformers_version": transformers.__version__,
            "transformers_attention": model.config._attn_implementation,
            "transformers_tokens_per_second": len(timed) * OUTPUT_TOKENS / seconds,
        }
