"""The engine's options: the one definition behind `pagetide serve`'s flags and `LLM`'s arguments."""

from dataclasses import MISSING, dataclass
from typing import Literal

from pagetide.config.options import option
from pagetide.config.speculative import SpeculativeConfig

DEFAULT_MAX_NUM_SEQS = {"cpu": 32, "cuda": 256}

ModelImplementation = Literal["auto", "transformers"]
# `int8` and `fp8` quantize at load time. The others only name the format of a quantized checkpoint.
Quantization = Literal[
    "int8", "fp8", "awq", "gptq", "compressed-tensors", "modelopt", "modelopt_fp4", "mxfp4"
]
KVCacheDtype = Literal["auto", "fp8", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = option(MISSING, "Hugging Face Hub model id, or a local directory")
    revision: str | None = option(None, "Hub branch, tag or commit")
    download_dir: str | None = option(None, "Cache directory for Hub downloads")
    load_format: Literal["auto", "safetensors", "dummy"] = option(
        "auto", "Checkpoint format. dummy uses random weights"
    )
    model_impl: ModelImplementation = option(  # noqa: RUF009
        "auto", "auto uses a native model if there is one, and otherwise the transformers backend"
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto selects a GPU if one is available")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto",
        "Data type of the activations and the unquantized weights. auto selects a 16-bit type",
        value_aliases={"half": "float16", "float": "float32"},
    )
    quantization: Quantization | None = option(  # noqa: RUF009
        None,
        "int8 or fp8 quantizes the weights at load time. A quantized checkpoint needs no value, "
        "and any that is given must match its format",
        value_aliases={"awq_marlin": "awq", "gptq_marlin": "gptq"},
    )
    kv_cache_dtype: KVCacheDtype = option(  # noqa: RUF009
        "auto",
        "Data type of the KV cache. fp8 (E4M3) holds twice the tokens of a 16-bit type, which must equal "
        "--dtype. auto is fp8 if the checkpoint declares an FP8 cache, and otherwise --dtype",
        value_aliases={"fp8_e4m3": "fp8"},
    )
    tensor_parallel_size: int = option(
        1, "Number of tensor-parallel ranks: GPUs, or processes on the CPU", at_least=1
    )
    max_model_len: int | None = option(
        None,
        "Context length: maximum prompt plus output tokens. "
        "Default: the model's, capped at the KV cache capacity",
        value_aliases={"-1": None},
        at_least=2,
    )
    gpu_memory_utilization: float = option(0.92, "Fraction of GPU memory to use", above=0, at_most=1)
    kv_cache_memory_bytes: int | None = option(
        None, "KV cache size per rank. Default: derived from free memory", at_least=1
    )
    num_gpu_blocks_override: int | None = option(None, "KV cache size in blocks, on any device", at_least=1)
    block_size: int = option(16, "Tokens per PagedAttention KV block; a multiple of 16", at_least=16)
    max_num_seqs: int | None = option(
        None,
        "Maximum number of running sequences. Default: 256 on a GPU, 32 on a CPU",
        aliases=("max_batch_size",),
        at_least=1,
    )
    max_num_batched_tokens: int | None = option(
        None, "Maximum number of tokens per step. Default: 8192 on a GPU, 256 on a CPU", at_least=1
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs", "fcfs schedules in arrival order; priority schedules lower `priority` values first"
    )
    enable_prefix_caching: bool = option(True, "Reuse cached KV blocks for repeated prompt prefixes")
    enable_chunked_prefill: bool = option(True, "Split the prefill of a long prompt across several steps")
    max_num_partial_prefills: int = option(4, "Maximum number of concurrent chunked prefills", at_least=1)
    target_itl_ms: float | None = option(
        None,
        "Size prefill chunks to keep inter-token latency (ITL) within this target. "
        "Default: four times the duration of a decode-only step, and at least 50",
        above=0,
    )
    speculative_config: SpeculativeConfig | None = option(  # noqa: RUF009
        None,
        "Speculative decoding, as JSON: `method` (ngram or draft_model), `model`, `revision`, "
        "`num_speculative_tokens`, `prompt_lookup_min` and `prompt_lookup_max`",
    )
    enforce_eager: bool = option(
        False, "Launch each kernel from Python, without CUDA graphs or recorded CPU programs"
    )
    seed: int | None = option(None, "Seeds the generator of seeds for requests that set no `seed`")
